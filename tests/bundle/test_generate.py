"""Decoders that are compiled with `generate`."""

from collections import Counter

import numpy as np
import pytest

from compiler.errors import InvalidSpec
from compiler.runtime.model import _sampler
from tests.support import decoders
from tests.support.decoders import CONTEXT, VOCABULARY, Reference
from tests.support.graphs import parse
from tests.support.running import compiled, imported

PROMPT = [5, 17, 3, 90, 41]


@pytest.fixture(scope="module")
def library():
    with compiled(decoders.spelled_out(), generate=True, dims={"length": {"min": 1, "max": 4}}, verify=True) as model:
        yield model


@pytest.fixture(scope="module")
def greedy():
    return Reference(decoders.spelled_out()).greedy(PROMPT, 70)


def test_it_takes_only_tokens_and_gives_the_last_logits(library):
    assert [x.shape for x in library.get_inputs() + library.get_outputs()] == [[1, "length"], [1, 1, VOCABULARY]]


def test_greedy_tokens_are_onnxruntimes_although_the_prompt_goes_in_pieces(library, greedy):
    assert len(set(greedy)) > 3
    assert list(library.generate(PROMPT, max_new_tokens=70)) == greedy


def test_it_stops_before_an_end_token(library, greedy):
    end = next(token for token in greedy if token != greedy[0])
    assert (
        list(library.generate(PROMPT, eos=end))
        == list(library.generate(PROMPT, eos=[end]))
        == greedy[: greedy.index(end)]
    )


def test_a_full_context_is_reported_after_the_tokens_that_fit(library):
    tokens = library.generate([1] * (CONTEXT - 1))
    assert len([next(tokens), next(tokens)]) == 2
    with pytest.raises(ValueError, match=f"The context is full: there are {CONTEXT + 1} tokens"):
        next(tokens)
    with library.session() as session:
        for _ in range(CONTEXT // 4):
            session.run(None, {"input_ids": [[1] * 4]})
        with pytest.raises(ValueError, match="the context is full"):
            session.run(None, {"input_ids": [[1]]})


def test_a_seed_repeats_its_draws(library):
    first, again, other = (list(library.generate(PROMPT, 20, temperature=9, seed=seed)) for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(
    ("settings", "want"),
    [
        ((1, 0, 1), [0.1, 0.4, 0, 0.3, 0.2]),
        ((0.5, 0, 1), [1 / 30, 16 / 30, 0, 9 / 30, 4 / 30]),
        ((1, 2, 1), [0, 4 / 7, 0, 3 / 7, 0]),
        ((1, 0, 0.75), [0, 4 / 9, 0, 3 / 9, 2 / 9]),
    ],
)
def test_tokens_are_drawn_with_their_probabilities(settings, want):
    with np.errstate(divide="ignore"):
        draw, logits = _sampler(*settings, seed=0), np.log(np.float32([1, 4, 0, 3, 2]))
    counts = Counter(draw(logits) for _ in range(3000))
    assert set(counts) == set(np.flatnonzero(want))
    np.testing.assert_allclose([counts[token] / 3000 for token in range(5)], want, atol=0.03)


@pytest.mark.parametrize("arguments", [{"ids": []}, {"ids": [1], "temperature": -1}, {"ids": [1], "top_p": 0}])
def test_bad_arguments_are_refused_before_the_first_token(library, arguments):
    with pytest.raises(ValueError, match="cannot be negative"):
        library.generate(**arguments)


def test_a_decoder_that_rounds_its_activations_verifies_and_stays_near_the_exact_one():
    reference = Reference(decoders.fused())
    with compiled(decoders.fused(accuracy_level=4), generate=True, verify=True, require={"verified": "any"}) as model:
        for ids in [PROMPT], [[8]]:
            want = reference.step(reference.feeds(ids))[:, -1:]
            np.testing.assert_allclose(model.run(None, {"input_ids": ids})[0], want, atol=0.03 * np.abs(want).max())


def test_a_model_with_a_sliding_cache_needs_no_size_for_it():
    want = Reference(decoders.fused(attention=decoders.WINDOW)).greedy(PROMPT, 12)
    with compiled(decoders.fused(attention=decoders.SLIDING), generate=True) as model:
        assert list(model.generate(PROMPT, 12)) == want


AS_OPT_COUNTS = """counts = CumSum(attention_mask, one)
    unmasked = Mul(counts, attention_mask)
    every = Sub(unmasked, one)
    cached = Shape<start=2, end=3>("past_key_values.0.key")
    end = Shape<start=1>(attention_mask)
    along = Constant<value=int64[1] {1}>()
    new = Slice(every, cached, end, along)
    row = Add(two, new)"""


@pytest.mark.parametrize(
    ("nodes", "context"),
    [
        ("row = Cast<to=6>(position_ids)", CONTEXT),
        ("shift = Constant<value=int64 {2}>()  row = Add(position_ids, shift)", CONTEXT - 2),
        (AS_OPT_COUNTS, CONTEXT - 2),
        ("row = Mod(position_ids, two)", None),
    ],
    ids=["viewed", "shifted", "counted", "wrapped"],
)
def test_positions_are_followed_to_their_table(nodes, context):
    model = decoders.spelled_out()
    next(node for node in model.graph.node if "places" in node.input).input[1] = "row"
    for node in reversed(parse(f"() => () {{ {nodes} }}").graph.node):
        model.graph.node.insert(0, node)
    assert imported(model, generate=True).signature.context == context


def test_the_context_comes_from_the_tables_or_from_the_spec():
    assert imported(decoders.fused(), generate=True).signature.context == CONTEXT
    assert imported(decoders.fused(), generate={"context": 9}).signature.context == 9
    assert imported(decoders.spelled_out(), generate=True, dims={"past": {"max": 16}}).signature.context == 17


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ({"logits": "logit"}, "Did you mean 'logits'"),
        ({"attention_mask": "mask"}, "nothing would feed .*'attention_mask'"),
    ],
)
def test_names_that_do_not_fit_are_refused(names, message):
    with pytest.raises(InvalidSpec, match=message):
        imported(decoders.fused(), generate=names)


@pytest.mark.parametrize("past", [64, {"min": 1}])
def test_a_cache_that_cannot_begin_empty_is_refused(past):
    with pytest.raises(InvalidSpec, match="must begin empty"):
        imported(decoders.spelled_out(), generate=True, dims={"past": past})
