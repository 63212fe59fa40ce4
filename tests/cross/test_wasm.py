"""The JavaScript loader, and what is particular to 32-bit addresses."""

import re
import shutil
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import onnx
import pytest
from playwright.sync_api import sync_playwright

from compiler.errors import LimitExceeded
from tests.bundle import toy
from tests.bundle.programs import need, run
from tests.cross.bundles import report, selftest
from tests.support.graphs import parse
from tests.support.running import assert_right, bundle, oracle

EXAMPLES = Path(__file__).parents[2] / "examples"

RUN = """
const model = await (await import("./model.mjs")).load();
const ids = { data: BigInt64Array.of(4n, 2n), shape: [1, 2] }, x = { data: Float32Array.of(1, -2), shape: [1, 2] };
"""


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    need("node")
    folder = toy.build(tmp_path_factory.mktemp("wasm") / "a bundle #1", target="wasm32")
    toy.verify(folder, target="wasm32")
    return folder


def test_the_bundle_has_a_loader_in_place_of_python(out):
    manifest = report(out, "manifest")
    assert {name for name in manifest["files"] if "/" not in name} == {
        "model.wasm",
        "model.mjs",
        "model.d.mts",
        "package.json",
        "model.h",
        "selftest",
        "weights.bin",
    }
    assert manifest["requires"] | {"libraries": None} == {
        "os": "wasi",
        "arch": "wasm32",
        "cpu_features": ["simd128"],
        "libc": "wasi",
        "glibc": None,
        "libraries": None,
    }
    assert "passed: 12 of 12" in run(out / "selftest")
    assert selftest(out, "--time").count(" ms (median of ") == 6
    assert "has one thread" in selftest(out, "--threads", "2", status=1)


def test_bad_input_says_what_is_wrong_and_the_model_goes_on(out):
    attempts = {
        "{ x }": "Input 'ids' is missing.",
        "{ ids, x, z: x }": "There is no input 'z'.",
        "{ ids: x, x }": "Input 'ids' is int64, so its data must be a BigInt64Array.",
        "{ ids, x: x.data }": "its data must be a Float32Array",
        "{ ids, x: { ...x, shape: [2] } }": "has shape [2]; it must be [batch,length]",
        "{ ids, x: { ...x, shape: [1, 3] } }": "has 2 elements, and shape [1,3] has 3",
        "{ ids, x: { ...x, shape: [2, 1] } }": "must have shape [1, 2]",
        "{ ids: { data: new BigInt64Array(999), shape: [1, 999] }, x }": "the library was compiled for 0..64",
        "{ ids: { ...ids, data: BigInt64Array.of(2n ** 32n, 0n) }, x }": "an index is out of bounds",
    }
    tries = "".join(f"try {{ model.run({feeds}) }} catch (e) {{ console.log(`${{e}}`) }}\n" for feeds in attempts)
    script = (
        f"{RUN}{tries}const {{ positive }} = model.run({{ ids, x }}); console.log(positive.shape, ...positive.data)"
    )
    *errors, last = run("node", "--input-type=module", "-e", script, cwd=out).splitlines()
    for error, words in zip(errors, attempts.values(), strict=True):
        assert error.startswith("TypeError: ")
        assert words in error
    assert last == "[ 1 ] 1"


@pytest.mark.parametrize(
    ("name", "damage", "words"),
    [
        ("weights.bin", lambda data: data[:4096].ljust(len(data), b"\0"), "does not match its checksum"),
        ("weights.bin", lambda data: data[:-1], "truncated"),
        ("weights.bin", lambda data: data[:24] + bytes(32) + data[56:], "from another build"),
        ("selftest.bin", lambda data: data[:-1], "truncated"),
        ("model.wasm", lambda data: data[:-9], "This engine refuses the library"),
    ],
)
def test_the_selftest_fails_on_a_damaged_bundle(out, tmp_path, name, damage, words):
    copy = shutil.copytree(out, tmp_path / "copy")
    (copy / name).write_bytes(damage((copy / name).read_bytes()))
    assert words in selftest(copy, status=1)


def test_the_selftest_fails_on_a_library_with_other_weights(out, tmp_path):
    other = toy.build(tmp_path / "other", -toy.TABLE, target="wasm32")
    shutil.copyfile(out / "selftest.bin", other / "selftest.bin")
    assert "FAILED" in selftest(other, status=1)


def test_the_checksum_can_be_skipped(out, tmp_path):
    weights = shutil.copytree(out, tmp_path / "copy") / "weights.bin"
    weights.write_bytes(weights.read_bytes().replace(toy.TABLE.tobytes(), (-toy.TABLE).tobytes()))
    script = (
        RUN.replace("load()", "load(undefined, { skipChecksum: true })")
        + "console.log(model.run({ ids, x }).y.data[0])"
    )
    assert float(run("node", "--input-type=module", "-e", script, cwd=weights.parent)) == -toy.TABLE[4, 0]


def test_it_runs_in_a_browser(out):
    need("chromium")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=out)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        with sync_playwright() as playwright:
            page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
            page.goto(f"http://127.0.0.1:{server.server_port}/")
            y = page.evaluate(f"async () => {{ {RUN} return [...model.run({{ ids, x }}).y.data] }}")
        server.shutdown()
    np.testing.assert_array_equal(y, (toy.TABLE[[4, 2]] * [[1], [-2]]).ravel())


def test_the_node_example(tmp_path):
    need("node")
    run(sys.executable, EXAMPLES / "make_model.py", tmp_path / "model.onnx")
    model = onnx.load(tmp_path / "model.onnx")
    scores = oracle(model, {"image": np.full((1, 3, 32, 32), 0.5, np.float32)})["scores"]
    with bundle(model, target="wasm32", name="net") as folder:
        best, score = re.findall(r"[\d.]+", run("node", EXAMPLES / "run_bundle.mjs", folder))
    assert (int(best), float(score)) == (scores.argmax(), pytest.approx(scores.max(), abs=1e-4))


GROWING = """
const model = await (await import("./model.mjs")).load();
for (const rows of [3, 40000, 0, 100000, 5, 300000, 300000]) {
  const data = Float32Array.from({ length: 2 * rows }, (_, i) => i % 3);
  const { y, found } = model.run({ x: { data, shape: [rows, 2] } });
  const places = [...data.keys()].filter((i) => data[i]);
  const isRight = data.every((x, i) => y.data[i] === -x) && places.every((i, n) => found.data[n] === BigInt(i >> 1));
  console.log(y.shape.join("x"), found.shape.join("x"), isRight);
}
"""


def test_open_tensors_and_lent_outputs_survive_the_growth_of_the_memory():
    need("node")
    model = parse("(float[n, 2] x) => (y, found) { y = Neg(x)  found = NonZero(x) }")
    with bundle(model, target="wasm32", verify=True) as folder:
        assert [it["max_shape"] for it in report(folder, "manifest")["outputs"]] == [[None, 2], [2, None]]
        assert "passed" in selftest(folder)
        printed = run("node", "--input-type=module", "-e", GROWING, cwd=folder).splitlines()
    assert printed == [f"{n}x2 2x{4 * n // 3} true" for n in (3, 40000, 0, 100000, 5, 300000, 300000)]


def test_a_run_that_needs_too_much_memory_is_refused_and_the_model_goes_on():
    need("node")
    model = parse("(int64 n) => (y) { y = Range(zero, n, one) }", zero=np.int64(0), one=np.int64(1))
    script = """
    const model = await (await import("./model.mjs")).load();
    const upTo = (n) => model.run({ n: { data: BigInt64Array.of(n), shape: [] } }).y.data.join();
    try { upTo(500000000n) } catch (error) { console.log(error.status, error.message) }
    console.log(upTo(3n));
    """
    with bundle(model, target="wasm32") as folder:
        refusal, numbers = run("node", "--input-type=module", "-e", script, cwd=folder).splitlines()
    assert refusal.startswith("6 ") and "4000000000 bytes" in refusal and numbers == "0,1,2"


def test_a_model_that_does_not_fit_in_32_bits_is_refused():
    model = parse("(float[n] x) => (float[n] y) { y = Relu(x) }")
    with (
        pytest.raises(LimitExceeded, match=r"32-bit addresses.* 2400000000 more"),
        bundle(model, target="wasm32", dims={"n": {"min": 1, "max": 300_000_000}}),
    ):
        pass


def test_sizes_beyond_32_bits_are_computed_rightly():
    need("node")
    model = parse(
        "(float[n] x) => (int64[1] y) { s = Shape(x)  square = Mul(s, s)  y = Div(square, k) }", k=np.array([3])
    )
    assert_right(model, {"x": np.zeros(200_000, np.float32)}, target="wasm32", dims={"n": {"min": 1, "max": 200_000}})
