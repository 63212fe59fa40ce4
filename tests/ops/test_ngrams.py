import numpy as np

from compiler.errors import InvalidModel
from tests.support.expecting import assert_refused, ints
from tests.support.graphs import Graph
from tests.support.running import assert_right

POOL = {"pool_int64s": [0, 2, 0, 1, 2, 2, 1, 0, 2], "ngram_counts": [0, 2, 6], "ngram_indexes": [4, 0, 3, 1, 2]}


def tokens(length):
    return {"x0": np.random.default_rng(length).integers(3, size=(2, length), dtype=np.int32)}


def test_counts_agree_with_the_oracle_at_every_length():
    graph = Graph()
    x = graph.input(tokens(9)["x0"], [2, "N"])
    for mode, shortest, longest, skips in [("TF", 1, 3, 0), ("IDF", 2, 3, 1), ("TFIDF", 1, 2, 3)]:
        limits = {"min_gram_length": shortest, "max_gram_length": longest, "max_skip_count": skips}
        graph.node("TfIdfVectorizer", x, mode=mode, weights=[0.5, 2.0, 3.0, 4.0, 5.0], **limits, **POOL)
    assert_right(graph.model(), tokens(1), tokens(9), tokens(40), dims={"N": {"min": 1, "max": 40}})


def test_a_pool_must_hold_whole_ngrams():
    attributes = POOL | {"ngram_counts": [0, 2], "min_gram_length": 1, "max_gram_length": 2, "max_skip_count": 0}
    message = "the 2-grams cannot lie from 2 to 9"
    assert_refused(InvalidModel, message, "TfIdfVectorizer", [ints(1)], mode="TF", **attributes)
