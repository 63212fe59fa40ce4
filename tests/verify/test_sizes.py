import json
from functools import partial
from types import SimpleNamespace

import numpy as np

from compiler.ir.builder import Builder
from compiler.ir.dtypes import DType
from compiler.ir.expr import Buffer, non_negative, same
from compiler.ir.loops import LoopFunction
from compiler.ir.sizes import Dim, ceil_divide
from compiler.ir.steps import Launch
from compiler.ir.types import Port, Signature, TensorType
from compiler.verify.cases.paths import sizes_for_paths
from compiler.verify.cases.sizes import trial_sizes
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


def test_sizes_are_added_for_each_remainder_that_a_kernel_has_code_for():
    rows = Dim("rows", 1, 100, 100)
    y, b = Buffer("y", DType.FLOAT32, (rows,)), Builder()
    with b.loop("tile", ceil_divide(rows, 4)) as tile:
        b.choose(*[(non_negative(rows - 4 * tile - n), partial(b.store, y[4 * tile], n)) for n in (4, 3, 2, 1)])
    programs = [SimpleNamespace(steps=(Launch(LoopFunction("tiles", (y,), b.body), (y,)),))]
    seeded = {"typical": {rows: 100}, "smallest": {rows: 1}}

    def added(conditions=(), cost=lambda at: 0):
        return {name: at[rows] for name, at in sizes_for_paths(programs, image(rows), conditions, seeded, cost).items()}

    assert added() == {"smallest, rows = 2": 2, "smallest, rows = 3": 3}
    assert list(added(conditions=[same(rows % 5, 0)]).values()) == [10, 15]
    assert list(added(cost=lambda at: 0.6).values()) == [2]
