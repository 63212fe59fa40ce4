"""What users write and read, as pydantic models that the API, the CLI and the compiler share."""

from compiler.spec.benchmark import AttachedDevice, Benchmark, Hardware
from compiler.spec.catalogue import BackendReport, DeviceReport, Extensions, IntrinsicsReport, OperatorReport
from compiler.spec.report import (
    Copy,
    Declined,
    KernelReport,
    NodeReport,
    OpenSizes,
    Placement,
    RegionReport,
    Summary,
    TensorReport,
    duration,
)
from compiler.spec.request import OnDevice, Policy, Precision, Range, Require, Spec, parse_spec
from compiler.spec.text import read_json
from compiler.spec.tuning import Search, StaleChoice, TunedChoice, Tuning
