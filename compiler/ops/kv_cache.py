"""The cache of keys or of values that GroupQueryAttention takes and gives: [batch, head, position, feature].

Each row of the batch has a length of its own. Its new keys follow those that it keeps of the cache, and zeros follow:

    past      k k k k . .
    present   k k k k n n 0 0        kept = 4, length = 6
"""

from dataclasses import dataclass

from compiler.ir import sizes
from compiler.ir.dtypes import DType
from compiler.ir.expr import (
    Buffer,
    Expr,
    as_expr,
    below,
    cast,
    check,
    const,
    guard,
    maximum,
    non_negative,
    same,
    select,
    trusted_index,
)
from compiler.ir.sizes import OpenInputDim, Shape, Size
from compiler.ir.tensor import compute, require
from compiler.ops import common
from compiler.ops.common import broadcast, show


@dataclass(frozen=True)
class Lengths:
    """A run has so many new `tokens`, after a cache of `past` positions. The longest row then has `total`."""

    tokens: Size
    past: Size
    total: Size
    last: Buffer
    """The position of each row's last key."""

    @property
    def is_first(self) -> Expr:
        """Whether the tokens are a sequence's first. Only then may a row end before its tokens do."""
        return same(self.total, self.tokens)

    def present(self) -> Size:
        """Returns the length of the new cache, which either grows by the tokens or has had room for them already."""
        grows, extents = same(self.total, self.past + self.tokens), (self.total, self.past)
        message = f"the total length is {self.total}, but the cache has {self.past} positions, and {self.tokens} come"
        # A cache of open length is one that grows. Requiring that ties the mask's length to the others.
        if all((own := sizes.variables(x)) and all(isinstance(dim, OpenInputDim) for dim in own) for x in extents):
            require(grows, message)
            return self.total
        require(grows | (non_negative(self.past - self.total) & non_negative(self.total - self.tokens)), message)
        return sizes.greatest(*extents)

    def kept(self, *, is_lenient: bool) -> Buffer:
        """Returns how many positions of the cache each row keeps.

        With `is_lenient`, a first run's lengths need only fit the cache. onnxruntime allows that where attention is
        causal, and so sees no key beyond the run's tokens."""
        may_exceed = self.is_first & const(is_lenient, DType.BOOL)

        def count(i: Shape) -> Expr:
            last = self.last[i]
            kept = select(self.is_first, 0, last + 1 - self.tokens)
            is_valid = (last >= 0) & (kept >= 0) & ((last < self.total) | (may_exceed & (last < self.past)))
            return check(is_valid, kept, "a row's length must cover the new tokens, and be at most the total length")

        return compute(self.last.shape, count)


def appended(past: Buffer | None, new: Buffer, kept: Buffer, length: Size, dtype: DType) -> Buffer:
    batch, heads, tokens, size = new.shape

    def element(i: Shape) -> Expr:
        start = trusted_index(kept[i[0]], past.shape[2] + 1) if past else 0
        token = i[2] - start
        later = guard(below(token, tokens), cast(new[i[0], i[1], token, i[3]], dtype), 0)
        return guard(below(i[2], start), past[i], later) if past else later

    return compute([batch, heads, length, size], element)


@dataclass(frozen=True)
class SlidingWindow:
    """A cache of fixed length, which holds at least each row's last `size` keys, from its start and in order.

    When it is full, it drops all but those. Each row `kept` so many keys of its sequence before the run."""

    size: int
    lengths: Lengths
    kept: Buffer

    def __post_init__(self) -> None:
        require(self.size > 0, "a sliding cache needs a local window")
        message = f"the sliding cache has {self.lengths.past} positions, and the window needs {self.size}"
        require(non_negative(self.lengths.past - self.size), message)

    def from_first_held(self) -> tuple[Lengths, Buffer]:
        """The lengths and the kept keys, counted from the first key that the cache still holds."""
        old, kept = self.lengths, self.kept
        last = compute(kept.shape, lambda i: old.last[i] - self._dropped(kept[i]))
        held = compute(kept.shape, lambda i: kept[i] - self._dropped(kept[i]))
        return Lengths(old.tokens, old.past, old.past + old.tokens, last), held

    def columns(self, bias: Buffer) -> Buffer:
        """The bias from the first key that the cache still holds. It is given for every position of the sequence."""
        total, tokens = self.lengths.total, self.lengths.tokens
        require(bias.rank == 4, f"the attention bias must have rank 4, but has shape {show(bias.shape)}")
        common.require_broadcast(bias, [*self.kept.shape, bias.shape[1], tokens, total], "the attention bias")

        def element(i: Shape) -> Expr:
            position = i[3] + trusted_index(self._dropped(self.kept[i[0]]), total)
            return guard(below(position, total), broadcast(bias, (*i[:3], position)), 0)

        return compute([*self.kept.shape, bias.shape[1], tokens, self.lengths.past + tokens], element)

    def present(self, whole: Buffer) -> Buffer:
        """The new cache. `whole` has the keys that were held, then the new ones, and then zeros."""
        (batch, heads, length, size), last = whole.shape, self.lengths.last
        shifts = compute([batch], lambda i: self._dropped(last[i] + 1) - self._dropped(self.kept[i]))

        def element(i: Shape) -> Expr:
            position = i[2] + trusted_index(shifts[i[0]], length)
            return guard(below(position, length), whole[i[0], i[1], position, i[3]], 0)

        return compute([batch, heads, self.lengths.past, size], element)

    def _dropped(self, count: Expr) -> Expr:
        """How many of a sequence's first `count` keys have left the cache."""
        room = as_expr(self.lengths.past, DType.INT32)
        at_once = room - self.size + 1
        return (maximum(count - room, 0) + at_once - 1) / at_once * at_once
