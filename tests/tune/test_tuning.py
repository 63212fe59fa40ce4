"""The search is tested on made-up times, which follow from the kernels' configs. Only one test reads a real clock, and
it asserts nothing of speed."""

import json
import random
from itertools import count

import pytest

from compiler.errors import InvalidSpec
from compiler.ir.dtypes import DType
from compiler.ir.loops import Instruction
from compiler.schedule.cpu.contraction.tiling import Tiling
from compiler.tune import search
from compiler.tune.race import Gain
from compiler.tune.trials import Workload
from tests.support.graphs import normal, parse
from tests.support.needs import need_dnnl
from tests.support.running import HOST, bundle, placement_in


def perceptron(seed=0, rows=24):
    text = f"""(float[{rows}, 64] x) => (float[{rows}, 32] y) {{
        [first] a = MatMul(x, v)
        b = Mul(a, scale)
        [second] y = MatMul(b, w)
    }}"""
    return parse(text, v=normal(64, 96, seed=seed), w=normal(96, 32, seed=seed), scale=normal(seed=seed))


def tuning_in(out):
    return json.loads((out / "tuning.json").read_bytes())


def files_of(out):
    return json.loads((out / "manifest.json").read_bytes())["files"]


def schedule_of(out, node):
    placement = placement_in(out)
    (kernel,) = next(each.kernels for each in placement.nodes if each.name == node)
    return next(each.schedule for each in placement.kernels if each.name == kernel)


@pytest.fixture
def timed_as(monkeypatch):
    """Takes a function from a launch to its seconds. Each reading of the tuner's own clock takes one second."""
    ticks = count()
    monkeypatch.setattr(search, "time", type("Clock", (), {"monotonic": lambda: next(ticks)}))

    def install(seconds):
        monkeypatch.setattr(
            Workload, "profile", lambda self, trial: {x.kernel.name: seconds(x) for x in trial.launches}
        )

    return install


def products_in(launch):
    return sum(node.op == "MatMul" for node in launch.origins)


def first_likes_outer_panels(launch):
    config = launch.facts.config
    is_first = any(node.name == "first" for node in launch.origins)
    return 0.5 if is_first and isinstance(config, Tiling) and config.blocks.panels_outermost else products_in(launch)


def test_a_faster_config_is_kept_and_serves_other_compiles(timed_as):
    timed_as(first_likes_outer_panels)
    with bundle(perceptron(), tune={"seconds": 45}, verify=True) as out:
        tuning, files = tuning_in(out), files_of(out)
        assert "Tuning chose this." in schedule_of(out, "first")
        assert "Tuning" not in schedule_of(out, "second")
    (choice,) = tuning["choices"].values()
    assert (choice["kind"], choice["speedup"], choice["nodes"]) == ("schedule", 2, "MatMul 'first' and 1 more")
    assert "panels_outermost=True" in choice["option"]
    assert (tuning["search"]["speedup"], tuning["stale"]) == (1.333, [])

    timed_as(lambda launch: pytest.fail("a compile that is given its tuning timed something"))
    with bundle(perceptron(), tuning=tuning) as out:
        assert files_of(out) == files
        assert tuning_in(out) == tuning | {"search": None}
    with bundle(perceptron(seed=1), tuning=tuning) as out:
        assert "Tuning chose this." in schedule_of(out, "first")

    (key,) = tuning["choices"]
    unknown = tuning | {"choices": {key: choice | {"option": "Tiling(rows=1000000)"}}}
    for model, spec, reason in (
        (perceptron(rows=25), {"tuning": tuning}, "a kernel or a target that this compile does not have"),
        (perceptron(), {"tuning": tuning, "target": HOST | {"l2_bytes": 1 << 15}}, "a kernel or a target"),
        (perceptron(), {"tuning": unknown}, "an option that the compiler does not offer"),
    ):
        with bundle(model, **spec) as out:
            found = tuning_in(out)
            assert "Tuning" not in schedule_of(out, "first")
        assert (found["choices"], found["stale"][0]["key"]) == ({}, key)
        assert reason in found["stale"][0]["reason"]


def test_of_several_levels_the_best_that_runs_here_is_tuned(timed_as):
    timed_as(first_likes_outer_panels)
    with bundle(perceptron(), target="x86-64-v2,x86-64-v3", tune={"seconds": 45}) as out:
        assert "Tuning chose this." in schedule_of(out, "first")
        assert "Tuning" not in (out / "placement.x86-64-v2.json").read_text()
        assert tuning_in(out)["stale"] == []


def test_noise_is_not_taken_for_a_gain(timed_as):
    chance = random.Random(0)
    timed_as(lambda launch: products_in(launch) * chance.uniform(0.7, 1.3))
    with bundle(perceptron(), tune={"seconds": 40}) as out:
        tuning = tuning_in(out)
    assert tuning["search"]["options"] >= 4
    assert (tuning["choices"], tuning["search"]["speedup"]) == ({}, 1)


def test_a_faster_kernel_that_slows_the_whole_model_is_not_kept(timed_as, monkeypatch):
    def profile(self, trial):
        seconds = {x.kernel.name: first_likes_outer_panels(x) for x in trial.launches}
        return seconds | {"cache misses elsewhere": float(0.5 in seconds.values())}

    monkeypatch.setattr(Workload, "profile", profile)
    with bundle(perceptron(), tune={"seconds": 45}) as out:
        tuning = tuning_in(out)
    assert tuning["search"]["options"] >= 2
    assert tuning["choices"] == {}


def test_a_faster_config_with_other_results_is_rejected(timed_as, monkeypatch):
    timed_as(first_likes_outer_panels)
    emit = Tiling.emit

    def skipping_the_work(self, s, stage):
        is_wrong = self.blocks.panels_outermost
        wrong = stage.computing(type(stage.compute)(stage.compute.target, stage.compute.axes, -stage.compute.value))
        emit(self, s, wrong if is_wrong and stage.outputs[0].size == 24 * 96 else stage)

    monkeypatch.setattr(Tiling, "emit", skipping_the_work)
    with bundle(perceptron(), tune={"seconds": 45}, verify=True) as out:
        tuning = tuning_in(out)
    assert tuning["choices"] == {}
    assert "Output 'y'" in tuning["search"]["rejected"][0]


@pytest.mark.parametrize(("step", "cause"), [("emit", "ZeroDivisionError"), ("build", "The C compiler failed")])
def test_a_config_that_fails_to_compile_is_passed_over(timed_as, monkeypatch, step, cause):
    timed_as(first_likes_outer_panels)
    emit, others = Tiling.emit, count()

    def failing_once(self, s, stage):
        emit(self, s, stage)
        if self.blocks.panels_outermost and next(others) == 0:
            s.add(Instruction("unknown", DType.FLOAT32, (), ()) if step == "build" else 1 / 0)

    monkeypatch.setattr(Tiling, "emit", failing_once)
    with bundle(perceptron(), tune={"seconds": 30}) as out:
        found = tuning_in(out)["search"]
    (reason,) = found["rejected"]
    number, _, fault = reason.removeprefix("Library ").partition(": ")
    assert fault.startswith("It could not be built.") and cause in fault
    assert found["libraries"] > int(number), "the search goes on"


def test_an_algorithm_is_chosen_by_its_time(timed_as):
    timed_as(lambda launch: 1.0 if launch.kernel.algorithm else 0.1)
    text = "(float[1, 64, 16, 16] x) => (float[1, 64, 14, 14] y) { y = Conv(x, w) }"
    with bundle(parse(text, w=normal(64, 64, 3, 3)), tune={"seconds": 50}, verify=True) as out:
        assert [each["option"] for each in tuning_in(out)["choices"].values()] == ["the plain convolution"]
        assert not any("Winograd" in kernel.schedule for kernel in placement_in(out).kernels)


def test_a_backend_is_chosen_by_its_time(timed_as):
    need_dnnl()
    timed_as(lambda launch: 1.0 if launch.facts.config else 0.1)
    with bundle(perceptron(), backends=["dnnl"], policy="cost", tune={"seconds": 20}) as out:
        first = placement_in(out).nodes[0]
    assert (first.backend, first.reason) == ("dnnl", "The plan that tuning found fastest has it on dnnl.")


def test_real_timing_gives_a_verified_library():
    with bundle(perceptron(rows="n"), tune={"seconds": 3, "threads": 2}, verify=True) as out:
        found = tuning_in(out)["search"]
        assert json.loads((out / "verification.json").read_bytes())["status"] == "passed"
    assert found["threads"] == 2
    assert found["options"] + found["untried"] > 0


def test_a_target_that_would_be_emulated_is_refused():
    with pytest.raises(InvalidSpec, match=r"cannot time the library\. The library is for riscv64"):
        bundle(perceptron(), target="riscv64", tune={"seconds": 1}).__enter__()


@pytest.mark.parametrize(
    ("ratios", "chance", "holds"),
    [
        ([1.1] * 5, 1 / 32, True),
        ([1.1] * 4 + [0.1], 6 / 32, False),
        ([1.001] * 9, 1 / 512, False),
        ([1.0] * 5, 1, False),
    ],
)
def test_a_gain_must_be_both_certain_and_large_enough(ratios, chance, holds):
    assert (Gain(ratios).chance, Gain(ratios).holds(0.05)) == (chance, holds)
