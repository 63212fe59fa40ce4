"""Libraries that keep state from run to run."""

import json
from contextlib import contextmanager

import numpy as np
import pytest

from compiler.errors import InvalidSpec, VerificationFailed
from compiler.frontend.ports.state import matches
from compiler.ir.sizes import least
from compiler.lower.in_place import state as lowering
from compiler.schedule.cpu.contraction import split_sums
from compiler.verify.compare import Limits
from tests.support import decoders
from tests.support.decoders import STATE, VOCABULARY, Reference
from tests.support.graphs import normal, parse
from tests.support.running import TIGHT, assert_same, bundle, compiled, imported, loaded, placement_in

RUNNING_SUM = """(float[B, 3] total, float[B, 3] x, int64 at) => (float[B, 3] next, float[B] y) {
    next = Add(total, x)
    y = Gather<axis=1>(next, at)
}"""
HISTORY = """(float[N] x, float[P] past) => (float[T] present, float[T] y) {
    present = Concat<axis=0>(past, x)
    y = Neg(present)
}"""


def tokens(length, batch=1):
    return np.random.default_rng(length).integers(VOCABULARY, size=(batch, length))


def assert_step(session, reference, feeds, limits=TIGHT):
    assert_same({"logits": session.run(None, feeds)[0]}, {"logits": reference.step(feeds)}, limits)


@contextmanager
def verified(model, **spec):
    with bundle(model, verify=True, require={"verified": "any"}, **spec) as out, loaded(out) as library:
        yield out, library


@pytest.fixture(scope="module")
def fused():
    with verified(decoders.fused(), state=STATE) as both:
        yield both


def test_the_state_leaves_the_signature_and_is_verified_in_steps(fused):
    out, library = fused
    manifest, report = (json.loads((out / f"{name}.json").read_text()) for name in ("manifest", "verification"))
    assert [x.name for x in library.get_inputs() + library.get_outputs()] == ["input_ids", "attention_mask", "logits"]
    assert [(x["input"]["name"], x["output"]["name"]) for x in manifest["state"]] == [
        (f"past_key_values.0.{kind}", f"present.0.{kind}") for kind in ("key", "value")
    ]
    steps = [(x["dims"]["past"], x["dims"]["length"], x["status"]) for x in report["cases"] if "step" in x["name"]]
    prompt = steps[0][1]
    assert steps == [(0, prompt, "passed"), (prompt, 1, "passed"), (prompt + 1, 1, "passed")]
    assert len(report["outputs"]) == 3


def test_a_cache_grows_in_place_and_is_read_where_it_lies(fused):
    out, library = fused
    assert sum(each.schedule.count("panels read in place") for each in placement_in(out).kernels) == 4
    reference = Reference(decoders.fused())
    with library.session() as session:
        for length in 5, 1, 57, 1, 1, 61, 1, 1, 1, 20, 1:  # The cache moves to more memory twice.
            assert_step(session, reference, reference.feeds(tokens(length)))


def test_threads_share_out_a_long_cache_whose_rows_differ_in_length(fused):
    out, library = fused
    assert sum("tasks of 128 terms" in each.schedule for each in placement_in(out).kernels) == 1
    reference, mask = Reference(decoders.fused(), batch=2), np.arange(140) < np.array([[140], [3]])
    with library.session() as session:
        for length in 140, 1, 1:
            assert_step(session, reference, reference.feeds(tokens(length, 2), mask))
            mask = np.pad(mask, [(0, 0), (0, 1)], constant_values=1)


def test_a_sliding_cache_is_verified_by_its_outputs_and_gives_what_a_growing_one_does():
    reference = Reference(decoders.fused(attention=decoders.WINDOW))
    dims = {"past": 16, "length": {"typical": 8}}
    with verified(decoders.fused(attention=decoders.SLIDING), state=STATE, dims=dims) as (out, library):
        for length in 3, 12, 1, 1, 1, 30, 1:
            assert_step(library, reference, reference.feeds(tokens(length)))
        cases = json.loads((out / "verification.json").read_text())["cases"]
        assert {x["judged_by"] for x in cases if "step" in x["name"]} == {"outputs"}


def test_sessions_are_apart_and_can_be_reset(fused):
    _, library = fused
    first, second, ours, theirs = library.session(), library.session(), *(Reference(decoders.fused()) for _ in range(2))
    for length in 3, 1:
        assert_step(first, ours, ours.feeds(tokens(length)))
        assert_step(second, theirs, theirs.feeds(tokens(length + 1)))
    first.reset()
    padded, mask = Reference(decoders.fused(), batch=2), np.array([[1, 1, 1], [1, 0, 0]])
    for length in 3, 1, 1:
        assert_step(first, padded, padded.feeds(tokens(length, 2), mask))
        mask = np.pad(mask, [(0, 0), (0, 1)], constant_values=1)
    first.close()
    with pytest.raises(ValueError, match="The session is closed"):
        first.reset()


def test_a_run_that_is_given_its_state_returns_the_new_one(fused):
    reference = Reference(decoders.fused())
    reference.step(reference.feeds(tokens(70)))
    feeds = reference.feeds(tokens(2))
    logits, *cache = fused[1].run(None, feeds | reference.cache)
    want = {"logits": reference.step(feeds), **reference.cache}
    assert_same(dict(zip(want, [logits, *cache])), want)


def test_a_failed_run_puts_back_what_it_overwrote():
    """The mask of the failing run takes two tokens back, so the run writes over them before its last node fails."""
    model = decoders.fused()
    tail = parse(
        "(float[B, L, V] logits, int64 at) => (float[B, L] picked) { picked = Gather<axis=2>(logits, at) }"
    ).graph
    model.graph.node.extend(tail.node)
    model.graph.input.append(tail.input[1])
    model.graph.output.extend(tail.output)
    reference = Reference(decoders.fused())
    with compiled(model, state=STATE) as library:
        library.run(None, (feeds := reference.feeds(tokens(66))) | {"at": np.array(0)})
        reference.step(feeds)
        for mask in [[1] * 63 + [0] * 4], None:
            with pytest.raises(ValueError, match="out of bounds"):
                library.run(None, reference.feeds([[7]], mask) | {"at": np.array(VOCABULARY)})
        feeds = reference.feeds(tokens(1))
        assert_same({"y": library.run(["logits"], feeds | {"at": np.array(0)})[0]}, {"y": reference.step(feeds)})


@pytest.mark.parametrize(("dtype", "limits"), [(np.float32, TIGHT), (np.float16, Limits(1e-2, 1e-2))])
def test_a_spelled_out_cache_is_never_copied(dtype, limits):
    model = decoders.spelled_out(dtype)
    reference = Reference(model)
    with verified(model, state=STATE, dims={"batch": 1}) as (out, library):
        for length in 9, 1, 60, 1:
            assert_step(library, reference, reference.feeds(tokens(length)), limits)
        assert sum(each.schedule.count("panels read in place") for each in placement_in(out).kernels) == 2


@pytest.mark.parametrize("dims", [{}, {"B": {"min": 1, "max": 4}}], ids=["open", "bounded"])
def test_a_dense_state_begins_as_zeros_and_survives_a_failure(dims):
    x = normal(2, 3)
    with verified(parse(RUNNING_SUM), state={"total": "next"}, dims=dims) as (_, library):
        for count in range(1, 5):
            np.testing.assert_allclose(library.run(None, {"x": x, "at": np.array(1)})[0], count * x[:, 1], 1e-6)
            with pytest.raises(ValueError, match="out of bounds"):
                library.run(None, {"x": x, "at": np.array(3)})
        with pytest.raises(ValueError, match=r"'total' has shape \[2, 3\]; it must have shape \[1, 3\]"):
            library.run(None, {"x": x[:1], "at": np.array(0)})
        library.reset()
        assert library.run(None, {"x": x[:1], "at": np.array(0)})[0] == x[0, 0]


def test_an_output_may_grow_with_the_state_up_to_its_limit():
    with compiled(parse(HISTORY), state={"past": "present"}, dims={"N": 50, "P": {"max": 100}}) as library:
        for count in 1, 2, 3:
            np.testing.assert_array_equal(library.run(None, {"x": normal(50)})[0], np.tile(-normal(50), count))
        with pytest.raises(ValueError, match="'P' is 150"):
            library.run(None, {"x": normal(50)})


def test_data_may_decide_the_size_of_a_state():
    text = """(float[N] x, bool[N] wanted, float[P] past) => (float[T] present, float[1] y) {
        chosen = Compress(x, wanted)
        present = Concat<axis=0>(past, chosen)
        y = ReduceSum(present)
    }"""
    with verified(parse(text), state={"past": "present"}) as (_, library):
        feeds = {"x": np.float32([1, 2, 4]), "wanted": np.array([True, False, True])}
        assert [library.run(None, feeds)[0].item() for _ in range(3)] == [5, 10, 15]


def test_verification_notices_a_cache_that_is_written_wrongly(monkeypatch):
    appending = lowering._appending
    monkeypatch.setattr(lowering, "_appending", lambda x, *rest: appending(lowering.replace(x, rest=x.rest * 2), *rest))
    with pytest.raises(VerificationFailed), verified(parse(HISTORY), state={"past": "present"}):
        pass


@pytest.mark.parametrize("dims", [{}, {"length": {"max": 8}}], ids=["open", "short prompts"])
def test_verification_reaches_attention_for_one_token_over_a_long_cache(monkeypatch, dims):
    monkeypatch.setattr(split_sums, "part", lambda extent, start, most: least(extent - start, most // 2))
    with pytest.raises(VerificationFailed), verified(decoders.fused(), state=STATE, dims=dims):
        pass


def test_each_star_stands_for_a_part_of_the_name():
    names = ["past.0.decoder.key", "past.0.encoder.key", "pastX0.decoder.key", "a" * 5000]
    assert dict(matches("past.*.decoder.*", "new.*.*", names)) == {"past.0.decoder.key": "new.0.key"}
    assert dict(matches("*a" * 30 + "b", "*" * 30, names)) == {}


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"totl": "next"}, "'totl' matches no input. Did you mean 'total'"),
        ({"total": "nxt"}, "there is no output 'nxt' for 'total'"),
        ({"t*": "next"}, "the same number of"),
        ({"total": "next", "x": "next"}, "'next' feeds two inputs"),
        ({"total": "y"}, "cannot feed 'total'"),
    ],
)
def test_a_state_that_does_not_fit_is_refused(state, message):
    with pytest.raises(InvalidSpec, match=message):
        imported(parse(RUNNING_SUM), state=state)


def test_a_batch_without_a_name_comes_from_the_input_that_it_is_broadcast_against():
    """Silero VAD names none of its sizes."""
    model = parse("(float[?, 2] x, float[?, 2] p) => (float[?, 2] q, float[?, 2] y) { q = Add(p, x) y = Neg(q) }")
    with compiled(model, state={"p": "q"}) as library:
        for count in 1, 2:
            np.testing.assert_array_equal(library.run(None, {"x": normal(3, 2)})[0], -count * normal(3, 2))


def test_a_state_that_would_stay_empty_is_refused():
    model = parse("(float x, float[N] p) => (float[N] q, float y) { q = Add(p, x) y = Neg(x) }")
    with pytest.raises(InvalidSpec, match="nothing decides the size 'N'"):
        imported(model, state={"p": "q"})
