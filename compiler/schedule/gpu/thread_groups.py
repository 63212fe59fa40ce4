"""Divides the threads of a block into groups, each of which shares one reduction or one row.

    neighbours in a group                interleaved groups
    x[r, :]   a a a a b b b b            x[:, c]   a b c d a b c d         each letter is a thread of that group

Either way, neighbouring threads read neighbouring elements.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce

from compiler.ir.expr import Buffer, Scope, below
from compiler.ir.reductions import Accumulators, Reduce
from compiler.ir.sizes import Shape, Size, ceil_divide, product, typical
from compiler.ir.traverse import terms_at
from compiler.schedule.common.config import Offers
from compiler.schedule.common.summation import accumulate, combine
from compiler.schedule.gpu.builder import GpuBuilder, block_size
from compiler.target import GpuTarget

_FEWEST_STEPS = 4  # A member that has less work than this does not pay for combining.
_FEWEST_STEPS_ALONE = 16
_FEWEST_INTERLEAVED = 16  # The float32 of this many groups fill two of the memory's sectors.
_MOST_IN_ONE_ROUND = 8


@dataclass(frozen=True)
class ThreadGroups:
    """A block has `count` groups of `size` threads. Both are powers of two."""

    count: int
    size: int
    is_interleaved: bool = False

    @property
    def threads(self) -> int:
        return self.count * self.size

    def shared_partials(self, s: GpuBuilder, reduction: Reduce) -> list[Buffer]:
        """Allocates the shared memory in which the members combine their accumulators. One thread needs none."""
        dtypes = [term.dtype for term in reduction.terms] if self.size > 1 else []
        return [s.allocate("partials", dtype, [self.threads], Scope.SHARED) for dtype in dtypes]

    def member(self, s: GpuBuilder, thread: Size) -> "Member":
        if self.is_interleaved:
            group, number = thread % self.count, thread // self.count
        else:
            group, number = thread // self.size, thread % self.size
        return Member(s, self, s.let("team", group, self.count), s.let("member", number, self.size))


def thread_groups(target: GpuTarget, jobs: Size, steps: Size, *, is_interleaved: bool = False) -> Offers[ThreadGroups]:
    """Groups of every size, for this many reductions of this many steps.

    The best size is a warp that reads a run of memory, and more than that while the device has idle threads."""
    most, best = target.attrs.max_threads, 1
    largest = most // min(block_size(target, jobs), _FEWEST_INTERLEAVED) if is_interleaved else most
    fewest_steps = _FEWEST_STEPS_ALONE if is_interleaved else _FEWEST_STEPS
    while best < largest and typical(steps) >= max(2 * best * fewest_steps, _FEWEST_STEPS_ALONE):
        if typical(jobs) * best >= target.busy_threads and (is_interleaved or best >= target.warp):
            break
        best *= 2
    for power in range(most.bit_length()):
        groups = ThreadGroups(min(most >> power, block_size(target, jobs)), 1 << power, is_interleaved)
        yield abs(power + 1 - best.bit_length()), groups


@dataclass(frozen=True)
class Member:
    """One thread's coordinates: its `group` in the block, and its `number` in that group."""

    s: GpuBuilder
    groups: ThreadGroups
    group: Size
    number: Size

    def reduced(self, reduction: Reduce, partials: Sequence[Buffer], part: Size = 0, parts: int = 1) -> Accumulators:
        """The group's accumulators, in every member. With `parts`, this is one of so many groups, which take turns."""
        own = share_of(self.s, reduction, part * self.groups.size + self.number, parts * self.groups.size)
        return self._combined(reduction, own, partials) if partials else own

    def _combined(self, reduction: Reduce, own: Accumulators, partials: Sequence[Buffer]) -> Accumulators:
        """Two rounds of `sqrt(size)` additions each need two barriers, where a binary tree needs `log2(size)`."""
        s, groups = self.s, self.groups

        def slot(member: Size) -> Size:
            return member * groups.count + self.group if groups.is_interleaved else self.group * groups.size + member

        def folded(members: Sequence[Size]) -> Accumulators:
            sets: list[Accumulators] = [tuple(array[slot(member)] for array in partials) for member in members]
            return reduce(partial(combine, s, reduction), sets)

        def publish(values: Accumulators) -> None:
            for array, value in zip(partials, values):
                s.store(array[slot(self.number)], value)

        leaders = groups.size if groups.size <= _MOST_IN_ONE_ROUND else 1 << (groups.size.bit_length() - 1) // 2
        publish(own)
        s.barrier()
        if leaders < groups.size:
            with s.when(below(self.number, leaders)):
                publish(folded([self.number + n for n in range(0, groups.size, leaders)]))
            s.barrier()
        return tuple(s.local("total", value) for value in folded(range(leaders)))


def share_of(s: GpuBuilder, reduction: Reduce, member: Size = 0, members: int = 1) -> Accumulators:
    """Reduces one member's share of the terms, in registers."""
    steps = product(reduction.shape)

    def terms(at: Shape) -> list[tuple[int, Accumulators]]:
        if members > 1:
            at = tuple(s.point(reduction.axes, s.let("k", at[0] * members + member, steps)).values())
        return [(0, terms_at(reduction, at))]

    return accumulate(
        s, reduction, reduction.shape if members == 1 else (ceil_divide(steps - member, members),), terms
    )[0]
