"""Describes a library's x86 levels. Each is the whole model compiled anew, with its own code, weights and placement.

The best level's files have the same names as those of a library with one level."""

from dataclasses import dataclass

from compiler.target import Target, level_name


@dataclass(frozen=True)
class Level:
    """`rank` is 0 for the best level, and counts up through the lower levels."""

    target: Target
    rank: int = 0

    @property
    def name(self) -> str:
        return level_name(self.target) if self.target.attrs.arch == "x86_64" else self.target.attrs.arch

    @property
    def folder(self) -> str:
        """Returns the prefix of the level's files in `src/`."""
        return f"levels/{self.name}/" if self.rank else ""

    @property
    def placement(self) -> str:
        return f"placement.{self.name}.json" if self.rank else "placement.json"

    @property
    def section(self) -> str:
        """Returns the name of the level's section in weights.bin. No device can have such a name."""
        return f"cpu.{self.rank}" if self.rank else "cpu"

    @property
    def symbol(self) -> str:
        return f"kiln_compiled_program_{self.rank}" if self.rank else "kiln_compiled_program"


def levels_of(target: Target) -> list[Level]:
    """Returns the target's levels, the best first."""
    return [Level(each, rank) for rank, each in enumerate(reversed(target.levels))]
