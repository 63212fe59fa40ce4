"""Counting n-grams of token ids."""

from collections.abc import Iterator, Sequence
from itertools import pairwise, repeat

import numpy as np

from compiler.ir import sizes
from compiler.ir.dtypes import DType
from compiler.ir.expr import FALSE, Buffer, Expr, below, cast, equal, guard, minimum, same
from compiler.ir.guards import all_of
from compiler.ir.sizes import Shape
from compiler.ir.tensor import Unsupported, compute, reduce, require, table
from compiler.ops.common import one_of, show
from compiler.ops.registry import operator


@operator("TfIdfVectorizer")
def tf_idf(
    x: Buffer,
    *,
    mode: str,
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int],
    weights: Sequence[float] = (),
) -> Buffer:
    """Each column of the result has one n-gram, which is tried at every start and with every gap between tokens."""
    one_of("mode", mode, ["TF", "IDF", "TFIDF"])
    require(x.rank in (1, 2), f"the tokens must be a vector or a matrix, but have shape {show(x.shape)}")
    require(max_skip_count >= 0, f"max_skip_count must be at least 0, but is {max_skip_count}")
    pool = list(_ngrams(pool_int64s, ngram_counts))
    require(0 < len(pool) == len(ngram_indexes), f"there are {len(ngram_indexes)} indexes for {len(pool)} n-grams")
    require(min(ngram_indexes) >= 0, f"ngram_indexes must be at least 0, but one is {min(ngram_indexes)}")
    columns, longest, extent = max(ngram_indexes) + 1, len(pool[-1]), x.shape[-1]
    if sorted(ngram_indexes) != list(range(len(pool))):
        raise Unsupported(f"ngram_indexes must give each of {columns} columns one n-gram, but there are {len(pool)}")
    require(len(weights) in (0, len(pool)), f"there are {len(weights)} weights for {len(pool)} n-grams")

    _, grams, scales = zip(*sorted(zip(ngram_indexes, pool, weights if weights and mode != "TF" else repeat(1))))
    tokens = table(np.array([[*gram, *[0] * (longest - len(gram))] for gram in grams], np.int64))
    lengths = table(np.array([len(gram) if min_gram_length <= len(gram) <= max_gram_length else 0 for gram in grams]))
    factors = table(np.array(scales, np.float32))

    def occurs(i: Shape, k: Shape) -> Expr:
        (*row, column), (skip, start) = i, k

        def matches(n: int) -> Expr:
            at = start + n * (skip + 1)
            found = guard(below(at, extent), equal(cast(x[(*row, at)], DType.INT64), tokens[column, n]), FALSE)
            return found | (lengths[column] <= n)

        is_counted = (lengths[column] > 1) | (equal(lengths[column], 1) & same(skip, 0))
        return cast(is_counted & all_of(map(matches, range(longest))), DType.FLOAT32)

    def element(i: Shape) -> Expr:
        count = reduce("add", [min(max_skip_count, sizes.largest(extent)) + 1, extent], lambda k: occurs(i, k))
        return (minimum(count, 1) if mode == "IDF" else count) * factors[i[-1]]

    return compute([*x.shape[:-1], columns], element)


def _ngrams(pool: Sequence[int], starts: Sequence[int]) -> Iterator[Sequence[int]]:
    """The pool has the 1-grams from `starts[0]` on, the 2-grams from `starts[1]` on, and so on."""
    for n, (start, end) in enumerate(pairwise([*starts, len(pool)]), 1):
        is_whole = 0 <= start <= end <= len(pool) and (end - start) % n == 0
        require(is_whole, f"the {n}-grams cannot lie from {start} to {end} in a pool of {len(pool)} tokens")
        yield from (pool[at : at + n] for at in range(start, end, n))
