"""The x86 levels of one library. Each is the whole model compiled anew, with its own code, weights and placement.

The best level lies where the only one of any other target does, and the others beside it."""

from dataclasses import dataclass

from compiler.target import Target, level_name


@dataclass(frozen=True)
class Level:
    """`rank` is 0 for the best."""

    target: Target
    rank: int = 0

    @property
    def name(self) -> str:
        return level_name(self.target) if self.target.attrs.arch == "x86_64" else self.target.attrs.arch

    @property
    def folder(self) -> str:
        """What goes before the names of its files in `src/`."""
        return f"levels/{self.name}/" if self.rank else ""

    @property
    def placement(self) -> str:
        return f"placement.{self.name}.json" if self.rank else "placement.json"

    @property
    def section(self) -> str:
        """Of weights.bin. No device has such a name."""
        return f"cpu.{self.rank}" if self.rank else "cpu"

    @property
    def symbol(self) -> str:
        return f"kiln_compiled_program_{self.rank}" if self.rank else "kiln_compiled_program"


def levels_of(target: Target) -> list[Level]:
    """The best first."""
    return [Level(each, rank) for rank, each in enumerate(reversed(target.levels))]
