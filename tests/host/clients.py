"""Drives the real clients of the protocol. It runs in their own environment, which `make test` makes.

Each line of its input is a file with a pickled list of calls. It replaces that with their results, and prints a line.
"""

import asyncio
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import kserve
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype


def with_triton(url, model, feeds, outputs, binary, **options):
    inputs = [
        triton.InferInput(name, list(x.shape), np_to_triton_dtype(x.dtype)).set_data_from_numpy(x, binary)
        for name, x in feeds.items()
    ]
    wanted = None if binary else [triton.InferRequestedOutput(name, binary_data=False) for name in outputs]
    with triton.InferenceServerClient(url.removeprefix("http://")) as client:
        assert client.is_server_live() and client.is_server_ready() and client.is_model_ready(model, "1")
        assert client.get_server_metadata()["name"] == "tensorkiln" and not client.is_model_ready("other")
        assert [each["name"] for each in client.get_model_metadata(model)["inputs"]] == list(feeds)
        try:
            result = client.infer(model, inputs, outputs=wanted, request_id="mine", **options)
        except InferenceServerException as error:
            return f"{error.status()} {error.message()}"
    assert result.get_response()["id"] == "mine"
    return {name: result.as_numpy(name) for name in outputs}


async def _with_kserve(url, model, feeds, outputs, binary, **options):
    inputs = [kserve.InferInput(name, list(x.shape), np_to_triton_dtype(x.dtype)) for name, x in feeds.items()]
    for each, x in zip(inputs, feeds.values()):
        each.set_data_from_numpy(x, binary_data=binary or x.dtype == "float16")  # It refuses to write FP16 as JSON.
    request = kserve.InferRequest(
        model, inputs, request_id="mine", parameters={"binary_data_output": binary, **options}
    )
    config = kserve.RESTConfig(protocol="v2", transport=httpx.AsyncHTTPTransport(verify=False), verify=False)
    async with kserve.InferenceRESTClient(config) as client:
        assert await client.is_server_live(url) and await client.is_server_ready(url)
        assert await client.is_model_ready(url, model) and not await client.is_model_ready(url, "other")
        try:
            response = await client.infer(url, request, model_name=model)
        except httpx.HTTPStatusError as error:
            return f"{error.response.status_code} {error}"
    assert response.id == "mine"
    return {name: response.get_output_by_name(name).as_numpy() for name in outputs}


def with_kserve(**call):
    return asyncio.run(_with_kserve(**call))


def answer(call):
    return {"triton": with_triton, "kserve": with_kserve}[call.pop("client")](**call)


if __name__ == "__main__":
    for line in sys.stdin:
        file = Path(line.rstrip("\n"))
        with ThreadPoolExecutor(16) as pool:
            file.write_bytes(pickle.dumps(list(pool.map(answer, pickle.loads(file.read_bytes())))))
        print("done", flush=True)
