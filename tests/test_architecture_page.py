"""The listings in docs/architecture.md are what the compiler gives today."""

import re
from pathlib import Path

from compiler.ir.printer import show
from compiler.lower.op_patterns import annotate_op_patterns
from tests.support.graphs import normal, parse
from tests.support.lowering import stages
from tests.support.running import bundle, imported

PAGE = (Path(__file__).parents[1] / "docs/architecture.md").read_text()
SPEC = {"target": "x86-64-v3", "dims": {"rows": {"min": 1, "max": 100}}}


def listings(language):
    return "".join(re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.M | re.S))


def test_the_listings_are_real():
    model = parse(listings("onnx"), w=normal(32, 16), b=normal(16))
    printed = [imported(model, **SPEC), *stages(model, annotate_op_patterns, **SPEC), *stages(model, **SPEC)]
    with bundle(model, **SPEC) as out:
        real = "\n".join([*map(show, printed), *(path.read_text() for path in out.glob("src/*.c"))]).splitlines()
    quoted = [line for line in (listings("text") + listings("c")).splitlines() if line.strip() != "..."]
    assert len(quoted) > 30
    assert [line for line in quoted if line not in real] == []
