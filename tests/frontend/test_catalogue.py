"""What the service and the manual list is what the importer takes."""

import onnx

from compiler.frontend.importer import STRUCTURED
from compiler.frontend.schemas import why_unknown
from compiler.ops import catalogue
from compiler.ops.registry import FIRST_OPSET, STRUCTURAL
from tests.support.operator_table import PAGE, refreshed


def test_the_manual_lists_the_operators_as_they_are():
    page = PAGE.read_text(encoding="utf-8")
    assert page == refreshed(page), "Run `python -m tests.support.operator_table`."


def test_an_operator_is_taken_in_exactly_the_opsets_that_are_listed():
    since = {op.name: op.since for op in catalogue() if not op.domain}
    opsets = range(FIRST_OPSET, onnx.defs.onnx_opset_version() + 1)
    for name in {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}:
        taken = [opset for opset in opsets if not why_unknown(onnx.NodeProto(op_type=name), opset)]
        assert taken == [opset for opset in opsets if name in since and opset >= since[name]], name


def test_the_frontend_defines_the_operators_that_are_left_to_it():
    assert set(STRUCTURED) == set(STRUCTURAL)
