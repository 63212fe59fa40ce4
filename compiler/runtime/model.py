"""Runs a model compiled by Tensorkiln, with the calls of onnxruntime's `InferenceSession`. It needs only numpy.

model = Model()
outputs = model.run(None, {"input": array})
"""

import ctypes
import importlib
import json
import math
import operator
import os
import runpy
import sys
import tempfile
import threading
import warnings
import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

if TYPE_CHECKING:
    from .card import Card, DeviceArray

__all__ = ["Model", "Session", "TensorInfo"]

_Array: TypeAlias = "np.ndarray[Any, np.dtype[Any]]"

_FILE = Path(__file__).absolute()
_MANIFEST_FORMAT = 1
_ABI_VERSION = 1
_MAX_THREADS = 1024
_MOST_COPIED_BYTES = 32 << 10  # Copying this much takes about as long as asking numpy for one array's address.
_CALLERS_FAULTS = (1, 2, 3)  # KILN_BAD_ARGUMENT, KILN_BAD_TENSOR and KILN_BAD_DATA.
_NO_RESOURCES = 6
_STOPPED = 11
_ON_CARD = (2, 13)  # These are DLPack's numbers for a CUDA device's own memory and its managed memory.
_PROMPT_PIECE = 512  # A longer prompt is fed in pieces, so that the working memory does not grow with it.
_ONNX_NAMES = {"float32": "float", "float64": "double", "float8_e8m0fnu": "float8e8m0"}
_dtype_and_rank = operator.attrgetter("dtype", "rank")
_DTYPE_CODES = {
    "float32": 1,
    "uint8": 2,
    "int8": 3,
    "uint16": 4,
    "int16": 5,
    "int32": 6,
    "int64": 7,
    "bool": 9,
    "float16": 10,
    "float64": 11,
    "uint32": 12,
    "uint64": 13,
    "bfloat16": 16,
    "float8_e4m3fn": 17,
    "float8_e4m3fnuz": 18,
    "float8_e5m2": 19,
    "float8_e5m2fnuz": 20,
    "uint4": 21,
    "int4": 22,
    "float8_e8m0fnu": 24,
}


class TensorInfo(NamedTuple):
    """Describes an input or an output. A size that varies is a name or a formula; `type` is like `tensor(float)`."""

    name: str
    shape: list[int | str]
    type: str


class Model:
    """Loads the bundle in the folder `path`, which by default is the folder that holds this file.

    A run uses `threads` threads, by default one for each CPU that the process may use. Runs may overlap: each takes a
    context of its own, and the contexts are kept for later runs. A bundle of several x86 levels takes the best that
    this CPU can run, unless `level` names one. With `skip_checksum`, damage to the weights goes unnoticed. A run
    with open sizes is refused if it needs more working memory than `max_memory_bytes`, or than the machine has. Any run
    is refused if its outputs would take more than `max_output_bytes`. Without `zipmap`, ZipMap's output is its matrix
    of scores, and no dicts are made."""

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        threads: int | None = None,
        level: str | None = None,
        *,
        skip_checksum: bool = False,
        max_memory_bytes: int | None = None,
        max_output_bytes: int | None = None,
        zipmap: bool = True,
    ) -> None:
        if threads is not None and not 1 <= operator.index(threads) <= _MAX_THREADS:
            raise ValueError(f"threads is {threads}; it must be None or from 1 to {_MAX_THREADS}.")
        limits = {"max_memory_bytes": max_memory_bytes, "max_output_bytes": max_output_bytes}
        for name, limit in limits.items():
            if limit is not None and not 1 <= operator.index(limit) <= sys.maxsize:
                raise ValueError(f"{name} is {limit}; it must be None or a positive number.")
        folder = _FILE.parent if path is None else Path(path).resolve()  # A link may be repointed between two reads.
        manifest = json.loads((folder / "manifest.json").read_bytes())
        if manifest["format"] != _MANIFEST_FORMAT:
            raise RuntimeError(f"The bundle in '{folder}' has format {manifest['format']}. Use its own model.py.")
        self._arguments = str(folder), threads, level, {"skip_checksum": skip_checksum, "zipmap": zipmap, **limits}
        self._settings = threads or 0, max_memory_bytes or 0, max_output_bytes or 0
        self._manifest, state = manifest, manifest.get("state", ())
        self._ports = self._all_ports = _Ports(manifest["inputs"], manifest["outputs"], zipmap=zipmap)
        if state:
            sides = ([*manifest[f"{side}s"], *(pair[side] for pair in state)] for side in ("input", "output"))
            self._all_ports = _Ports(*sides, zipmap=zipmap)
        levels = [each["name"] for each in manifest.get("levels", ())]
        if level is not None and level not in levels:
            raise ValueError(f"The bundle has no level {level!r}. Its levels are {levels}.")
        library = _Library(folder, manifest, level, skip_checksum)
        self._level = library.level_name() if levels else None
        devices = [device["name"] for device in manifest["requires"].get("devices", ())]
        self._devices = library.query_devices("device_name", devices)
        self._device_types = library.query_devices("device_type", devices)
        # A fork could leave a lock held, so there is none. A list's pop and append are atomic.
        self._open: tuple[_Library, list[_Context]] | None = library, [] if state else [self._new_context(library)]
        self._own_sessions: list[Session] = []
        for name in (name for name, kind in self._device_types.items() if kind == "cpu"):
            fact = f"The device {name!r} is a CPU, and not a GPU or an accelerator: {self._devices[name]}."
            warnings.warn(f'{fact} Compile with "allow_cpu": false to refuse one.', RuntimeWarning, stacklevel=2)

    def get_inputs(self) -> list[TensorInfo]:
        return [port.info() for port in self._ports.inputs]

    def get_outputs(self) -> list[TensorInfo]:
        return [port.info() for port in self._ports.outputs]

    def get_devices(self) -> dict[str, str]:
        """Returns the driver's own name for each device that the bundle runs on beside the CPU."""
        return dict(self._devices)

    def get_device_types(self) -> dict[str, str]:
        """Returns the type of each device that the bundle runs on: "gpu", "accelerator" or "cpu"."""
        return dict(self._device_types)

    def get_level(self) -> str | None:
        """Returns the x86 level that the model runs on, or None unless the bundle has several."""
        return self._level

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any] | None = None,
        run_options: object = None,
        *,
        feeds: Mapping[str, Any] | None = None,
    ) -> list[Any]:
        """Returns the named outputs, or all of them for None, as new arrays. Bad input raises `ValueError`.

        If an input is a tensor on the bundle's CUDA device, such as PyTorch's, the outputs that the device computes
        stay there too, as `DeviceArray`s. Both go by DLPack.

        `feeds` is another name for `input_feed`. Of onnxruntime's `run_options`, only `terminate` has an effect: once
        it is true, as another thread may make it, the run ends with `RuntimeError`.

        A bundle with state runs in a session of the model's own. If the feeds hold the state too, the run stands alone
        instead, and returns the new state after the other outputs."""
        if feeds is None:
            feeds = input_feed
        elif input_feed is not None:
            raise ValueError("Give the inputs as either input_feed or feeds, and not as both.")
        if self._ports is not self._all_ports and not self._gives_state(feeds):
            return self._own_session().run(output_names, feeds, run_options)
        context, idle = self._borrow_context()
        try:
            return context.answer(output_names, feeds, run_options)
        finally:
            idle.append(context)

    def to_device(self, array: Any) -> "DeviceArray":
        """Returns a copy of the array on the bundle's CUDA device, which `run` takes as it would another library's."""
        library, _ = self._opened()
        if not library.card_facts:
            raise ValueError("The bundle has no CUDA device.")
        card: Card = library.card_module.Card(library, library.card_facts)
        return card.upload(np.asarray(array, order="C"))

    def session(self) -> "Session":
        """Begins a sequence, in a bundle that was compiled with `state`. Sessions share the weights."""
        if self._ports is self._all_ports:
            raise ValueError("The bundle keeps no state. Compile it with `state` or `generate`.")
        return Session(_Context(self._opened()[0], *self._settings, self._ports, keeps_state=True))

    def reset(self) -> None:
        """Has the next `run` of a bundle with state begin a new sequence."""
        self._own_session().reset()

    def generate(
        self,
        ids: Sequence[int],
        max_new_tokens: int = 256,
        eos: int | Iterable[int] = (),
        temperature: float = 0,
        top_k: int = 0,
        top_p: float = 1,
        seed: int | None = None,
    ) -> Iterator[int]:
        """Yields the tokens that follow the prompt `ids`, until one of `eos` comes, which is not yielded.

        A `temperature` of 0 takes the likeliest token. Otherwise a token is drawn from the `top_k` likeliest, or from
        all for 0, and of those from the fewest that hold `top_p` of the probability.
        A full context raises `ValueError`."""
        if "generate" not in self._manifest:
            raise ValueError("The bundle cannot generate. Compile it with `generate`.")
        prompt, (port,) = list(map(operator.index, ids)), self._ports.inputs
        if not prompt or operator.index(max_new_tokens) < 0:
            raise ValueError("The prompt must have a token, and max_new_tokens cannot be negative.")
        ends = {operator.index(each) for each in (eos if isinstance(eos, Iterable) else [eos])}
        choose, context = _sampler(temperature, top_k, top_p, seed), self._manifest["generate"]["context"]
        piece = min(self._manifest["inputs"][0]["max_shape"][1] or _PROMPT_PIECE, _PROMPT_PIECE)

        def tokens(pending: list[int], length: int) -> Iterator[int]:
            with self.session() as session:
                for _ in range(max_new_tokens):
                    if context is not None and length > context:
                        raise ValueError(
                            f"The context is full: there are {length} tokens, and the model takes {context}."
                        )
                    for start in range(0, len(pending), piece):
                        (logits,) = session.run(None, {port.name: [pending[start : start + piece]]})
                    if (token := choose(logits[0, -1])) in ends:
                        return
                    yield token
                    pending, length = [token], length + 1

        return tokens(prompt, len(prompt))

    def profile(self, feeds: Mapping[str, Any], runs: int = 10) -> dict[str, Any]:
        """Runs once, and then `runs` times with each kernel timed. The times and counts are those of an average run.

        In a bundle with state, each run begins a new sequence, unless the feeds hold the state."""
        if operator.index(runs) < 1:
            raise ValueError(f"runs is {runs}; it must be at least 1.")
        devices = {"devices": list(self._devices.values()), "device_types": list(self._device_types.values())}
        if self._ports is not self._all_ports and not self._gives_state(feeds):
            fresh = _Context(self._opened()[0], *self._settings, self._ports, keeps_state=True)
            return fresh.profile(feeds, runs, fresh.reset) | devices
        context, idle = self._borrow_context()
        try:
            return context.profile(feeds, runs) | devices
        finally:
            idle.append(context)

    def close(self) -> None:
        """Frees the threads, the memory and the library, once the runs in progress and the sessions have ended."""
        self._open, self._own_sessions = None, []

    def __enter__(self) -> "Model":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the bundle's path and the options. Unpickling loads the bundle from that path again."""
        return _Unpickler(), (__name__, *self._arguments)

    def _opened(self) -> tuple["_Library", list["_Context"]]:
        if (opened := self._open) is None:
            raise ValueError("The model is closed.")
        return opened

    def _borrow_context(self) -> tuple["_Context", list["_Context"]]:
        """Returns an idle context, or a new one if all are busy, and the list to put it on after the run."""
        library, idle = self._opened()
        try:
            return idle.pop(), idle
        except IndexError:
            return self._new_context(library), idle

    def _new_context(self, library: "_Library") -> "_Context":
        return _Context(library, *self._settings, self._all_ports)

    def _gives_state(self, feeds: object) -> bool:
        return isinstance(feeds, Mapping) and self._all_ports.inputs[-1].name in feeds

    def _own_session(self) -> "Session":
        """If two threads each make the first session, both go on with the same one."""
        sessions = self._own_sessions
        if not sessions:
            sessions.append(self.session())
        return sessions[0]


class Session:
    """Holds the state of one sequence, and threads of its own. It serves one call at a time."""

    def __init__(self, context: "_Context") -> None:
        self._idle: list[_Context] | None = [context]

    def run(self, output_names: Sequence[str] | None, input_feed: Any, run_options: object = None) -> list[Any]:
        """Works as `Model.run` does, and goes on from the last run. One that fails leaves the state as it was."""
        with self._context() as context:
            return context.answer(output_names, input_feed, run_options)

    def reset(self) -> None:
        """Has the next run begin a new sequence."""
        with self._context() as context:
            context.reset()

    def close(self) -> None:
        self._idle = None

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @contextmanager
    def _context(self) -> Iterator["_Context"]:
        if (idle := self._idle) is None:
            raise ValueError("The session is closed.")
        try:
            context = idle.pop()
        except IndexError:
            raise RuntimeError("The session is in another call. Begin one for each sequence.") from None
        try:
            yield context
        finally:
            idle.append(context)


def _sampler(temperature: float, top_k: int, top_p: float, seed: int | None) -> Callable[[_Array], int]:
    """Returns the function that picks a token from its logits."""
    if not (0 <= temperature < math.inf and operator.index(top_k) >= 0 and 0 < top_p <= 1):
        raise ValueError("temperature and top_k cannot be negative, and top_p must be above 0 and at most 1.")
    if temperature == 0:
        return lambda logits: int(logits.astype(np.float32, copy=False).argmax())
    random = np.random.default_rng(seed)

    def draw(logits: _Array) -> int:
        scores = logits.astype(np.float64)
        tokens = np.argpartition(-scores, top_k - 1)[:top_k] if 0 < top_k < len(scores) else np.arange(len(scores))
        tokens = tokens[np.argsort(-scores[tokens])] if top_p < 1 else tokens
        totals = np.exp((scores[tokens] - scores.max()) / temperature).cumsum()
        reach = totals[np.searchsorted(totals, top_p * totals[-1])]
        return int(tokens[np.searchsorted(totals, random.random() * reach, "right")])

    return draw


class _Ports:
    """The inputs and outputs of one kind of call."""

    def __init__(
        self, inputs: Sequence[Mapping[str, Any]], outputs: Sequence[Mapping[str, Any]], *, zipmap: bool
    ) -> None:
        given = {size for entry in inputs for size in entry["shape"]}
        self.inputs, self.outputs = ([_Port.read(it, given, zipmap) for it in side] for side in (inputs, outputs))
        self._input_names = {port.name for port in self.inputs}
        self._output_index = {port.name: index for index, port in enumerate(self.outputs)}

    def output_indices(self, names: Sequence[str]) -> list[int]:
        if isinstance(names, str):
            raise ValueError(f"output_names must be a list of names, as in [{names!r}], or None.")
        for name in names:
            if not isinstance(name, str) or name not in self._output_index:
                raise ValueError(f"There is no output {name!r}. The outputs are {list(self._output_index)}.")
        return [self._output_index[name] for name in names]

    def input_arrays(self, feeds: object, card: "Card | None" = None) -> list[Any]:
        """Checks the feeds, and returns them as dense arrays in the order of the inputs."""
        if isinstance(feeds, Mapping) and feeds.keys() == self._input_names:
            return [
                card.input(port.name, feeds[port.name], port.dtype, len(port.shape))
                if card and _is_on_card(feeds[port.name])
                else port.dense_array(feeds[port.name])
                for port in self.inputs
            ]
        names = [port.name for port in self.inputs]
        if not isinstance(feeds, Mapping):
            raise ValueError(f"The feed is a {type(feeds).__name__}; it must be a dict with the keys {names}.")
        faults = [f"Input {name!r} is missing." for name in names if name not in feeds]
        faults += [f"There is no input {name!r}." for name in feeds if name not in names]
        raise ValueError(f"{' '.join(faults)} The inputs are {names}.")


def _is_on_card(value: Any) -> bool:
    return type(value) is not np.ndarray and hasattr(value, "__dlpack__") and value.__dlpack_device__()[0] in _ON_CARD


class _Unpickler:
    """Stands for the function `_unpickled` in a pickle. It is found by this file's path and not by a module's name,
    because the process that reads the pickle may be unable to import the bundle."""

    class _Globals:
        def __reduce__(self) -> tuple[Any, ...]:
            return runpy.run_path, (str(_FILE),)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, (self._Globals(), "_unpickled")

    def __call__(self, *arguments: Any) -> Model:
        return _unpickled(*arguments)


def _unpickled(module: str, path: str, threads: int | None, level: str | None, options: Mapping[str, Any]) -> Model:
    """Loads a model. If the process has imported this file as `module`, the model is of that module's class."""
    imported = sys.modules.get(module)
    kind: type[Model] = vars(imported)["Model"] if getattr(imported, "_FILE", None) == _FILE else Model
    return kind(path, threads, level, **options)


class _Strings:
    """An output of strings, which the library gives as positions in `labels`."""

    def __init__(self, labels: Sequence[str]) -> None:
        self._labels = np.array(labels, object)

    def info(self, tensor: TensorInfo) -> TensorInfo:
        return tensor._replace(type="tensor(string)")

    def decode(self, positions: _Array) -> _Array:
        return np.asarray(self._labels[positions], object)


class _Maps:
    """An output of ZipMap, which the library gives as a matrix with a column for each of `labels`."""

    def __init__(self, labels: Sequence[Any]) -> None:
        # onnxruntime's dicts have their keys in ascending order.
        self._columns = sorted((label, column) for column, label in enumerate(labels))

    def info(self, tensor: TensorInfo) -> TensorInfo:
        key = "string" if isinstance(self._columns[0][0], str) else "int64"
        return TensorInfo(tensor.name, [], f"seq(map({key},tensor(float)))")

    def decode(self, matrix: _Array) -> list[dict[Any, float]]:
        # A list for each of many rows would keep the garbage collector busy, and double the time.
        rows = matrix.tolist() if len(matrix) == 1 else zip(*matrix.T.tolist())
        maps = []
        for row in rows:  # Before Python 3.12, these loops take half the time of comprehensions.
            entries = {}
            for label, column in self._columns:
                entries[label] = row[column]
            maps.append(entries)
        return maps


class _Port(NamedTuple):
    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str, ...]
    is_shape_plain: bool
    """Whether each size is a number or that of an input. Any other size may depend on data, or on the state."""
    labelled: _Strings | _Maps | None

    @staticmethod
    def read(entry: Mapping[str, Any], given: Container[int | str], zipmap: bool) -> "_Port":
        is_plain = all(isinstance(size, int) or size in given for size in entry["shape"])
        labelled = None
        if "labels" in entry and (zipmap or entry["kind"] != "maps"):
            labelled = _Maps(entry["labels"]) if entry["kind"] == "maps" else _Strings(entry["labels"])
        return _Port(entry["name"], _dtype_named(entry["dtype"]), tuple(entry["shape"]), is_plain, labelled)

    def info(self) -> TensorInfo:
        element = _ONNX_NAMES.get(self.dtype.name, self.dtype.name.replace("_", ""))
        info = TensorInfo(self.name, list(self.shape), f"tensor({element})")
        return self.labelled.info(info) if self.labelled else info

    def presented(self, result: _Array) -> Any:
        """Returns the library's result in the form that onnxruntime gives it."""
        return self.labelled.decode(result) if self.labelled else result

    def tensor(self) -> "_Tensor":
        return _Tensor(dtype=_DTYPE_CODES[self.dtype.name], rank=len(self.shape))

    def dense_array(self, value: Any) -> _Array:
        """As in onnxruntime, a list is converted to the input's type, and an array must have that type already."""
        try:
            array = np.asarray(value, self.dtype if isinstance(value, list | tuple) else None)
        except (TypeError, ValueError, OverflowError) as error:
            raise ValueError(f"Input {self.name!r} is not an array of {self.dtype}: {error}") from None
        if array.dtype != self.dtype:
            raise ValueError(f"Input {self.name!r} is {array.dtype}; it must be {self.dtype}.")
        if array.ndim != len(self.shape):
            raise ValueError(f"Input {self.name!r} has shape {list(array.shape)}; it must be {list(self.shape)}.")
        flags = array.flags
        return array if flags.c_contiguous and flags.aligned else array.copy()


def _dtype_named(name: str) -> np.dtype[Any]:
    """numpy lacks the narrowest types, so only a model with such inputs or outputs needs ml_dtypes."""
    is_extension = name.startswith(("bfloat", "float8", "int4", "uint4"))
    return np.dtype(getattr(importlib.import_module("ml_dtypes"), name) if is_extension else name)


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("dtype", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("shape", ctypes.c_int64 * 16),
        ("capacity", ctypes.c_size_t),
    )


class _Options(ctypes.Structure):
    # The setting is `skip_checksum` in kiln_load_options, and `threads` in kiln_context_options.
    _fields_ = (("size", ctypes.c_size_t), ("setting", ctypes.c_size_t))


_ShouldStop = ctypes.CFUNCTYPE(ctypes.c_int)


class _Timing(ctypes.Structure):
    _fields_ = (
        ("kernel", ctypes.c_char_p),
        ("region", ctypes.c_int32),
        ("launches", ctypes.c_uint64),
        ("seconds", ctypes.c_double),
    )


class _Profile(ctypes.Structure):
    _fields_ = (("runs", ctypes.c_uint64), ("count", ctypes.c_size_t), ("timings", ctypes.POINTER(_Timing)))


class _Library:
    """Holds the shared library and its loaded weights. Both are released when this object is no longer referenced."""

    def __init__(self, folder: Path, manifest: Mapping[str, Any], level: str | None, skip_checksum: bool) -> None:
        for path in manifest["links"]:
            _load_permanently(folder / path)
        self._name, function = manifest["name"], self.function
        self._interruptions: dict[int, BaseException] = {}  # By thread, what a signal's handler raised in its run.
        self.card_facts: Mapping[str, Any] | None = manifest.get("card")
        self._card_code = (folder / "card.py").read_bytes() if self.card_facts else b""
        self._code = _Code(folder / manifest.get("library", f"lib{self._name}.so"))
        status, pointer = ctypes.c_int32, ctypes.c_void_p
        if (version := function("abi_version", status)()) != _ABI_VERSION:
            raise RuntimeError(f"The library in '{folder}' has ABI version {version}. Use its own model.py.")
        self._last_error = function("last_error", ctypes.c_char_p)
        self.context_create = function("context_create", status, pointer, pointer, pointer)
        # These two take `_c_arguments`. Declaring their parameters would make ctypes convert those in every call.
        self.output_shapes = function("output_shapes", status)
        self.run = function("run", status)
        self.context_free = function("context_free", None, pointer)
        self.model = pointer()
        texts = [bytes(folder / "weights.bin"), *([level.encode()] if level else [])]
        load = function("load_level" if level else "load", status, *[ctypes.c_char_p] * len(texts), pointer, pointer)
        options = _Options(ctypes.sizeof(_Options), bool(skip_checksum))
        self.check(load(*texts, ctypes.byref(options), ctypes.byref(self.model)))
        _free_with(self, function("free", None, pointer), self.model, needs=self._code)

    def function(self, suffix: str, result: Any, *parameters: Any) -> Any:
        return ctypes.CFUNCTYPE(result, *parameters)(self._code.address(f"{self._name}_{suffix}"))

    @cached_property
    def card_module(self) -> Any:
        """The bundle's card.py. It is not imported, since the bundle need not be a package that Python can find."""
        module = ModuleType("card")
        exec(compile(self._card_code, "card.py", "exec"), vars(module))
        return module

    def level_name(self) -> str:
        return str(self.function("level_name", ctypes.c_char_p, ctypes.c_void_p)(self.model), "ascii")

    def query_devices(self, suffix: str, devices: Sequence[str]) -> dict[str, str]:
        """Calls a C function for each device. The result is empty if the library has no such function."""
        try:
            ask = self.function(suffix, ctypes.c_char_p, ctypes.c_void_p, ctypes.c_size_t)
        except AttributeError:
            return {}
        return {name: str(ask(self.model, number), errors="replace") for number, name in enumerate(devices)}

    def control(self, context: ctypes.c_void_p, most_bytes: int, call: SimpleNamespace) -> object:
        """Limits a context's memory, and lets its runs be stopped. The result must live as long as the context."""
        try:
            limit = self.function("limit_memory", ctypes.c_int32, ctypes.c_void_p, ctypes.c_size_t)
        except AttributeError:
            return None  # A library of the first release has no open sizes, and cannot be stopped.
        watch = _stop_watch(self._interruptions, call)
        next(watch)
        should_stop = _ShouldStop(watch.__next__)
        stop_when = self.function("stop_when", ctypes.c_int32, ctypes.c_void_p, _ShouldStop, ctypes.c_void_p)
        self.check(stop_when(context, should_stop, None) or (most_bytes and limit(context, most_bytes)))
        return should_stop

    def check(self, status: int) -> None:
        if status == _STOPPED and threading.get_ident() in self._interruptions:
            raise self._interruptions.pop(threading.get_ident())
        if status:
            kind = ValueError if status in _CALLERS_FAULTS else RuntimeError
            raise _with_status(kind(self._last_error().decode(errors="replace")), status)


def _stop_watch(interruptions: dict[int, BaseException], call: SimpleNamespace) -> Iterator[int]:
    """A long run polls this. It yields 1 if the call's options say to stop, or if a signal's handler raises.

    Python runs a handler as soon as any of its code is entered. A function could not catch that exception, and ctypes
    would drop it. A generator is resumed inside its `try`."""
    is_interrupted = False
    while True:
        try:
            while True:
                yield is_interrupted or _says_terminate(call.run_options)
                is_interrupted = False
        except GeneratorExit:
            return
        except BaseException as error:
            interruptions[threading.get_ident()] = error
            is_interrupted = True


def _says_terminate(run_options: object) -> bool:
    return bool(getattr(run_options, "terminate", False))


def _with_status(error: Exception, status: int, **facts: object) -> Exception:
    """Attaches the C API's status to the error, so that a caller can tell a missing device from other failures."""
    vars(error).update(status=status, **facts)
    return error


def _load_permanently(path: Path) -> None:
    """Loads a backend's library, which our copy in memory could not find by itself. Each name is loaded only once."""
    try:
        ctypes.CDLL(path.name, os.RTLD_NOLOAD)
    except OSError:
        try:
            ctypes.CDLL(str(path))
        except OSError as error:
            message = f"'{path}' cannot be loaded: {error}. manifest.json lists what the bundle requires."
            raise OSError(message) from None


class _Code:
    """Holds a shared library, which is unloaded when this object is no longer referenced.

    Given a path, a loader hands back whatever it still holds from that path, and on Linux and macOS the process would
    crash if the file were overwritten. So those two load a copy that has no name. Windows locks the file instead."""

    def __init__(self, path: Path) -> None:
        code = path.read_bytes()
        try:
            self._library, unload = _LOADERS.get(sys.platform, _load_from_memory)(path, code)
        except OSError as error:
            raise OSError(f"'{path}' cannot be loaded: {error}. Was it compiled for this kind of machine?") from None
        _free_with(self, unload)

    def address(self, symbol: str) -> int:
        return ctypes.cast(self._library[symbol], ctypes.c_void_p).value or 0


_Loaded: TypeAlias = tuple[ctypes.CDLL, Callable[[], object]]


def _load_from_memory(path: Path, code: bytes) -> _Loaded:
    """The copy stays open while it is loaded, so that its path is unique."""
    libc = ctypes.CDLL(None, use_errno=True)
    descriptor = libc.memfd_create(os.fsencode(path.name), 1)  # MFD_CLOEXEC. Some builds of `os` lack the call.
    if descriptor < 0:
        raise OSError(os.strerror(ctypes.get_errno()))
    alias = f"/proc/self/fd/{descriptor}"
    try:
        with open(descriptor, "wb", closefd=False) as copy:
            copy.write(code)
        library = ctypes.CDLL(alias)
    except OSError as error:
        os.close(descriptor)
        raise OSError(str(error).removeprefix(f"{alias}: ")) from None
    handle = ctypes.c_void_p(library._handle)

    def unload() -> None:
        libc.dlclose(handle)
        os.close(descriptor)

    return library, unload


def _load_from_removed_file(path: Path, code: bytes) -> _Loaded:
    with tempfile.TemporaryDirectory(prefix="kiln-") as folder:
        (copy := Path(folder, path.name)).write_bytes(code)
        library = ctypes.CDLL(str(copy))
    return library, partial(ctypes.CDLL(None).dlclose, ctypes.c_void_p(library._handle))


def _load_in_place(path: Path, code: bytes) -> _Loaded:
    """A loaded DLL can be renamed, and another put in its place. The stamp in their headers tells the two apart."""
    library = ctypes.CDLL(str(path.resolve()))
    unload = partial(ctypes.CDLL("kernel32").FreeLibrary, ctypes.c_void_p(library._handle))
    stamp = int.from_bytes(code[0x3C:0x40], "little") + 8  # A DLL's handle is the address of its first byte.
    if ctypes.string_at(library._handle + stamp, 4) != code[stamp : stamp + 4]:
        unload()
        raise RuntimeError(f"'{path}' has been replaced while a model that uses it is open. Close that model first.")
    return library, unload


_LOADERS = {"darwin": _load_from_removed_file, "win32": _load_in_place}


class _Context:
    """Holds a context of the C API and its tensors, whose shapes are set anew only when the inputs' shapes change."""

    def __init__(
        self,
        library: _Library,
        threads: int,
        most_bytes: int,
        most_output_bytes: int,
        ports: _Ports,
        *,
        keeps_state: bool = False,
    ) -> None:
        inputs, outputs = ports.inputs, ports.outputs
        handle, options = ctypes.c_void_p(), _Options(ctypes.sizeof(_Options), threads)
        library.check(library.context_create(library.model, ctypes.byref(options), ctypes.byref(handle)))
        _free_with(self, library.context_free, handle, needs=library)
        self._call = SimpleNamespace(run_options=None)  # The watch holds this, since holding `self` would be a cycle.
        self._should_stop = library.control(handle, most_bytes, self._call)
        given = (_Tensor * len(inputs))(*(port.tensor() for port in inputs))
        taken = (_Tensor * len(outputs))()
        self._library, self._handle, self._ports = library, handle, ports
        self._most_output_bytes = most_output_bytes
        self._arguments = _c_arguments(handle, given, taken)
        self._inputs: list[_Tensor] = list(given)
        self._outputs: list[_Tensor] = list(taken)
        self._tensors = self._inputs + self._outputs
        self._dtypes = [port.dtype for port in outputs]
        self._manifest_types = [_dtype_and_rank(port.tensor()) for port in outputs]
        self._varying = [index for index, port in enumerate(outputs) if not port.is_shape_plain]
        self._can_reuse_shapes = not (keeps_state and self._varying)
        self._input_shapes: list[tuple[int, ...]] | None = None
        self._output_shapes: list[tuple[int, ...]] = []
        self._lent: list[int] = []
        self._rerun: _Rerun | None = None

    def answer(self, output_names: Sequence[str] | None, feeds: object, run_options: object) -> list[Any]:
        if run_options is not None and _says_terminate(run_options):
            raise _with_status(RuntimeError("The run did not begin, since `run_options.terminate` is true."), _STOPPED)
        ports, self._call.run_options = self._ports, run_options
        wanted = ports.output_indices(output_names) if output_names else None
        results = self._rerun.attempt(feeds) if self._rerun else None
        if results is None:
            uses_card = (
                self._library.card_facts and isinstance(feeds, Mapping) and any(map(_is_on_card, feeds.values()))
            )
            found = self._run_on_card(feeds) if uses_card else self._run(ports.input_arrays(feeds))
            results = [port.presented(y) for port, y in zip(ports.outputs, found)]
        return results if wanted is None else [results[index] for index in wanted]

    def reset(self) -> None:
        self._library.check(self._library.function("reset", ctypes.c_int32, ctypes.c_void_p)(self._handle))

    def _run(self, arrays: list[_Array]) -> list[_Array]:
        is_repeated = self._can_reuse_shapes and [array.shape for array in arrays] == self._input_shapes
        if not is_repeated:
            self._set_shapes(arrays)
        results = list(map(np.empty, self._output_shapes, self._dtypes))
        for tensor, array in zip(self._tensors, arrays + results):
            tensor.data = array.ctypes.data
        for index in self._lent:
            self._outputs[index].data = None
        self._library.check(self._library.run(*self._arguments))
        if self._varying:
            self._fit(results)
        elif is_repeated and not self._rerun and _are_small(arrays + results):
            self._rerun = _Rerun(self._library, self._handle, self._ports.inputs, self._ports.outputs, arrays, results)
        return results

    @cached_property
    def _card(self) -> "Card":
        card: Card = self._library.card_module.Card(self._library, self._library.card_facts)
        return card

    def _run_on_card(self, feeds: object) -> list[Any]:
        """Runs after the work in the default stream, for which each input's owner has made that stream wait."""
        card, library, outputs = self._card, self._library, self._ports.outputs
        arrays = self._ports.input_arrays(feeds, card)
        if not (self._can_reuse_shapes and [array.shape for array in arrays] == self._input_shapes):
            self._set_shapes(arrays)
        results: list[Any] = [
            np.empty(shape, port.dtype) if port.labelled else card.output(port.name, shape, port.dtype)
            for port, shape in zip(outputs, self._output_shapes)
        ]
        for tensor, array in zip(self._tensors, arrays + results):
            tensor.data = array.ctypes.data if isinstance(array, np.ndarray) else array.address
        for index in self._lent:
            self._outputs[index].data = None
        library.check(card.run(*self._arguments, card.stream) or card.wait(self._handle))
        self._fit(results)
        return results

    def _fit(self, results: list[Any]) -> None:
        """Gives each result whose size only the run could tell its true shape."""
        if self._lent:
            self._check_output_bytes(map(_shape, self._outputs), has_run=True)
        for index in self._varying:
            shape, room = _shape(self._outputs[index]), results[index]
            if index in self._lent:
                results[index] = result = np.empty(shape, room.dtype)
                ctypes.memmove(result.ctypes.data, self._outputs[index].data, result.nbytes)
            elif not isinstance(room, np.ndarray):
                room.shape = shape
            elif shape != room.shape:  # The size depended on data. Copying frees the memory that was not needed.
                results[index] = room.ravel()[: math.prod(shape)].reshape(shape).copy()

    def profile(self, feeds: object, runs: int, prepare: Callable[[], None] = lambda: None) -> dict[str, Any]:
        library, handle, found, arrays = self._library, self._handle, _Profile(), self._ports.input_arrays(feeds)
        start = library.function("profile_start", ctypes.c_int32, ctypes.c_void_p)
        stop = library.function("profile_stop", ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p)
        self._call.run_options = None
        self._run(arrays)
        library.check(start(handle))
        try:
            for _ in range(runs):
                prepare()
                self._run(arrays)
        finally:
            library.check(stop(handle, ctypes.byref(found)))
        kernels = [
            {"name": t.kernel.decode(), "region": t.region, "launches": t.launches / runs, "seconds": t.seconds / runs}
            for t in found.timings[: found.count]
        ]
        return {"runs": runs, "kernels": kernels}

    def _set_shapes(self, arrays: list[_Array]) -> None:
        self._input_shapes = self._rerun = None
        for tensor, array in zip(self._inputs, arrays):
            tensor.shape[: array.ndim] = array.shape
            tensor.capacity = array.nbytes
        for tensor in self._outputs:
            tensor.data = None
        self._library.check(self._library.output_shapes(*self._arguments))
        if list(map(_dtype_and_rank, self._outputs)) != self._manifest_types:  # A run would overflow the arrays.
            raise RuntimeError("The library's outputs are not those in manifest.json. Replace the bundle as a whole.")
        shapes = [_shape(tensor) for tensor in self._outputs]
        # Only the run can tell an open size that data decides, so the library lends the memory for such an output.
        self._lent = [index for index, shape in enumerate(shapes) if -1 in shape]
        self._output_shapes = [(0,) if -1 in shape else shape for shape in shapes]
        self._check_output_bytes(self._output_shapes, has_run=False)
        self._input_shapes = [array.shape for array in arrays]

    def _check_output_bytes(self, shapes: Iterable[tuple[int, ...]], *, has_run: bool) -> None:
        """The error tells `has_run`, since after the run any state has moved on."""
        if most := self._most_output_bytes:
            needed = sum(math.prod(shape) * dtype.itemsize for shape, dtype in zip(shapes, self._dtypes))
            if needed > most:
                message = f"The outputs would take {needed} bytes, and `max_output_bytes` is {most}."
                raise _with_status(RuntimeError(message), _NO_RESOURCES, has_run=has_run)


class _Rerun:
    """Runs a context again on small inputs of the same shapes, in about a microsecond beyond the library's own time.

    Most of the cost of a small run is in finding its arrays' addresses. So the library works on arrays that stay in
    place, and the caller's data is copied into and out of those."""

    def __init__(
        self,
        library: _Library,
        context: ctypes.c_void_p,
        inputs: Sequence[_Port],
        outputs: Sequence[_Port],
        arrays: Sequence[_Array],
        results: Sequence[_Array],
    ) -> None:
        arrays, results = [x.copy() for x in arrays], [y.copy() for y in results]
        self._library = library
        self._arguments = _c_arguments(context, _tensors_of(inputs, arrays), _tensors_of(outputs, results))
        self._inputs = [(port.name, x.dtype, x.shape, x) for port, x in zip(inputs, arrays)]
        self._readers: list[Callable[[], Any]] = [
            partial(port.labelled.decode, y) if port.labelled else y.copy for port, y in zip(outputs, results)
        ]

    def attempt(self, feeds: Any) -> list[Any] | None:
        """Returns the outputs, or None unless `feeds` is a dict of arrays with the types and shapes of the last run."""
        if type(feeds) is not dict or len(feeds) != len(self._inputs):
            return None
        for name, dtype, shape, kept in self._inputs:
            array = feeds.get(name)
            if type(array) is not np.ndarray or array.dtype != dtype or array.shape != shape:
                return None
            kept[...] = array
        if status := self._library.run(*self._arguments):
            self._library.check(status)
        results = []
        for read in self._readers:
            results.append(read())
        return results


def _are_small(arrays: Sequence[_Array]) -> bool:
    return all(array.nbytes <= _MOST_COPIED_BYTES for array in arrays)


def _tensors_of(ports: Sequence[_Port], arrays: Sequence[_Array]) -> "ctypes.Array[_Tensor]":
    tensors = (_Tensor * len(ports))(*(port.tensor() for port in ports))
    for tensor, array in zip(tensors, arrays):
        tensor.data, tensor.capacity = array.ctypes.data, array.nbytes
        tensor.shape[: array.ndim] = array.shape
    return tensors


def _c_arguments(
    context: ctypes.c_void_p, inputs: "ctypes.Array[_Tensor]", outputs: "ctypes.Array[_Tensor]"
) -> tuple[Any, ...]:
    """Returns the arguments of the C API's `run` and `output_shapes`, in the form that ctypes passes fastest."""
    pointer, size = ctypes.c_void_p.from_param, ctypes.c_size_t.from_param
    return pointer(context.value), ctypes.byref(inputs), size(len(inputs)), ctypes.byref(outputs), size(len(outputs))


def _shape(tensor: _Tensor) -> tuple[int, ...]:
    return tuple(tensor.shape[: tensor.rank])


def _free_with(owner: object, free: Any, *arguments: object, needs: object = None) -> None:
    """Calls `free` once `owner` is unreachable, and keeps `needs` alive until then.

    `free` is not called at exit, when a daemon thread may still be in a run.
    """
    weakref.finalize(owner, lambda _kept: free(*arguments), needs).atexit = False
