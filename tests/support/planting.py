"""Plants one seeded fault in what a model is lowered to, as a bug in a schedule or in the host's code would."""

import random
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

from compiler.driver import Driver
from compiler.ir import loops, sizes
from compiler.ir.expr import Apply, Load, Select, const, same, select
from compiler.ir.loops import Assign, Declare, LoopFunction, Store
from compiler.ir.steps import Branch, Launch, all_steps, launches, with_blocks
from compiler.ir.traverse import Rewriter, walk
from compiler.ir.vector import VectorLoad, broadcast

KINDS = ("scaled term", "dropped term", "shifted index", "wrong last tile", "wrong branch")


class Unsuitable(Exception):
    """The model has no place for this kind of fault."""


def values_in(kernel):
    stmts = (stmt for stmt in loops.statements(kernel.body) if isinstance(stmt, Assign | Declare | Store))
    return list(walk(*(stmt.value for stmt in stmts)))


def replaced(kernel, old, new):
    """Only where it is a value, and not where it is stored to."""

    class Replacing(Rewriter):
        def stored(self, value, dtype):
            return Rewriter(lambda node: new if node is old else node).expr(value)

    return replace(kernel, body=loops.rewrite(kernel.body, Replacing()))


def times(value, factor):
    return value * broadcast(const(factor, value.dtype), value.lanes)


def is_float(node):
    return node.dtype in ("float32", "float64")


def scaled_term(kernel, chance):
    term = chance.choice([x for x in values_in(kernel) if is_float(x) and isinstance(x, Apply | VectorLoad)])
    return replaced(kernel, term, times(term, chance.choice([1.02, 0.95, 1.1, 0.5, 2])))


def dropped_term(kernel, chance):
    total = chance.choice(
        [x for x in values_in(kernel) if is_float(x) and isinstance(x, Apply) and x.op in ("add", "sub")]
    )
    return replaced(kernel, total, total.args[0])


def shifted_index(kernel, chance):
    """The load stays inside its buffer."""
    nodes = values_in(kernel)
    firsts = {x.first for x in nodes if isinstance(x, VectorLoad)}
    loads = [x for x in nodes if isinstance(x, VectorLoad) or (isinstance(x, Load) and x not in firsts)]
    old = chance.choice([x for x in loads if is_float(x) and getattr(x, "first", x).buffer in kernel.inputs])
    first = getattr(old, "first", old)
    moved = first.buffer[
        (*first.indices[:-1], first.indices[-1] + sizes.greatest(-chance.choice([1, 2, 16]), -first.offset))
    ]
    return replaced(kernel, old, VectorLoad(moved, old.lanes) if isinstance(old, VectorLoad) else moved)


def wrong_last_tile(kernel, chance):
    """In the last task only, one of the stores to the result is off."""
    stores = [x for x in loops.statements(kernel.body) if isinstance(x, Store) and x.target.buffer in kernel.outputs]
    old = chance.choice([x.value for x in stores if is_float(x.value) and isinstance(x.value, Apply | VectorLoad)])
    task, wrong = chance.choice([each.axis for each in [kernel.task_loop] if each]), times(old, chance.choice([0, 0.9]))
    return replaced(kernel, old, select(broadcast(same(task, task.extent - 1), old.lanes), wrong, old))


def swapped_choice(kernel, chance):
    old = chance.choice([x for x in values_in(kernel) if isinstance(x, Select) and is_float(x)])
    return replaced(kernel, old, Select(old.condition, old.otherwise, old.then))


IN_KERNELS = dict(zip(KINDS, (scaled_term, dropped_term, shifted_index, wrong_last_tile, swapped_choice)))


def faulty_step(step, kind, chance):
    """Raises IndexError if the step has no place for the fault."""
    if isinstance(step, Branch):
        arm = chance.choice([step.then, step.otherwise])
        return replace(step, then=arm, otherwise=arm)
    return with_kernel(step, IN_KERNELS[kind](step.kernel, chance))


def with_kernel(launch, kernel):
    args = dict(zip(launch.kernel.params, launch.args))
    return replace(launch, kernel=replace(kernel, name="k99999_faulty"), args=tuple(map(args.get, kernel.params)))


def with_fault(programs, kind, seed):
    chance = random.Random(seed)
    steps = [step for program in programs for step in all_steps(program.steps)]
    places = [step for step in steps if isinstance(step, Launch) and isinstance(step.kernel, LoopFunction)]
    chance.shuffle(places)
    if kind == "wrong branch" and seed % 2:
        places = [step for step in steps if isinstance(step, Branch)] + places
    for old in places:
        try:
            new = faulty_step(old, kind, chance)
        except IndexError:
            continue

        def swapped(block, old=old, new=new):
            return tuple(new if step is old else with_blocks(step, swapped) for step in block)

        return [replace(program, steps=swapped(program.steps)) for program in programs]
    raise Unsuitable(kind)


def planted(kind, seed):
    return _changing(lambda programs: with_fault(programs, kind, seed))


def filling(position, number):
    """The launch at this position, among those of a model of one region, stores the number everywhere."""

    def change(programs):
        (program,) = programs
        old = launches(program.steps)[position]

        class Filling(Rewriter):
            def stored(self, value, dtype):
                return broadcast(const(number, dtype), value.lanes)

        new = with_kernel(old, replace(old.kernel, body=loops.rewrite(old.kernel.body, Filling())))
        return [replace(program, steps=tuple(new if step is old else step for step in program.steps))]

    return _changing(change)


@contextmanager
def _changing(change):
    """The library of a compile within has the fault. What verification lowers again, to name the node, has none."""
    lower, is_planted = Driver.lower, []

    def faulty(*arguments, **options):
        programs = lower(*arguments, **options)
        if is_planted:
            return programs
        is_planted.append(True)
        return {level: change(own) for level, own in programs.items()}

    with patch.object(Driver, "lower", faulty):
        yield
