"""The operands of a Concat or a pad are written where the result wants them, and nothing copies them."""

import numpy as np
import pytest

from compiler.driver import Driver, load
from compiler.ir.expr import Load
from compiler.lower.choices import Choices
from compiler.lower.passes import fuse
from compiler.schedule.cpu.preferences import preferences
from compiler.target import probe_host
from compiler.verify.cases.case import Case
from compiler.verify.probe import Probe
from compiler.verify.running.subject import load_for_trial
from tests.support.graphs import normal, parse
from tests.support.lowering import stages
from tests.support.running import assert_right, oracle, saved, spec_of

WEIGHTS = {
    "w1": normal(32, 8, 1, 1),
    "w2": normal(24, 16, 3, 3) / 8,
    "w3": normal(24, 56, 1, 1) / 8,
    "w4": normal(8, 24, 5, 5) / 16,
}


def block(height=20, width=24, outputs=""):
    """A block as YOLO's: half of `a` goes through a convolution, and all of it into the Concat."""
    text = f"""(float[1, 8, {height}, {width}] x) => (float[1, 8, H, W] y{outputs}) {{
        a = Conv(x, w1)
        left, right = Split<axis=1, num_outputs=2>(a)
        b = Conv<pads=[1, 1, 1, 1]>(right, w2)
        joined = Concat<axis=1>(left, right, b)
        c = Conv(joined, w3)
        y = Conv<pads=[2, 2, 2, 2]>(c, w4)
    }}"""
    return parse(text, **WEIGHTS)


def on_cpu(model):
    return stages(model, lambda segment: fuse(segment, preferences(probe_host(), "float32", False, Choices())))


@pytest.mark.parametrize("sizes", [(20, 24), ("height", "width")])
def test_nothing_copies_the_operands(sizes):
    copies = [x for x in on_cpu(block(*sizes)) if isinstance(x.compute.value, Load)]
    assert [x.compute.output.name for x in copies] in ([], ["y"])  # The result may have to change its layout.
    shapes = [sizes] if sizes == (20, 24) else [(1, 1), (7, 3), (20, 24)]
    assert_right(block(*sizes), *({"x": normal(1, 8, *shape)} for shape in shapes))


def test_an_operand_may_be_joined_twice_and_be_an_output_too():
    text = """(float[300, 32] x) => (float[300, 96] y, float[300, 64] z, float[300, 32] b) {
        a = MatMul(x, w)
        b = MatMul(a, w)
        y = Concat<axis=1>(a, b, a)
        z = Concat<axis=1>(x, a)
    }"""
    model = parse(text, w=normal(32, 32))
    assert "a" not in [stage.outputs[0].name for stage in on_cpu(model)]
    assert_right(model, {"x": normal(300, 32)})


def test_verification_still_sees_an_embedded_tensor(tmp_path):
    feeds = {"x": normal(1, 8, 20, 24)}
    with saved(block()) as path:
        driver = Driver.of(path, spec := spec_of(target=probe_host().describe()))
        module = load(path, spec)
        compiled, _ = driver.lower_and_link(module, driver.place(module))
        (programs,) = compiled.programs.values()
        probe = Probe(module, programs)
        compiled.build(probe.module, probe.programs, spec.host, tmp_path)
    taps = [tap for tap in probe.taps if tap.embedding]
    names = [port.name for port in probe.module.signature.outputs]
    with load_for_trial(tmp_path) as library:
        _, values = probe.observe(lambda x: dict(zip(names, library.run(None, x))), Case("any", {}, feeds), taps)
        seen = {tap.name: value for tap, value in zip(taps, values)}
    want = oracle(block(outputs=", float[1, 32, H, W] a, float[1, 24, H, W] b, float[1, 24, H, W] c"), feeds)
    assert seen.keys() == {"a", "b", "c"}
    for name, value in seen.items():
        np.testing.assert_allclose(value, want[name], rtol=1e-3, atol=1e-3)


def test_a_reshaped_output_is_not_a_copy():
    text = """(float[2, 8, 40] x) => (float[16, 40] shares, float[2, 8, 3] y) {
        p = Softmax(x)
        shares = Reshape(p, shape)
        y = MatMul(p, w)
    }"""
    model = parse(text, shape=np.array([16, 40]), w=normal(40, 3))
    assert [stage.outputs[0].name for stage in on_cpu(model)] == ["shares", "y"]
    assert_right(model, {"x": normal(2, 8, 40)})
