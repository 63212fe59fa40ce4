"""Each element type, to and from the protocol."""

import json

import ml_dtypes
import numpy as np
import pytest

from app.host.limits import Refusal
from app.host.messages import Input
from app.host.tensors import Port
from compiler.runtime.model import _DTYPE_CODES


def read(dtype, data, shape=None):
    port = Port(name="x", dtype=dtype, shape=["n"] * len(shape or [0]))
    return port.read(Input(name="x", datatype=port.datatype, shape=shape or [len(data)], data=data))


def written(dtype, array):
    """Python's parser would take the bare NaN that stricter ones refuse."""
    text = b"".join(Port(name="y", dtype=dtype, shape=["n"]).write(array, is_binary=False).data)
    return json.loads(b"[" + text + b"]", parse_constant=pytest.fail)


@pytest.mark.parametrize("dtype", _DTYPE_CODES)
def test_every_type_of_a_bundle_comes_back_as_it_went(dtype):
    own = np.dtype(getattr(ml_dtypes, dtype, dtype))
    if "float" in dtype:
        limits = ml_dtypes.finfo(own)
        array = np.array([limits.min, limits.smallest_subnormal, 1, limits.max, np.nan], own)
    else:
        array = np.array(
            [False, True] if dtype == "bool" else [ml_dtypes.iinfo(own).min, ml_dtypes.iinfo(own).max], own
        )
    (binary,) = Port(name="y", dtype=dtype, shape=["n"]).write(array, is_binary=True).data
    for back in read(dtype, written(dtype, array)), read(dtype, memoryview(binary), [len(array)]):
        assert (back.dtype, back.tobytes()) == (own, array.tobytes())


def test_json_has_strings_for_what_is_not_finite():
    array = read("float16", [float("nan"), float("inf"), "-Infinity", "NaN", 3])
    assert written("float16", array) == ["NaN", "Infinity", "-Infinity", "NaN", 3]


def test_whole_numbers_serve_for_integers_and_booleans():
    assert read("int64", [2.0, (1 << 62) + 1]).tolist() == [2, (1 << 62) + 1]
    assert read("bool", [0, True, 1]).tolist() == [False, True, True]


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        *(("int64", it) for it in (1.5, 1 << 63, 1e18, float("nan"), "1", True, [1])),
        *(("float32", it) for it in (1e39, 10**400, "1.5", True, {})),
        *[("uint8", 256), ("uint8", -1), ("uint64", -1), ("int4", 8), ("bool", 2), ("bool", "true")],
        *[("float16", 70000), ("bfloat16", 1e39), ("float8_e4m3fn", 1000)],
    ],
    ids=lambda value: str(value)[:14],
)
def test_a_value_that_does_not_fit_is_refused(dtype, value):
    with pytest.raises(Refusal, match=f"Input 'x' has the value .*, which {dtype} cannot hold"):
        read(dtype, [1, value])


def test_other_data_that_does_not_fit_is_refused():
    for dtype, data, shape, message in [
        ("float32", [None], None, "has a null"),
        ("bool", memoryview(b"\1\2"), None, "the value 2"),
        ("int4", memoryview(b"\x10"), None, "the value 16"),
        ("float32", [], [0, 1 << 62, 1 << 62], "too large"),
    ]:
        with pytest.raises(Refusal, match=message):
            read(dtype, data, shape)
