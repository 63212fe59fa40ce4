"""The threads of a block in teams, each of which shares one reduction or one row.

    neighbours in a team                 interleaved teams
    x[r, :]   a a a a b b b b            x[:, c]   a b c d a b c d         each letter is a thread of that team

Either way, neighbouring threads read neighbouring elements.
"""

from dataclasses import dataclass
from functools import reduce

from compiler.ir.expr import Apply, Buffer, Expr, Reduce, below
from compiler.ir.sizes import Shape, Size, ceil_divide, product, typical
from compiler.ir.traverse import substitute, term_at
from compiler.lower.gpu.scheduler import GpuScheduler
from compiler.lower.schedule.summation import accumulate

WARP = 32
BUSY_THREADS = 1 << 16  # With fewer than this, a large card cannot hide the latency of its memory.

_FEWEST_STEPS = 4  # Of a member. Less work does not pay for combining.
_FEWEST_STEPS_ALONE = 16
_FEWEST_INTERLEAVED = 16  # Their float32 fill two of memory's sectors.
_MOST_IN_ONE_ROUND = 8


@dataclass(frozen=True)
class Teams:
    """`count` and `size` are powers of two."""

    count: int
    size: int
    is_interleaved: bool = False

    @property
    def threads(self) -> int:
        return self.count * self.size

    def seat(self, s: GpuScheduler, thread: Size) -> "Seat":
        if self.is_interleaved:
            team, member = thread % self.count, thread // self.count
        else:
            team, member = thread // self.size, thread % self.size
        return Seat(s, self, s.let("team", team, self.count), s.let("member", member, self.size))


def choose_teams(s: GpuScheduler, jobs: Size, steps: Size, *, is_interleaved: bool = False) -> Teams:
    """A team grows until it is a warp that reads a run of memory, and beyond that while the device has idle room."""
    most, size = s.target.attrs.max_threads, 1
    largest_team = most // min(s.block_size(jobs), _FEWEST_INTERLEAVED) if is_interleaved else most
    fewest_steps = _FEWEST_STEPS_ALONE if is_interleaved else _FEWEST_STEPS
    while size < largest_team and typical(steps) >= max(2 * size * fewest_steps, _FEWEST_STEPS_ALONE):
        if typical(jobs) * size >= BUSY_THREADS and (is_interleaved or size >= WARP):
            break
        size *= 2
    return Teams(min(most // size, s.block_size(jobs)), size, is_interleaved)


@dataclass(frozen=True)
class Seat:
    """One thread's place among the teams."""

    s: GpuScheduler
    teams: Teams
    team: Size
    member: Size

    def reduced(self, total: Reduce, partials: Buffer | None, part: Size = 0, parts: int = 1) -> Expr:
        """The team's total, in every member. With `parts`, it is that of one of so many teams, which take turns.

        A team of several needs `partials`, a shared element for each thread of the block."""
        members = self.teams.size
        running = partial_total(self.s, total, part * members + self.member, parts * members)
        return running if partials is None else self._combined(total.op, running, partials)

    def _combined(self, op: str, own: Expr, partials: Buffer) -> Expr:
        """Two rounds of `sqrt(size)` additions each need two barriers, where a binary tree needs `log2(size)`."""
        s, teams = self.s, self.teams

        def slot(member: Size) -> Size:
            return member * teams.count + self.team if teams.is_interleaved else self.team * teams.size + member

        def folded(members: list[Size]) -> Expr:
            return reduce(lambda a, b: Apply(op, (a, b)), list[Expr](partials[slot(member)] for member in members))

        leaders = teams.size if teams.size <= _MOST_IN_ONE_ROUND else 1 << (teams.size.bit_length() - 1) // 2
        s.store(partials[slot(self.member)], own)
        s.barrier()
        if leaders < teams.size:
            with s.when(below(self.member, leaders)):
                s.store(partials[slot(self.member)], folded([self.member + n for n in range(0, teams.size, leaders)]))
            s.barrier()
        return s.local("total", folded([*range(leaders)]))


def partial_total(s: GpuScheduler, total: Reduce, member: Size = 0, members: int = 1) -> Expr:
    """One member's share of a reduction, in a register."""
    steps = product(total.shape)

    def terms(at: Shape) -> list[tuple[int, Expr]]:
        if members == 1:
            return [(0, term_at(total, at))]
        return [(0, substitute(total.body, s.point(total.axes, s.let("k", at[0] * members + member, steps))))]

    extents = total.shape if members == 1 else (ceil_divide(steps - member, members),)
    return accumulate(s, total.op, total.dtype, extents, terms)[0]
