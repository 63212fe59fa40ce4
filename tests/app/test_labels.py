"""A classifier's strings and maps, from the model's file to Python, C, JavaScript and `kiln run`."""

import json
import pickle
import runpy

import numpy as np
import onnx
import onnxruntime
import pytest
from typer.testing import CliRunner

from app.cli import kiln
from compiler.bundle.load import load_model
from compiler.errors import UnsupportedOps, VerificationFailed
from compiler.ops.ml import trees
from tests.bundle.programs import need, run
from tests.cross.bundles import report, selftest
from tests.support.classical import STUMP, ClassicalGraph, parse_classical
from tests.support.graphs import normal
from tests.support.running import bundle, compiled, imported

LABELS = ["zebra */ #error", 'é "x" \\', "a\nb"]
SPEC = {"dims": {"N": {"min": 0, "max": 20}}, "verify": {}}
X = normal(7, 2)
CLASSIFIER = """label, p = ai.onnx.ml.LinearClassifier <classlabels_strings = ["a", "b"],
    coefficients = [-1.0, -1.0, 1.0, 1.0], intercepts = [0.0, 0.0]> (X)"""


def classifier():
    """Its strings come from an attribute, a weight and a LabelEncoder, and pass through what converters put there."""
    graph, linear = ClassicalGraph(), {"coefficients": normal(6).tolist(), "intercepts": [0.0] * 3}
    x = graph.input(X, ["N", 2])
    label, p = graph.ml("LinearClassifier", x, classlabels_strings=LABELS, keep=False, **linear)
    graph.node("Cast", graph.node("Identity", label, keep=False), to=onnx.TensorProto.STRING)
    graph.ml("ZipMap", p, classlabels_strings=LABELS)
    best = graph.node("ArgMax", p, axis=1, keep=False)
    picked = graph.ml("ArrayFeatureExtractor", np.array(LABELS[::-1], object), best, keep=False)
    graph.node("Reshape", picked, np.array([-1]))
    graph.ml("LabelEncoder", best, keys_int64s=[0, 1], values_strings=["one", LABELS[0]])
    graph.ml("ZipMap", p, classlabels_int64s=[7, -1, 3])
    return graph.model()


@pytest.fixture(scope="module")
def out():
    with bundle(classifier(), **SPEC) as folder:
        yield folder


@pytest.fixture(scope="module")
def session():
    return onnxruntime.InferenceSession(classifier().SerializeToString())


def test_a_scaler_and_a_logistic_regression_give_a_list_of_dicts():
    model = parse_classical("""(float[?, 2] X) => (int64[?] label, seq(map(int64, float)) maps) {
        z = ai.onnx.ml.Scaler <offset = [1.0, 1.0], scale = [0.5, 0.5]> (X)
        label, p = ai.onnx.ml.LinearClassifier <classlabels_ints = [0, 1], coefficients = [-1.0, -1.0, 1.0, 1.0],
            intercepts = [0.0, 0.0], post_transform = "LOGISTIC"> (z)
        maps = ai.onnx.ml.ZipMap <classlabels_int64s = [0, 1]> (p)
    }""")
    with compiled(model, shapes={"X": [1, 2]}, verify={}) as library:
        label, maps = library.run(None, {"X": [[3, 1]]})
    assert label.tolist() == [1]
    assert maps == [pytest.approx({0: 0.26894143, 1: 0.7310586})]


def test_python_gives_what_onnxruntime_gives(out, session):
    with load_model(out) as model:
        assert [y.type for y in model.get_outputs()] == [y.type for y in session.get_outputs()]
        assert model.get_outputs()[1].shape == session.get_outputs()[1].shape
        assert [len(y) for y in model.run(None, {"x0": X[:0]})] == [0] * 5
        runs = [({"x0": x}, model.run(None, {"x0": x})) for x in [X, *X[:4, None]]]
    for feeds, results in runs:
        for got, want in zip(results, session.run(None, feeds), strict=True):
            if isinstance(want, list):
                assert got == [pytest.approx(row, abs=1e-6) for row in want]
                assert [(key, type(value)) for key, value in got[0].items()] == [(key, float) for key in want[0]]
            else:
                np.testing.assert_array_equal(got, want, strict=True)


def test_c_gets_tensors_and_the_manifest_has_the_labels(out):
    strings, maps, *_, numbered = report(out, "manifest")["outputs"]
    assert (strings["dtype"], strings["kind"], strings["labels"]) == ("int64", "strings", [*LABELS, "one", "_Unused"])
    assert (maps["dtype"], maps["shape"], maps["kind"], maps["labels"]) == ("float32", ["N", 3], "maps", LABELS)
    assert numbered["labels"] == [7, -1, 3]
    assert "/*   0: 'zebra _/ #error' */" in (out / "model.h").read_text()
    assert report(out, "verification")["status"] == "passed"
    assert "passed" in selftest(out)


def test_without_zipmap_the_maps_stay_a_matrix_also_in_a_pickle(out, session):
    model = pickle.loads(pickle.dumps(runpy.run_path(str(out / "model.py"))["Model"](zipmap=False)))
    (strings, matrix, *_), want = model.run(None, {"x0": X}), session.run(None, {"x0": X})
    assert strings.tolist() == want[0].tolist() and model.get_outputs()[1][1:] == (["N", 3], "tensor(float)")
    np.testing.assert_allclose(matrix, [[row[label] for label in LABELS] for row in want[1]], atol=1e-6)


def test_kiln_run_saves_arrays_that_need_no_pickle(out, session, tmp_path):
    np.savez(tmp_path / "in.npz", x0=X)
    arguments = ["run", out, "--inputs", tmp_path / "in.npz", "--save", tmp_path / "out.npz", "--runs", 1, "--json"]
    printed = json.loads(CliRunner().invoke(kiln, list(map(str, arguments)), catch_exceptions=False).stdout)
    assert [y["dtype"] for y in printed["cases"][0]["outputs"][:2]] == ["string", "float32"]
    (strings, maps, *_), want = np.load(tmp_path / "out.npz").values(), session.run(None, {"x0": X})
    assert strings.tolist() == want[0].tolist()
    np.testing.assert_allclose(maps, [[row[label] for label in LABELS] for row in want[1]], atol=1e-6)


def test_javascript_gets_positions_in_the_labels(session):
    need("node")
    script = f"""
        const model = await (await import("./model.mjs")).load(), [{{ name, labels }}] = model.outputs;
        const x0 = {{ data: Float32Array.from({X.ravel().tolist()}), shape: [7, 2] }};
        const {{ data }} = model.run({{ x0 }})[name];
        console.log(JSON.stringify(Array.from(data, (position) => labels[position])));"""
    with bundle(classifier(), target="wasm32", **SPEC) as folder:
        assert report(folder, "verification")["status"] == "passed"
        printed = run("node", "--input-type=module", "-e", script, cwd=folder)
    assert json.loads(printed) == session.run(None, {"x0": X})[0].tolist()


def stump(weights):
    graph, leaves = ClassicalGraph(), {"class_treeids": [0, 0], "class_nodeids": [1, 2], "class_ids": [0, 0]}
    options = {"classlabels_strings": ["no", "yes"], "class_weights": weights}
    _, p = graph.ml("TreeEnsembleClassifier", graph.input(normal(40, 1)), **STUMP, **leaves, **options)
    graph.ml("ZipMap", p, classlabels_strings=["no", "yes"])
    return graph.model()


@pytest.fixture
def rounding_up(monkeypatch):
    """The library's sums of weights are one unit in the last place higher than onnxruntime's."""
    exact = trees.forest_scores

    def scores(*arguments):
        sums = exact(*arguments)
        return trees.compute(sums.shape, lambda i: sums[i] * (1 + 2.0**-23))

    monkeypatch.setattr(trees, "forest_scores", scores)


def test_a_label_that_flips_on_a_near_tie_is_no_fault(rounding_up):
    with bundle(stump([0.5, 0.75]), verify={}) as folder, load_model(folder) as model:
        assert model.run(None, {"x0": np.zeros((40, 1), np.float32)})[0][0] == "yes"  # onnxruntime says "no".
        assert report(folder, "verification")["status"] == "passed"
        assert "passed" in selftest(folder)


def test_a_wrong_label_is_a_fault(monkeypatch):
    right = trees.class_labels
    monkeypatch.setattr(trees, "class_labels", lambda *arguments: right(*arguments)[::-1])
    with pytest.raises(VerificationFailed, match="TreeEnsembleClassifier"), bundle(stump([0.5, 0.75]), verify={}):
        pass


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = Cast <to = 1> (label)", "computes with the strings in 'label'"),
        ("y = Equal(label, label)", "computes with the strings in 'label'"),
        (
            "m = ai.onnx.ml.ZipMap <classlabels_int64s = [0, 1]> (p)  y = SequenceLength(m)",
            "reads the maps of a ZipMap",
        ),
        ("y = ai.onnx.ml.ZipMap <classlabels_int64s = [1, 1]> (p)", "two of its class labels are the same"),
    ],
)
def test_labels_are_only_moved(nodes, message):
    with pytest.raises(UnsupportedOps, match=message):
        imported(parse_classical(f"(float[1, 2] X) => (float[1] y) {{ {CLASSIFIER} {nodes} }}"))


def test_maps_from_a_subgraph_are_refused():
    branch = "branch () => (seq(map(int64, float)) m) { m = ai.onnx.ml.ZipMap <classlabels_int64s = [0, 1]> (X) }"
    model = parse_classical(f"""(float[1, 2] X, bool c) => (seq(map(int64, float)) y) {{
        y = If <then_branch = {branch}, else_branch = {branch}> (c)
    }}""")
    with pytest.raises(UnsupportedOps, match="only a ZipMap of the main graph"):
        imported(model)
