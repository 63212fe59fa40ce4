import zipfile
from dataclasses import replace

import numpy as np
import pytest

from compiler.errors import InvalidSamples
from compiler.ir.dtypes import DType
from compiler.ir.sizes import Dim
from compiler.ir.types import Port, Signature, TensorType
from compiler.verify.cases.case import Seeder
from compiler.verify.cases.samples import read_samples
from compiler.verify.cases.sizes import trial_sizes
from compiler.verify.model_analysis import ModelFacts
from tests.bundle import toy

GOOD = toy.feeds()


def signature(*dims, **inputs):
    return Signature(tuple(Port(name, TensorType(*kind)) for name, kind in inputs.items()), (), dims)


def seeded_cases(signature, index_limits):
    return Seeder(signature, ModelFacts(index_limits=index_limits)).at_sizes(trial_sizes(signature, ()))


def variations(signature, index_limits):
    (typical,) = seeded_cases(signature, index_limits)
    cases = Seeder(signature, ModelFacts(index_limits=index_limits)).variations(typical, None)
    return {case.name: case for case in (typical, *cases)}


def test_a_case_that_is_shrunk_keeps_the_sizes_that_its_labels_tie():
    keys, values = Dim("past", 1, 64, 64), Dim("values[0]", 1, 64, 64)
    both = signature(keys, values, keys=(DType.FLOAT32, (keys,)), values=(DType.FLOAT32, (values,)))
    seeder = Seeder(replace(both, presumed=((values, keys),)), ModelFacts(), lambda case: case.dims["past"] <= 20)
    (case,) = seeder.at_sizes({"typical": {keys: 64, values: 64}})
    assert case.dims == {"past": 16, "values[0]": 16}


def test_values_are_also_offset_and_large_but_settings_and_masks_stay():
    floats = {"x": (9, 50), "mask": (9, 50), "speed": (1,)}
    inputs = {name: (DType.FLOAT32, shape) for name, shape in floats.items()}
    cases = variations(signature(**inputs, flag=(DType.BOOL, ()), lengths=(DType.INT64, (9,))), {})
    typical, offset, large = (cases[name].feeds for name in ("typical", "offset values", "large values"))
    assert (round(offset["x"].mean()), round(offset["x"].std()), round(large["x"].std(), -1)) == (180, 5, 100)
    assert 0.75 <= typical["speed"] <= 1.25
    np.testing.assert_equal([large["speed"], large["mask"]], [typical["speed"], typical["mask"]])
    assert typical["flag"] and not cases["flags inverted"].feeds["flag"]
    assert set(cases["full lengths"].feeds["lengths"]) == {50}


def test_fixed_sizes_make_one_case_that_is_always_the_same():
    fixed = signature(x=(DType.FLOAT16, (2, 3)), flag=(DType.BOOL, ()), count=(DType.INT64, (1,)))
    (first,), (second,) = seeded_cases(fixed, {}), seeded_cases(fixed, {})
    np.testing.assert_equal(first.feeds, second.feeds)
    assert [(array.dtype, array.shape) for array in first.feeds.values()] == [("f2", (2, 3)), ("?", ()), ("i8", (1,))]


def test_derived_sizes_follow_and_like_ranges_get_unlike_odd_sizes():
    past, new = Dim("past", 0, 30, 8), Dim("new", 0, 30, 8)
    inputs = {"a": (DType.FLOAT32, (past, new)), "b": (DType.FLOAT32, (past + new,))}
    cases = seeded_cases(signature(past, new, **inputs), {})
    assert [(*case.feeds["a"].shape, *case.feeds["b"].shape) for case in cases] == [
        (8, 8, 16),
        (0, 0, 0),
        (30, 30, 60),
        (11, 13, 24),
    ]


def test_integers_are_valid_for_their_use():
    shape = (8, 64)
    kinds = {"ids": DType.INT64, "attention_mask": DType.INT64, "other": DType.INT32, "pixels": DType.UINT8}
    plain, varied = variations(
        signature(**{name: (dtype, shape) for name, dtype in kinds.items()}), {"ids": 5}
    ).values()
    assert set(plain.feeds["ids"].flat) == {0, 1, 2, 3, 4}
    assert plain.feeds["attention_mask"][:, :32].all()
    assert plain.feeds["attention_mask"][:, -1].tolist() == [1] + [0] * 7
    assert set(plain.feeds["other"].flat) == {1}
    assert set(varied.feeds["other"].flat) == set(range(1, 10))
    assert varied.feeds["pixels"].min() > 0
    assert varied.feeds["pixels"].max() > 200
    assert [array.dtype for array in varied.feeds.values()] == [dtype.numpy for dtype in kinds.values()]


def test_samples_are_read_in_numeric_order(tmp_path):
    arrays = {f"{n}/{name}": array for n in (10, 2) for name, array in toy.feeds(1, n).items()}
    np.savez_compressed(tmp_path / "samples.npz", **arrays)
    cases = read_samples(tmp_path / "samples.npz", toy.SIGNATURE)
    assert [(case.name, case.dims["length"]) for case in cases] == [("sample 2", 2), ("sample 10", 10)]
    np.testing.assert_equal(cases[1].feeds, toy.feeds(1, 10))


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({}, "hold no arrays"),
        ({"ids": GOOD["ids"]}, r"missing: \['x'\]"),
        ({**GOOD, "idz": GOOD["ids"]}, "Did you mean 'ids'"),
        ({**GOOD, "0/x": GOOD["x"]}, "mix keys"),
        ({**GOOD, "x": GOOD["x"].astype(float)}, "'x' is float64"),
        ({**GOOD, "x": GOOD["x"].astype(object)}, "'x' is object"),
        ({**GOOD, "x": GOOD["x"][0]}, r"has shape \[5\]"),
        ({**GOOD, "x": GOOD["x"][:1]}, r"must have shape \[2, 5\]"),
        (toy.feeds(5, 1), r"makes 'batch' 5; its range is 1\.\.4"),
        (toy.feeds(4, 65), r"at most \[4, 64\]"),
    ],
)
def test_samples_that_do_not_fit_are_refused(tmp_path, arrays, words):
    np.savez(tmp_path / "samples.npz", **arrays)
    with pytest.raises(InvalidSamples, match=words):
        read_samples(tmp_path / "samples.npz", toy.SIGNATURE)


def test_a_file_that_is_not_samples_is_refused(tmp_path):
    path = tmp_path / "samples.npz"
    with pytest.raises(InvalidSamples, match="cannot be read: No such file"):
        read_samples(path, toy.SIGNATURE)
    path.write_text("1, 2, 3")
    with pytest.raises(InvalidSamples, match=r"numpy\.savez"):
        read_samples(path, toy.SIGNATURE)
    for member in (b"1, 2, 3", b"\x93NUMPY\1\0\4\0{'(\n"):
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("x.npy", member)
        with pytest.raises(InvalidSamples, match="'x' is not a numpy array"):
            read_samples(path, toy.SIGNATURE)
