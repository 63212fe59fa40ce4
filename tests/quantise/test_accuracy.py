"""How accuracy is measured, and what is done where it falls short."""

import hashlib

import numpy as np
import onnx
import pytest

from compiler.errors import GateFailed, InvalidSamples, InvalidSpec
from compiler.quantise.calibration import Statistics
from compiler.quantise.int4 import round_in_blocks
from compiler.quantise.similarity import Similarity
from compiler.tune.trials import Workload
from compiler.verify.oracle.answers import Refusal
from tests.support.graphs import normal, parse
from tests.support.quantisable import WIDTH, cosine, perceptron, rows, weight, with_sensitive_layer
from tests.support.running import loaded, oracle, placement_in, spec_of

INT8, WIDE = ("int8", "quantised"), ("float32", "accuracy")


def test_the_evidence_is_the_librarys_cosine_on_samples_that_calibration_did_not_see(quantised):
    model, cases = perceptron(), rows(9)
    result = quantised(model, cases)
    accuracy, manifest = result.report("accuracy"), result.report("manifest")
    with loaded(result.out) as library:
        found = cosine([library.run(None, x)[0] for x in cases[6:]], [oracle(model, x)["y"] for x in cases[6:]])
    assert 0.999 < found < 0.99999
    assert accuracy["similarity"] == accuracy["outputs"][0]["similarity"] == pytest.approx(found, abs=1e-6)
    fields = "format", "required", "measured_on", "inputs", "calibration_cases", "held_out_cases"
    assert [accuracy[name] for name in fields] == [1, 0.99, "library", "samples", 6, 3]

    assert result.report("verification")["status"] == "passed"
    assert manifest["model"]["sha256"] == hashlib.sha256(result.model.read_bytes()).hexdigest()
    assert manifest["memory"]["weights_bytes"] < 0.3 * result.model.stat().st_size
    placement = placement_in(result.out)
    assert [(node.index, node.op, node.precision) for node in placement.nodes] == [
        *((0, "MatMul", "int8"), (1, "Relu", "float32"), (2, "Gemm", "int8"))
    ]
    products = [kernel for kernel in placement.kernels if kernel.intrinsics]
    assert len(products) == 2 and all("i8" in name for kernel in products for name in kernel.intrinsics)

    # Other held-out samples change the figure, and no byte of the graph or the library.
    other = quantised(model, [*cases[:6], *rows(3, seed=50)], verify=False)
    assert other.report("accuracy")["similarity"] != accuracy["similarity"]
    assert other.report("manifest")["files"] == manifest["files"]
    graph = onnx.load(result.out / "quantised.onnx")
    onnx.checker.check_model(graph, full_check=True)
    assert cosine([oracle(graph, cases[0])["y"]], [oracle(model, cases[0])["y"]]) > 0.999


@pytest.mark.parametrize("cases", [rows(6), ()], ids=["samples", "seeded"])
def test_only_the_sensitive_layer_is_kept_wide(quantised, cases):
    result = quantised(with_sensitive_layer(), cases, plan_only=True)
    assert result.precisions(*"abdy") == {"a": INT8, "b": WIDE, "d": INT8, "y": INT8}
    assert "kept wider for accuracy: quantising it alone gave a similarity of 0." in result.nodes["b"].precision_reason
    accuracy = result.report("accuracy")
    assert accuracy["before_widening"] < 0.6 < 0.999 < accuracy["similarity"]
    assert accuracy["ranked_on"] == ("calibration" if cases else "held_out")
    assert ("Seeded inputs stood in" in " ".join(accuracy["summary"])) == (not cases)
    assert sorted(path.name for path in result.out.iterdir()) == ["accuracy.json", "placement.json"]


def test_the_required_similarity_decides_how_much_is_widened(quantised):
    def precisions(required, **spec):
        result = quantised(with_sensitive_layer(), rows(6), require={"min_similarity": required}, **spec)
        assert result.report("accuracy")["similarity"] >= required
        return [result.nodes[name].precision for name in "abdy"]

    assert precisions(0, plan_only=True) == ["int8"] * 4
    assert precisions(1, plan_only=True) == ["float32"] * 4
    assert precisions(0.9, precision="int4", plan_only=True) == ["int4", "float32", "int4", "int4"]
    assert set(precisions(0.999, precision="int4")) == {"int8", "float32"}


def test_a_range_that_held_out_samples_exceed_is_found_at_run_time(quantised):
    louder = [{"x": 20 * feeds["x"]} for feeds in rows(2, seed=9)]
    result = quantised(perceptron(), [*rows(4), *louder], plan_only=True)
    assert result.precisions("a", "y") == dict.fromkeys("ay", ("int8", "accuracy"))
    assert "scaled at run time" in result.nodes["a"].precision_reason
    assert result.report("accuracy")["ranked_on"] == "held_out"


def test_a_loss_that_only_held_out_samples_show_is_not_blamed_on_other_layers(quantised):
    """The sensitive layer's loss shows on every sample, and hides at first that `z` is clipped on the last two."""
    model = with_sensitive_layer()
    second = parse("(float[rows, 64] u) => (float[rows, 64] z) { z = MatMul(u, wz) }", wz=weight(64, 64))
    model.graph.MergeFrom(second.graph)
    cases = [{**feeds, "u": feeds["x"] * (1 if n < 4 else 5)} for n, feeds in enumerate(rows(6))]
    result = quantised(model, cases, plan_only=True)
    assert result.precisions(*"abdyz") == {"a": INT8, "b": WIDE, "d": INT8, "y": INT8, "z": ("int8", "accuracy")}
    assert result.report("accuracy")["ranked_on"] == "held_out"


def test_the_summary_names_a_case_that_louder_ones_hide(quantised):
    quiet = {"x": normal(16, WIDTH, seed=9) / 1000}  # It rounds to zeros in the calibrated range.
    model = parse("(float[16, 64] x) => (float[16, 64] y) { y = MatMul(x, w) }", w=weight(64, 64))
    accuracy = quantised(model, [*rows(5), quiet], plan_only=True).report("accuracy")
    assert accuracy["similarity"] > 0.999
    assert accuracy["summary"][1:] == ["That is for the cases together. The output 'y' has only 0.0 on sample 5."]
    assert not quantised(model, rows(6), plan_only=True).report("accuracy")["summary"][1:]


def test_a_loud_channel_is_balanced_against_its_weights(quantised):
    gains = np.where(np.arange(WIDTH) == 3, 500, 1).astype(np.float32)
    model = parse("(float[16, 64] x) => (float[16, 64] y) { y = MatMul(x, w) }", w=weight(64, 64) / gains[:, None])
    result = quantised(model, [{"x": feeds["x"] * gains} for feeds in rows(12)], plan_only=True)
    assert result.precisions("y") == {"y": INT8}
    assert result.report("accuracy")["similarity"] > 0.995


def test_tuning_and_measuring_choose_among_all_the_samples(quantised, monkeypatch):
    """Only the samples of 2, 6 and 10 rows are verified."""
    tuned_on, built = [], Workload.built
    monkeypatch.setattr(Workload, "built", lambda self, x: tuned_on.append(len(self._feeds["x"])) or built(self, x))
    monkeypatch.setattr("compiler.verify.timing.benchmark.TURN_SECONDS", 0)
    cases = [{"x": normal(count, WIDTH, seed=count)} for count in (8, 2, 4, 6, 10)]
    spec = {"dims": {"rows": {"max": 10, "typical": 4}}, "tune": {"seconds": 0.01}, "measure": {"threads": 1}}
    result = quantised(perceptron(), cases, verify=False, **spec)
    assert tuned_on == [8]
    assert [case["name"] for case in result.report("benchmark")["cases"]] == [f"sample {n}" for n in (2, 0, 1, 3)]


def test_one_sample_is_cut_along_its_batch_if_that_can_vary(quantised):
    cases = [{"x": normal(60, WIDTH)}]
    cut = quantised(perceptron(), cases, plan_only=True)
    assert [cut.report("accuracy")[f"{part}_cases"] for part in ("calibration", "held_out")] == [4, 2]
    whole = quantised(perceptron(), cases, dims={"rows": 60}, plan_only=True)
    assert "nothing was calibrated" in whole.report("accuracy")["summary"][1]
    assert "calibrated" in cut.nodes["a"].precision_reason and "at run time" in whole.nodes["a"].precision_reason


def test_the_gate_holds_any_precision_to_the_float_model(quantised):
    """Where large terms cancel, only rounding is left of a sum, and ours rounds in another order than onnxruntime."""
    text = "(float[16, 4096] x) => (float[16] y) <int64[1] last = {1}> { y = ReduceSum<keepdims=0>(x, last) }"
    x = normal(16, 4096)
    exact = quantised(parse(text), [{"x": x}], precision="float32", require={"min_similarity": 0.999})
    assert [exact.report("accuracy")[name] for name in ("similarity", "measured_on")] == [1, "library"]
    cancelling = np.concatenate([1e8 * x[:, :2048], -1e8 * x[:, 2047::-1]], 1)
    with pytest.raises(GateFailed, match=r"min_similarity is 0\.999, but the library's output 'y' has") as caught:
        quantised(
            parse(text), [{"x": cancelling}], precision="float32", verify=False, require={"min_similarity": 0.999}
        )
    assert caught.value.data["gate"] == "min_similarity" and caught.value.data["found"] < 0.999


def test_what_cannot_be_measured_is_refused_with_the_cause(quantised):
    with pytest.raises(InvalidSpec, match=r"require\.min_similarity"):
        spec_of(require={"min_similarity": 1.5})
    lookup = parse("(int64[4] ids) => (float[4, 64] y) { y = Gather(table, ids) }", table=normal(100, 64))
    with pytest.raises(InvalidSamples, match="cannot run on sample 1"):
        quantised(lookup, [{"ids": np.arange(4)}, {"ids": np.arange(4) + 99}])
    text = "(float[16, 64] x) => (float[16, 64] y) { a = MatMul(x, w)\n y = ThresholdedRelu<alpha=50.0>(a) }"
    with pytest.raises(GateFailed, match="Every output is empty or zero"):
        quantised(parse(text, w=weight(64, 64)), plan_only=True)


@pytest.mark.parametrize(
    ("got", "want", "expected"),
    [
        ([3.0, 4], [4.0, 3], 0.96),
        ([0.0, 0], [0.0, 0], 1),
        ([0.0, 0], [1.0, 0], 0),
        ([1.0, 0, -np.inf, -3e38], [0.0, 1, -np.inf, -3e38], 0),
        ([1.0, np.nan], [1.0, np.nan], 1),
        ([1.0, np.nan], [1.0, 0], 0),
        ([1.0, 5], [1.0, -np.inf], 0),
        ([1.0], [1.0, 1], 0),
        ([900, 7, 7, 2], [901, 7, 7, 2], 0.75),
        (None, [1.0], 0),
    ],
)
def test_the_cosine_of_awkward_outputs(got, want, expected):
    def tensors(values):
        return {"y": np.array(values, np.float32 if isinstance(values[0], float) else np.int64)}

    assert Similarity.of([tensors(got) if got else Refusal("No.")], [tensors(want)], ["y"]).least == expected


def test_four_bits_make_up_for_their_errors_where_activations_are_correlated():
    mixing = weight(8, 200) * 3
    seen, unseen = (normal(2000, 8, seed=n) @ mixing + normal(2000, 200, seed=n) / 2 for n in (1, 2))
    statistics, matrix = Statistics(200, correlates=True), weight(200, 48).T
    statistics.add(seen)

    def error(statistics):
        codes, scales = round_in_blocks(matrix, statistics, is_table=False)
        levels = np.stack([codes & 15, codes >> 4], -1).reshape(48, 7, 32) - 8.0
        return np.square(unseen @ ((levels * scales[..., None]).reshape(48, -1)[:, :200] - matrix).T).mean()

    assert error(statistics) < error(None) / 5 < 0.01 * np.square(unseen @ matrix.T).mean() / 5
