"""tritonclient and kserve get onnxruntime's answers. Starting them is slow, so one test has several models."""

import json
import pickle
import subprocess
from itertools import product
from pathlib import Path

import ml_dtypes
import numpy as np
import onnxruntime
import pytest

from compiler.pipeline import compile_model
from tests.app.harness import ROOT, environment, lacking
from tests.app.test_labels import LABELS, classifier
from tests.host.hosting import Host
from tests.support.graphs import Graph, normal, parse
from tests.support.minilm import download_minilm, tokens
from tests.support.running import bundle, spec_of

PYTHON = ROOT / "build/clients/bin/python"
WAYS = [{"client": client, "binary": binary} for client, binary in product(("triton", "kserve"), (True, False))]


@pytest.fixture
def ask(tmp_path):
    """Makes up to 16 calls at once, and gives each one's outputs, or its error as text."""
    if not PYTHON.exists():
        lacking("the clients that `make build/clients/.installed` installs")
    command, pipes = [PYTHON, "-I", Path(__file__).with_name("clients.py")], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipes, stdout=pipes, text=True, env=environment()) as clients:

        def ask(host, calls, model="model"):
            (file := tmp_path / "calls").write_bytes(
                pickle.dumps([{"url": host.url, "model": model, **it} for it in calls])
            )
            print(file, file=clients.stdin, flush=True)
            assert clients.stdout.readline() == "done\n"
            return pickle.loads(file.read_bytes())

        yield ask


def answers_of(session, feeds):
    return dict(zip((it.name for it in session.get_outputs()), session.run(None, feeds)))


def test_both_clients_get_onnxruntimes_answers(ask, tmp_path):
    for check in every_type, labels, bfloat16_in_a_sequence, minilm:
        check(ask, tmp_path / check.__name__)


def every_type(ask, folder):
    graph, floats = Graph(), [[0.1, -0.0, 1e-40], [np.nan, np.inf, -np.inf]]
    for dtype in (f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)):
        graph.node("Transpose", graph.input(np.array([[np.iinfo(dtype).min, 1, np.iinfo(dtype).max]], dtype)))
    for dtype in "float16", "float32", "float64":  # The results are 0.1, -0, a subnormal number, NaN and infinities.
        graph.node("Mul", graph.input(np.ones((2, 3), dtype)), np.array(floats, dtype))
    graph.node("Not", graph.input([True, False]))
    graph.node("Neg", graph.input(np.float32(2)))
    want = answers_of(onnxruntime.InferenceSession(graph.model().SerializeToString()), graph.feeds)
    compressed = [
        WAYS[0] | {"request_compression_algorithm": it, "response_compression_algorithm": it}
        for it in ("gzip", "deflate")
    ]
    with bundle(graph.model()) as out, Host(folder, out) as host:
        for got in ask(host, [{"feeds": graph.feeds, "outputs": list(want), **way} for way in WAYS + compressed]):
            for name in want:
                np.testing.assert_array_equal(got[name], want[name], strict=True)


def labels(ask, folder):
    feeds = {"x0": normal(7, 2)}
    want = answers_of(onnxruntime.InferenceSession(classifier().SerializeToString()), feeds)
    with bundle(classifier()) as out, Host(folder, out) as host:
        described = host.http.get("/v2/models/model").json()["outputs"]
        columns = {it["name"]: json.loads(it["parameters"]["labels"]) for it in described if "parameters" in it}
        assert list(columns.values()) == [LABELS, [7, -1, 3]]
        for got in ask(host, [{"feeds": feeds, "outputs": list(want), **way} for way in WAYS]):
            for name, expected in want.items():
                if name in columns:
                    np.testing.assert_allclose(got[name], [[row[it] for it in columns[name]] for row in expected], 1e-5)
                else:
                    texts = [it.decode() if isinstance(it, bytes) else it for it in got[name].flat]
                    assert (got[name].shape, texts) == (expected.shape, list(expected.flat))


def bfloat16_in_a_sequence(ask, folder):
    """kserve has no bfloat16."""
    model = parse("(bfloat16[2] x, bfloat16[2] s) => (bfloat16[2] y, bfloat16[2] t) { y = Add(x, s)  t = Identity(y) }")
    call = {
        "feeds": {"x": np.array([1.5, 2.0**100], ml_dtypes.bfloat16)},
        "outputs": ["y"],
        "sequence_id": "a",
        **WAYS[0],
    }
    with bundle(model, state={"s": "t"}) as out, Host(folder, out) as host:
        steps = [ask(host, [call | more])[0] for more in ({"sequence_start": True}, {"sequence_end": True}, {})]
    assert [it["y"].tolist() for it in steps[:2]] == [[1.5, 2.0**100], [3, 2.0**101]]
    assert steps[2].startswith("400 There is no sequence 'a'")


def minilm(ask, folder):
    (out := folder / "bundle").mkdir(parents=True)
    compile_model(download_minilm(), spec_of(verify=False), out)
    session = onnxruntime.InferenceSession(download_minilm())
    calls = [
        {"feeds": tokens(1 + n % 3, 4 + 3 * n), "outputs": ["last_hidden_state"], **WAYS[n % 4]} for n in range(16)
    ]
    ragged, large = tokens(1, 8) | {"attention_mask": np.ones((8,), np.int64)}, tokens(600, 512)
    with Host(folder, out, "--name", "mini-lm.v2", "--max-request-bytes", "1MiB") as host:
        for call, got in zip(calls, ask(host, calls, "mini-lm.v2"), strict=True):
            (want,) = session.run(None, call["feeds"])
            np.testing.assert_allclose(got["last_hidden_state"], want, rtol=1e-3, atol=1e-4, strict=True)
        for error in ask(host, [{"feeds": ragged, "outputs": [], **way} for way in WAYS], "mini-lm.v2"):
            assert error.startswith("400 Input 'attention_mask' has shape [8]; it must have shape [batch_size, seq")
        for error in ask(host, [{"feeds": large, "outputs": [], **way} for way in WAYS[::2]], "mini-lm.v2"):
            assert error.startswith("413 The body is over 1048576 bytes")
