"""The choices that only a compile's speed depends on, and that a stored measurement may therefore overrule.

Wherever a pass or a schedule has several right answers, it asks `Choices.pick`, and names its default and the others.
A choice is known by the structure of its stage and by the target, and not by any name or weight. So equal layers share
one choice, and so does the same model after it has been trained again.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, Self, TypeVar

from compiler.ir.expr import Buffer, Const, Expr, Load, Local
from compiler.ir.loops import LoopFunction
from compiler.ir.origins import Origin
from compiler.ir.printer import digest, show
from compiler.ir.traverse import Rewriter
from compiler.target import GpuTarget, Target

T = TypeVar("T")

Kind = Literal["plan", "algorithm", "schedule"]
"""A choice of one kind decides which choices of the later kinds there are."""


@dataclass
class Choice:
    """A choice that a compile has met. An option is known by its name, and `options` lists the likeliest first."""

    kind: Kind
    taken: str
    options: Callable[[], list[str]]
    nodes: dict[Origin, None] = field(default_factory=dict)


@dataclass(frozen=True)
class Choices:
    """`stored` has the option to take, by the key of its choice. With None, every default is taken, and nothing is
    recorded. Otherwise `met` gathers every choice that the compile comes to."""

    stored: Mapping[str, str] | None = None
    met: dict[str, Choice] = field(default_factory=dict)
    hardware: str = ""

    def on(self, target: Target | GpuTarget, precision: str) -> Self:
        """The same choices, as seen by the passes for one target. The system changes no kernel."""
        attrs = {name: value for name, value in target.describe().items() if name not in ("system", "libc")}
        return replace(self, hardware=f"{sorted(attrs.items())} {precision}")

    def pick(self, kind: Kind, stage: LoopFunction, default: T, options: Callable[[], Iterable[T]]) -> T:
        """The stored option for the stage, if it is still among the `options`, or else the default."""
        if self.stored is None:
            return default
        return self.pick_for(kind, _structure(stage), stage.origins, default, options)

    def pick_for(
        self, kind: Kind, structure: str, nodes: Iterable[Origin], default: T, options: Callable[[], Iterable[T]]
    ) -> T:
        """Like `pick`, for anything whose `structure` can be given as text."""
        if self.stored is None:
            return default
        key, taken = digest(f"{kind} {self.hardware} {structure}"), default
        if key in self.stored:
            taken = next((option for option in options() if _name(option) == self.stored[key]), default)
        choice = self.met.setdefault(
            key, Choice(kind, _name(taken), lambda: list(dict.fromkeys(map(_name, options()))))
        )
        choice.nodes |= dict.fromkeys(nodes)
        return taken


def _structure(stage: LoopFunction) -> str:
    """The stage as text, with its buffers numbered and its constants left out."""
    numbered = {x: Buffer(f"{x.scope}{n}", x.dtype, x.shape) for n, x in enumerate(stage.params)}

    def anonymous(node: Expr) -> Expr:
        if isinstance(node, Const):
            return Local("constant", node.dtype, 1)
        return Load(numbered.get(node.buffer, node.buffer), node.indices) if isinstance(node, Load) else node

    return show(LoopFunction("stage", stage.outputs, stage.body).rewritten(Rewriter(anonymous)))


def _name(option: object) -> str:
    """The name must tell the option from every other, as the `repr` of a frozen dataclass does."""
    return option if isinstance(option, str) else repr(option)
