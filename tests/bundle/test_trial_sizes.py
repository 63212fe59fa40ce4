import json

import numpy as np

from compiler.ir.expr import same
from compiler.ir.sizes import Dim
from compiler.verify.sizes import trial_sizes
from tests.support.graphs import parse
from tests.support.running import bundle

H, W = Dim("h", 30, 250, 250), Dim("w", 30, 250, 100)


def test_two_sizes_move_together_to_meet_a_condition_and_the_plain_choices_stay():
    found = trial_sizes([H, W], [same(H * W, H // 32 * (W // 32) * 1024)])
    assert found["smallest"] == {H: 30, W: 30}
    assert [found[f"near {name}"] for name in ("smallest", "largest")] == [{H: 32, W: 32}, {H: 224, W: 224}]


def test_a_condition_that_no_size_meets_adds_no_choice():
    assert list(trial_sizes([H], [same(H * H, 1000)])) == ["typical", "smallest", "largest", "odd"]


def test_a_model_that_takes_one_size_of_its_range_is_verified_at_that_size():
    model = parse("(float[t, 2] x) => (float[4, 5] y) { y = Reshape(x, traced) }", traced=np.int64([4, 5]))
    with bundle(model, dims={"t": {"min": 4, "max": 20}}, verify={}) as out:
        report = json.loads((out / "verification.json").read_text())
    assert report["status"] == "passed"
    assert [case["dims"] for case in report["cases"] if case["status"] == "passed"] == [{"t": 10}]
