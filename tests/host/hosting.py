"""A real `kiln host`, and requests to it."""

import json
import socket
from contextlib import closing
from http.client import HTTPResponse

import httpx
import numpy as np

from app.host.limits import Limits
from tests.app.harness import PATIENCE, Daemon

INFER = "/v2/models/model/infer"
JSON_LENGTH = "Inference-Header-Content-Length"
LIMITS = Limits(
    threads=1,
    concurrency=1,
    request_bytes=8 << 20,
    output_bytes=64,
    memory_bytes=None,
    pending_bytes=1 << 20,
    sequences=2,
    run_seconds=100,
    timeout_seconds=100,
)


class Host(Daemon):
    def __init__(self, folder, bundle, *flags, **settings):
        super().__init__(folder, "host", bundle, "--port", "0", *map(str, flags), **settings)
        banner = self.process.stdout.readline()
        assert banner, self.log
        self.url = banner.split()[-1]
        self.http = httpx.Client(base_url=self.url, timeout=PATIENCE, trust_env=False)
        self.port = self.http.base_url.port

    def __exit__(self, *exception):
        self.http.close()
        super().__exit__(*exception)

    def post(self, inputs, binary=b"", **fields):
        """NaN and infinity are written as bare words, as tritonclient writes them."""
        text = json.dumps({"inputs": inputs, **fields}).encode()
        return self.http.post(INFER, content=text + binary, headers={JSON_LENGTH: str(len(text))} if binary else {})

    def begin(self, headers, body=b""):
        """Gives a connection on which a request has been sent as far as `body` goes."""
        connection = socket.create_connection(("127.0.0.1", self.port), PATIENCE)
        connection.sendall(f"POST {INFER} HTTP/1.1\r\nHost: localhost\r\n{headers}\r\n\r\n".encode() + body)
        return closing(connection)


def response_on(connection):
    with HTTPResponse(connection) as response:
        response.begin()
        return httpx.Response(response.status, headers=response.getheaders(), content=response.read())


def tensor(name, datatype, array):
    array = np.asarray(array)
    return {"name": name, "datatype": datatype, "shape": array.shape, "data": array.ravel().tolist()}


def outputs_of(response):
    assert response.status_code == 200, response.text
    return {each["name"]: each["data"] for each in response.json()["outputs"]}


def error_of(response, status=400):
    assert (response.status_code, response.headers["content-type"]) == (status, "application/json"), response.text
    assert list(response.json()) == ["error"]
    return response.json()["error"]
