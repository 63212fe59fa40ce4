import json

import numpy as np

from compiler.ir.dtypes import DType
from compiler.ir.expr import same
from compiler.ir.sizes import Dim
from compiler.ir.types import Port, Signature, TensorType
from compiler.verify.sizes import trial_sizes
from tests.support.graphs import parse
from tests.support.running import bundle

H, W = Dim("h", 30, 250, 250), Dim("w", 30, 250, 100)


def image(*dims):
    return Signature((Port("x", TensorType(DType.FLOAT32, dims)),), (), dims)


def test_costly_sizes_are_shrunk_and_each_dimension_still_reaches_its_end():
    batch, length = Dim("batch", 1, 64, 64), Dim("length", 1, 512, 512)
    found = trial_sizes(image(batch, length), (), lambda at: at[batch] * at[length] / 2048)
    assert {name: (at[batch], at[length]) for name, at in found.items()} == {
        "typical": (32, 64),
        "smallest": (1, 1),
        "odd": (11, 25),
        "largest batch": (64, 32),
        "largest length": (4, 512),
    }


def test_two_sizes_move_together_to_meet_a_condition_and_the_plain_choices_stay():
    found = trial_sizes(image(H, W), [same(H * W, H // 32 * (W // 32) * 1024)])
    assert found["smallest"] == {H: 30, W: 30}
    assert [found[f"near {name}"] for name in ("smallest", "largest")] == [{H: 32, W: 32}, {H: 224, W: 224}]


def test_a_condition_that_no_size_meets_adds_no_choice():
    assert list(trial_sizes(image(H), [same(H * H, 1000)])) == ["typical", "smallest", "odd"]


def test_a_model_that_takes_one_size_of_its_range_is_verified_at_that_size():
    model = parse("(float[t, 2] x) => (float[4, 5] y) { y = Reshape(x, traced) }", traced=np.int64([4, 5]))
    with bundle(model, dims={"t": {"min": 4, "max": 20}}, verify={}) as out:
        report = json.loads((out / "verification.json").read_text())
    assert report["status"] == "passed"
    assert [case["dims"] for case in report["cases"] if case["status"] == "passed"] == [{"t": 10}] * 3
