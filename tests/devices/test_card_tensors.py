"""Inputs, outputs and state that lie on the card, and runs in the order of a caller's stream."""

import ctypes
import gc
import json
from contextlib import ExitStack, contextmanager
from ctypes import byref, c_size_t, c_uint64, c_void_p

import numpy as np
import pytest

from compiler.bundle.load import load_model
from compiler.errors import InvalidSpec
from compiler.runtime.model import _Tensor
from compiler.target import resolve_device
from compiler.target.card import open_driver
from tests.app.harness import kiln
from tests.devices import lookup
from tests.support.graphs import normal, parse
from tests.support.running import bundle, spec_of

BAD_ARGUMENT, BAD_TENSOR = 1, 2
TWICE = parse("(float[n] x) => (float[n] y) { y = Add(x, x) }")


class Managed(ctypes.Structure):
    """DLManagedTensor, from dlpack.h."""

    _fields_ = (
        ("data", c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", c_uint64),
        ("manager", c_void_p),
        ("deleter", c_void_p),
    )


def managed_in(capsule):
    get = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))
    return Managed.from_address(get(capsule, b"dltensor"))


class Other:
    """Another library that uses the card, through the driver. It has one stream of its own."""

    def __init__(self, stack):
        self._driver, self._stack, context, self.stream = open_driver(), stack, c_void_p(), c_void_p()
        self.call("cuInit", 0)
        self.call("cuDevicePrimaryCtxRetain", byref(context), 0)
        stack.callback(self.call, "cuDevicePrimaryCtxRelease_v2", 0)
        self.call("cuCtxPushCurrent_v2", context)
        stack.callback(self.call, "cuCtxPopCurrent_v2", byref(c_void_p()))
        self.call("cuStreamCreate", byref(self.stream), 1)
        stack.callback(self.call, "cuStreamDestroy_v2", self.stream)

    def call(self, name, *arguments):
        assert self._driver[name](*arguments) == 0, name

    def upload(self, array, stream):
        """It does not wait, so the data is there only for work that is ordered after the stream."""
        address, array = c_void_p(), np.ascontiguousarray(array)
        self.call("cuMemAlloc_v2", byref(address), c_size_t(max(array.nbytes, 1)))
        self._stack.callback(lambda kept=array: self.call("cuMemFree_v2", address))
        if array.size:
            self.call("cuMemcpyAsync", address, c_void_p(array.ctypes.data), c_size_t(array.nbytes), stream)
        return address.value

    def download(self, address, like, stream):
        array = np.empty_like(like)
        self.call("cuMemcpyAsync", c_void_p(array.ctypes.data), c_void_p(address), c_size_t(array.nbytes), stream)
        self.call("cuStreamSynchronize", stream)
        return array

    @contextmanager
    def capturing(self):
        graph = c_void_p()
        self.call("cuStreamBeginCapture_v2", self.stream, 0)
        try:
            yield
        finally:
            self.call("cuStreamEndCapture", self.stream, byref(graph))
            self.call("cuGraphDestroy", graph)


class Foreign:
    """A tensor of that library, with the shape and strides of the array."""

    def __init__(self, other, array, index=0):
        self._other, self._array, self._index = other, array, index

    def __dlpack_device__(self):
        return 2, self._index

    def __dlpack__(self, stream):
        capsule = self._array.__dlpack__()
        tensor = managed_in(capsule)
        tensor.data, tensor.device[:] = self._other.upload(self._array, c_void_p(stream)), self.__dlpack_device__()
        return capsule


@pytest.fixture
def other(cuda):
    with ExitStack() as stack:
        yield Other(stack)


def wanted(feeds):
    return np.tanh(lookup.TABLE[feeds["ids"]] @ lookup.WEIGHTS) + feeds["x"]


def test_tensors_come_and_go_by_dlpack(cuda, other):
    feeds = lookup.feeds()
    with load_model(lookup.built(**cuda)) as model:
        (y,) = model.run(None, {name: Foreign(other, x) for name, x in feeds.items()})
        (again,) = model.run(None, {"ids": model.to_device(feeds["ids"]), "x": y})
        (empty,) = model.run(None, {name: Foreign(other, x) for name, x in lookup.feeds(0).items()})
        lookup.check(model)
    capsule, address = y.__dlpack__(stream=1), y.address
    del y  # The capsule alone keeps the memory, and the closed model.
    gc.collect()
    tensor = managed_in(capsule)
    facts = tensor.data, tensor.device[:], tensor.shape[: tensor.ndim], tensor.code, tensor.bits, tensor.lanes
    assert facts == (address, [2, 0], [lookup.TYPICAL, 8], 2, 32, 1)
    first = other.download(address, feeds["x"], other.stream)
    np.testing.assert_allclose(first, wanted(feeds), atol=1e-5)
    np.testing.assert_allclose(np.asarray(again), wanted(feeds | {"x": first}), atol=1e-5)
    np.testing.assert_array_equal(np.from_dlpack(again, device="cpu"), again.numpy())
    assert empty.numpy().shape == (0, 8)
    copied = managed_in(capsule := again.__dlpack__(stream=1, copy=True)).data
    assert copied != again.address
    np.testing.assert_array_equal(other.download(copied, feeds["x"], other.stream), again.numpy())


@pytest.mark.gpu
def test_pytorchs_tensors_come_and_go_on_any_stream(real_cuda):
    """A long product precedes each input, and the last run comes while PyTorch captures a graph of its own."""
    torch, feeds = pytest.importorskip("torch"), lookup.feeds()
    large, graph = torch.ones(4096, 4096, device="cuda"), torch.cuda.CUDAGraph()
    ids, x = (torch.from_numpy(feeds[name]).cuda() for name in ("ids", "x"))
    with load_model(lookup.built(**real_cuda)) as model:
        for stream in torch.cuda.default_stream(), torch.cuda.Stream():
            with torch.cuda.stream(stream):
                late = x * (large @ large)[0, 0] / 4096
                y = torch.from_dlpack(model.run(None, {"ids": ids, "x": late})[0])
                assert y.is_cuda
                np.testing.assert_allclose(y.cpu().numpy(), wanted(feeds), atol=1e-5)
        with torch.cuda.graph(graph):
            doubled = 2 * x
            lookup.check(model)
        graph.replay()
    np.testing.assert_array_equal(doubled.cpu().numpy(), 2 * feeds["x"])


def test_a_bad_tensor_on_the_card_is_named(cuda, other):
    feeds = lookup.feeds()
    faults = {
        "Input 'x' is float64; it must be float32": Foreign(other, feeds["x"].astype(np.float64)),
        "Input 'x' is on the card, and is not dense": Foreign(other, normal(8, lookup.TYPICAL).T),
        "Input 'x' is on CUDA device 1; the model is on 0": Foreign(other, feeds["x"], index=1),
        r"Input 'x' has shape \[8\]": Foreign(other, normal(8)),
    }
    with load_model(lookup.built(**cuda)) as model:
        for message, x in faults.items():
            with pytest.raises(ValueError, match=message):
                model.run(None, feeds | {"x": x})
        with pytest.raises(ValueError, match="out of bounds"):
            model.run(None, {name: Foreign(other, x) for name, x in lookup.bad_feeds().items()})
        lookup.check(model)


def test_what_the_host_computes_goes_through_the_host(cuda, other):
    out, feeds = lookup.built(**cuda, on_device=[{"nodes": "shift", "device": "cpu"}]), lookup.feeds()
    assert lookup.report(out, "manifest")["card"] == {"device": "gpu", "index": 0, "inputs": ["ids"], "outputs": []}
    with load_model(out) as model:
        (y,) = model.run(None, {name: Foreign(other, x) for name, x in feeds.items()})
    assert type(y) is np.ndarray
    np.testing.assert_allclose(y, wanted(feeds), atol=1e-5)
    with c_api(out) as (run, library):
        x = other.upload(feeds["x"], other.stream)
        assert (
            run([(feeds["ids"].ctypes.data, feeds["ids"]), (x, feeds["x"])], (y.ctypes.data, y), other.stream)
            == BAD_TENSOR
        )
        assert b"'x' lies on the card, and this model uses it elsewhere" in library.model_last_error()
        other.call("cuStreamSynchronize", other.stream)


def test_the_host_reads_an_input_only_after_the_callers_stream_has_filled_it(cuda, other):
    out, feeds = lookup.built(**cuda, on_device=[{"nodes": "find", "device": "cpu"}]), lookup.feeds()
    ids, x, y, pinned = feeds["ids"], feeds["x"], np.empty_like(feeds["x"]), c_void_p()
    with c_api(out) as (run, _), ExitStack() as stack:
        other.call("cuMemHostAlloc", byref(pinned), c_size_t(ids.nbytes), 0)
        stack.callback(other.call, "cuMemFreeHost", pinned)
        ctypes.memset(pinned, 0, ids.nbytes)
        source = c_void_p(other.upload(ids, other.stream))
        other.call("cuMemcpyAsync", pinned, source, c_size_t(ids.nbytes), other.stream)
        assert run([(pinned.value, ids), (x.ctypes.data, x)], (y.ctypes.data, y), other.stream) == 0
    np.testing.assert_allclose(y, wanted(feeds), atol=1e-5)


@contextmanager
def c_api(out):
    """Gives a function that calls `run_on_stream` on pairs of an address and an array of the same type."""
    library, model, context = ctypes.CDLL(str(out / "libmodel.so")), c_void_p(), c_void_p()
    library.model_last_error.restype = ctypes.c_char_p
    assert library.model_load(bytes(out / "weights.bin"), None, byref(model)) == 0
    assert library.model_context_create(model, None, byref(context)) == 0

    def tensors(pairs):
        each = (_Tensor(at, 7 if x.dtype == np.int64 else 1, x.ndim, x.shape, x.nbytes) for at, x in pairs)
        return (_Tensor * len(pairs))(*each), c_size_t(len(pairs))

    def run(inputs, output, stream):
        return library.model_run_on_stream(context, *tensors(inputs), *tensors([output]), stream)

    try:
        yield run, library
    finally:
        library.model_context_free(context)
        library.model_free(model)


@pytest.fixture
def twice(cuda):
    with bundle(TWICE, **cuda) as out:
        yield out


def test_runs_are_in_the_order_of_the_callers_stream_also_beside_a_capture(twice, other):
    """The size is open, so the arena grows while earlier runs are still queued."""
    with c_api(twice) as (run, library):
        results = []
        for x in normal(5), normal(5, seed=1), normal(70_000):
            a, b = other.upload(x, other.stream), other.upload(0 * x, other.stream)
            assert run([(a, x)], (b, x), other.stream) == run([(b, x)], (a, x), other.stream) == 0
            results.append((a, x))
        for address, x in results:
            np.testing.assert_array_equal(other.download(address, x, other.stream), 4 * x)
        with other.capturing():
            assert run([(a, x)], (b, x), other.stream) == BAD_ARGUMENT
            assert b"is capturing a graph" in library.model_last_error()
            with load_model(twice) as model:  # This allocates and waits, which the capture forbids to a strict thread.
                large = normal(5 << 20)  # It goes through the pinned memory in several rounds.
                np.testing.assert_array_equal(model.run(None, {"x": large})[0], 2 * large)


def test_a_run_without_checks_or_host_results_does_not_wait(emulator, emulated_cuda):
    with ExitStack() as stack, bundle(TWICE, dims={"n": 5}, **emulated_cuda) as out:
        other, x, y = Other(stack), normal(5), np.empty(5, np.float32)
        with c_api(out) as (run, _):
            address = other.upload(y, other.stream)
            with emulator.watched() as calls:
                assert run([(x.ctypes.data, x)], (address, x), other.stream) == 0
            assert calls["cuStreamSynchronize"] == 0
            assert run([(address, x)], (y.ctypes.data, y), other.stream) == 0
            np.testing.assert_array_equal(y, 4 * x)
        with load_model(out) as model, emulator.watched() as calls:
            for _ in range(5):
                model.run(None, {"x": model.run(None, {"x": Foreign(other, x)})[0]})
        assert calls["cuMemAlloc"] == 5 + 2, "beside the other library's inputs, two outputs are used again and again"


STATEFUL = parse(
    """(int64[1] at, float[past, 2] cache) => (float[2] y, float[] longer) {
        row = Gather(table, at)
        longer = Concat<axis = 0>(cache, row)
        y = ReduceSum<keepdims = 0>(longer, first)
    }""",
    table=np.float32([[1, 2], [10, 20]]),
    first=np.array([0]),
)


def test_state_stays_on_the_card(cuda, request):
    with bundle(STATEFUL, state={"cache": "longer"}, **cuda) as out, load_model(out) as model:
        assert lookup.report(out, "manifest")["card"]["inputs"] == ["at", "cache"]
        with model.session() as session:
            assert [session.run(None, {"at": [n]})[0].tolist() for n in (0, 1, 1)] == [[1, 2], [11, 22], [21, 42]]
            with pytest.raises(ValueError, match="out of bounds"):
                session.run(None, {"at": [2]})
            for _ in range(40):
                (y,) = session.run(None, {"at": [0]})
            assert y.tolist() == [61, 122]
            if "emulator" in request.fixturenames:
                with request.getfixturevalue("emulator").watched() as calls:
                    session.run(None, {"at": [0]})
                copies = [calls[f"cuMemcpy{way}Async"] for way in ("HtoD", "DtoH", "")]
                assert copies == [1, 2, 2], "only the input, the output and the fault word cross the bus"
            session.reset()
            assert session.run(None, {"at": [1]})[0].tolist() == [10, 20]
        y, longer = model.run(None, {"at": np.array([0]), "cache": np.float32([[5, 5]])})
        assert (y.tolist(), longer.tolist()) == ([6, 7], [[5, 5], [1, 2]])


def test_what_probe_prints_of_a_card_is_a_device(emulator):
    driver = {"KILN_CUDA_DRIVER": emulator.path}
    printed, preset = json.loads(kiln("probe", "--card", **driver).stdout), resolve_device("h100").describe()
    assert spec_of(devices={"gpu": printed}).devices == {"gpu": printed}
    rates = {name: pytest.approx(preset[name], rel=0.01) for name in ("gflops", "memory_gb_per_second")}
    assert printed == preset | rates | {"copy_gb_per_second": 10}
    refused = kiln("probe", "--index", "1", **driver)
    assert refused.returncode and "There is no card 1: NVIDIA's driver finds 1." in refused.stderr


def test_presets_can_be_overridden_within_what_the_arch_has():
    attrs = resolve_device({"preset": "A100", "index": 2}).attrs
    assert (attrs.arch, attrs.index, attrs.multiprocessors, attrs.shared_bytes) == ("sm_80", 2, 108, 163 << 10)
    assert (
        resolve_device({"kind": "cuda", "arch": "sm_80"}).attrs.shared_bytes == resolve_device("l4").attrs.shared_bytes
    )
    with pytest.raises(InvalidSpec, match="a block of sm_75 has at most 65536"):
        spec_of(devices={"gpu": {"preset": "t4", "shared_bytes": 100_000}})
    with pytest.raises(InvalidSpec, match="Did you mean 'h100'"):
        spec_of(devices={"gpu": "h10"})
