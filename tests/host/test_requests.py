"""`kiln host` over plain HTTP: its routes, its refusals and its limits."""

import asyncio
import gzip
import json
import re
import shutil
import signal
import socket
import zlib
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest

from app.host.endpoint import Endpoint, Manifest
from app.host.limits import TooLarge
from app.host.messages import read_request
from app.host.routes import create_app
from tests.app.harness import kiln, until
from tests.host.hosting import INFER, JSON_LENGTH, LIMITS, Host, error_of, outputs_of, response_on, tensor
from tests.support.graphs import normal
from tests.support.running import oracle

X = normal(2, 3)


def inputs(x=X, trips=1, size=1, **changes):
    """`changes` are to the tensor `x`."""
    return [tensor("x", "FP32", x) | changes, tensor("trips", "INT64", trips), tensor("size", "INT64", [size])]


def body(**given):
    return json.dumps({"inputs": inputs(**given)}).encode()


def test_the_server_and_the_model_describe_themselves(host):
    assert "binary_tensor_data" in host.http.get("/v2").json()["extensions"]
    assert [host.http.get(f"/v2/health/{it}").json() for it in ("live", "ready")] == [{"live": True}, {"ready": True}]
    for path in "/v2/models/model", "/v2/models/model/versions/1":
        assert host.http.get(f"{path}/ready").json() == {"name": "model", "ready": True}
        found = host.http.get(path).json()
        assert (found["name"], found["versions"]) == ("model", ["1"])
        assert [tuple(it.values()) for it in found["inputs"]] == [
            ("x", "FP32", [-1, 3]),
            ("trips", "INT64", []),
            ("size", "INT64", [1]),
        ]
        assert [it["shape"] for it in found["outputs"]] == [[-1, 2], [-1, -1], [], [-1]]


def test_unknown_paths_are_named(host):
    assert "has 'model'" in error_of(host.http.post("/v2/models/other/infer", content=body()), 404)
    assert "no version '2'" in error_of(host.http.get("/v2/models/model/versions/2/ready"), 404)
    assert "GET '/v1/models'" in error_of(host.http.get("/v1/models"), 404)
    assert "GET" in error_of(refused := host.http.get(INFER), 405) and refused.headers["allow"] == "POST"


@pytest.mark.parametrize("rows", [0, 2, 300])
def test_flat_and_nested_json_give_the_oracles_answers(host, model, rows):
    x = normal(rows, 3)
    want = oracle(model, {"x": x, "trips": np.array(3), "size": np.array([2])})
    for data in x.ravel().tolist(), x.tolist():
        response = host.post(inputs(x, 3, 2, data=data), id='é "1"', outputs=None)
        assert [it["shape"] for it in response.json()["outputs"]] == [list(y.shape) for y in want.values()]
        assert (response.json()["id"], response.json()["model_name"]) == ('é "1"', "model")
        for name, values in outputs_of(response).items():
            np.testing.assert_allclose(values, want[name].ravel(), atol=1e-5)


def test_requested_outputs_come_in_their_order_and_their_form(host):
    plain = outputs_of(host.post(inputs()))
    wanted = [{"name": "total"}, {"name": "outer", "parameters": {"binary_data": False}}, {"name": "y"}]
    binary = inputs(data=None, parameters={"binary_data_size": X.nbytes})
    response = host.post(binary, X.tobytes(), outputs=wanted, parameters={"binary_data_output": True})
    length = int(response.headers[JSON_LENGTH])
    total, outer, y = json.loads(response.content[:length])["outputs"]
    assert (total["parameters"], y["parameters"]) == ({"binary_data_size": 4}, {"binary_data_size": 16})
    assert outer["data"] == plain["outer"]
    assert np.frombuffer(response.content[length:], np.float32).tolist() == plain["total"] + plain["y"]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"inputs": inputs(normal(2, 4))}, "'x' has shape [2, 4]; it must have shape [n, 3]"),
        ({"inputs": inputs(normal(3))}, "'x' has shape [3]; it must have shape [n, 3]"),
        ({"inputs": inputs(shape=[1 << 60, 3])}, f"has 6 values, and its shape [{1 << 60}, 3] takes"),
        ({"inputs": inputs(shape=[-1, 3])}, "inputs.0.shape.0: Input should be greater than or equal to 0"),
        ({"inputs": inputs(shape=[2.5, 3])}, "inputs.0.shape.0"),
        ({"inputs": inputs(datatype="FP64")}, "'x' has the datatype 'FP64'; it must be FP32"),
        ({"inputs": inputs(data=X.T.tolist())}, "neither flat, nor nested as its shape [2, 3]"),
        ({"inputs": inputs(data=None)}, "either `data` or the parameter `binary_data_size`"),
        ({"inputs": inputs(data=None, parameters={"binary_data_size": 24})}, "add up to 24, and 0 bytes follow"),
        ({"inputs": inputs(), "binary": b"more"}, "add up to 0, and 4 bytes follow"),
        ({"inputs": inputs(data=None, parameters={"binary_data_size": 4}), "binary": b"four"}, "[2, 3] takes 24"),
        ({"inputs": inputs(name="z")}, "There is no input 'z'. The inputs are ['x', 'trips', 'size']"),
        ({"inputs": inputs()[1:]}, "Input 'x' is missing"),
        ({"inputs": inputs() * 2}, "The input 'x' is listed twice"),
        ({"inputs": inputs(size=-1)}, "ConstantOfShape"),
        ({"inputs": [7]}, "inputs.0: this must be an object"),
        ({"inputs": inputs(), "outputs": [{"name": "z"}]}, "There is no output 'z'"),
        ({"inputs": inputs(), "outputs": [{"name": "y", "parameters": {"classification": 2}}]}, "`classification`"),
    ],
)
def test_a_wrong_request_is_told_why(host, fields, message):
    assert message in error_of(host.post(**fields))


@pytest.mark.parametrize(
    ("content", "headers", "status", "message"),
    [
        (b"", {}, 400, "not valid JSON"),
        (b"[" * 100_000, {}, 400, "not valid JSON"),
        (b"{}", {}, 400, "inputs: Field required"),
        (body() + b"\0\1", {}, 400, f"send {JSON_LENGTH}"),
        (body(), {JSON_LENGTH: "9999"}, 400, "up to the body's"),
        (body(), {JSON_LENGTH: "-1"}, 400, "up to the body's"),
        (body(), {"Content-Encoding": "br"}, 415, "gzip or deflate"),
        (body(), {"Content-Encoding": "gzip"}, 400, "not valid gzip"),
        (gzip.compress(body())[:-4], {"Content-Encoding": "gzip"}, 400, "not one whole stream"),
        (zlib.compress(bytes(2 << 20)), {"Content-Encoding": "deflate"}, 413, "inflates to over 1048576 bytes"),
        (bytes(8 << 20), {}, 413, "over 1048576 bytes, which is the server's --max-request-bytes"),
        (body(), {"Origin": "https://example.com"}, 403, "a page of 'https://example.com'"),
        (body(), {"Host": "example.com"}, 403, "not a loopback address"),
        (body(x=np.ones((5000, 3))), {}, 413, "outputs would take 100040004 bytes"),
        (body(size=10 << 20), {}, 413, "`max_output_bytes` is 33554432"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_body_is_told_why_and_harms_no_other(host, content, headers, status, message):
    assert message in error_of(host.http.post(INFER, content=content, headers=headers), status)
    assert outputs_of(host.post(inputs()))


def test_off_loopback_any_host_is_served(folder):
    manifest = Manifest.model_validate_json((folder / "manifest.json").read_bytes())
    app = create_app(Endpoint("model", folder, manifest, LIMITS), LIMITS, is_on_loopback=False)
    in_process = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://model.cluster.invalid")
    assert outputs_of(asyncio.run(in_process.post(INFER, content=body())))["total"] == [1]


def test_a_large_body_is_refused_before_it_ends(host):
    with host.begin(f"Content-Length: {1 << 40}") as connection:
        assert "--max-request-bytes" in error_of(response_on(connection), 413)
    with host.begin("Transfer-Encoding: chunked", (b"80000\r\n" + bytes(1 << 19) + b"\r\n") * 3) as connection:
        assert "--max-request-bytes" in error_of(response_on(connection), 413)
    assert outputs_of(host.http.post(INFER, content=iter([body()[:9], body()[9:]])))


def test_sixteen_clients_at_once_each_get_their_own_answers(host):
    def client(number):
        for step in range(10):
            x = normal(1 + (number + step) % 7, 3, seed=number)
            response = host.post(inputs(x), id=f"{number}/{step}")
            np.testing.assert_allclose(outputs_of(response)["outer"], (x @ x.T).ravel(), atol=1e-5)
            assert response.json()["id"] == f"{number}/{step}"

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(client, range(16)))


def test_slow_clients_hold_bounded_memory_for_a_bounded_time(folder, tmp_path):
    with Host(tmp_path, folder, "--max-pending-bytes", "1MiB", "--timeout", 2, "--concurrency", 1) as host:
        with host.begin("Content-Length: 60000000", b"{") as silent:
            assert outputs_of(host.post(inputs()))  # What a request only announces takes no room.
            silent.sendall(bytes(2 << 20))
            busy = until(lambda: (response := host.post(inputs())).is_error and response)
            assert "--max-pending-bytes" in error_of(busy, 503) and busy.headers["retry-after"]
            assert "--timeout" in error_of(response_on(silent), 408)

        unread = json.dumps({"inputs": inputs(size=16 << 20), "parameters": {"binary_data_output": True}}).encode()
        with host.begin(f"Content-Length: {len(unread)}", unread) as connection:
            assert connection.recv(12) == b"HTTP/1.1 200"
            assert "--max-pending-bytes" in error_of(host.post(inputs()), 503)
            until(lambda: host.post(inputs()).is_success)


def test_a_long_run_ends_when_its_time_is_up_or_its_client_has_gone(host, folder, tmp_path):
    endless = body(trips=1 << 60)
    with Host(tmp_path, folder, "--max-run-seconds", 1, "--concurrency", 1) as limited:
        assert "--max-run-seconds" in error_of(limited.http.post(INFER, content=endless), 504)
        assert outputs_of(limited.post(inputs()))["total"] == [1]
    for _ in range(4):  # These would take all the turns.
        with host.begin(f"Content-Length: {len(endless)}", endless):
            assert outputs_of(host.post(inputs()))["total"] == [1]


def test_json_of_countless_arrays_is_refused_before_it_is_parsed():
    with pytest.raises(TooLarge, match="over 2097152 arrays and objects"):
        read_request({}, b'{"inputs": [' + b"[]," * (1 << 21), 64 << 20)


def test_it_imports_no_compiler_and_finishes_its_requests_on_sigterm(folder, tmp_path):
    imports = {"PYTHONPROFILEIMPORTTIME": 1, "KILN_PASS_ENV": "PYTHONPROFILEIMPORTTIME"}
    with Host(tmp_path, folder, **imports) as host, host.begin(f"Content-Length: {len(body())}") as connection:
        want = outputs_of(host.post(inputs()))
        host.process.send_signal(signal.SIGTERM)
        until(lambda: has_stopped_listening(host))
        connection.sendall(body())
        assert outputs_of(response_on(connection)) == want
        assert host.process.wait(60) == 0
        modules = set(re.findall(r"(?m)^import time:.*\| +(\S+)$", host.log))
    assert "app.host.routes" in modules and "Traceback" not in host.log
    unwanted = re.compile(r"(compiler|onnx|onnxruntime|ziglang|celery|sqlalchemy|fastapi)(\.|$)")
    assert set(filter(unwanted.match, modules)) == {"compiler", "compiler.errors", "compiler.quotas"}


def has_stopped_listening(host):
    try:
        socket.create_connection(("127.0.0.1", host.port)).close()
    except ConnectionError:
        return True
    return False


def test_it_does_not_start_on_a_taken_port_or_a_bad_bundle(host, folder, tmp_path):
    taken = kiln("host", folder, "--port", host.port)
    assert taken.returncode == 2 and "Address already in use" in taken.stderr

    copy = shutil.copytree(folder, tmp_path / "bundle")
    (copy / "verification.json").write_text('{"status": "failed", "reason": "y is off."}')
    failed = kiln("host", copy, "--port", 0)
    assert failed.returncode == 3 and "y is off." in failed.stderr
    (copy / "model.py").write_text("raise SystemExit(0)")
    damaged = kiln("host", copy, "--port", 0)
    assert damaged.returncode == 3 and "'model.py' has 19 bytes" in damaged.stderr
