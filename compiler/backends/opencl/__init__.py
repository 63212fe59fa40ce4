"""Any device that has an OpenCL 1.2 driver."""

from collections.abc import Mapping

from compiler.placement import Device


class OpenCl(Device):
    driver, runtime_files, source_suffix = "libOpenCL.so.1", ("opencl.c", "opencl_api.h"), "cl"

    def images(self, source: str) -> Mapping[str, bytes]:
        """OpenCL has no binary that every driver takes, so the driver compiles the source when the model is loaded."""
        return {"cl": source.encode()}
