"""A pin says where a call must run."""

from dataclasses import dataclass, field, replace

from compiler.errors import PlacementConflict


@dataclass(frozen=True)
class Pin:
    """A call must run on `device`, and by `backend` if one is named. With `is_fixed`, the calls that read its results
    must run on that device too. Two pins are equal if they ask the same, whatever their `label`."""

    device: str
    is_fixed: bool = False
    backend: str | None = None
    label: str = field(default="a pin", compare=False)

    @property
    def place(self) -> str:
        return f"{self.backend} on {self.device!r}" if self.backend else repr(self.device)

    def admits(self, device: str, backend: str | None) -> bool:
        """Whether the pin allows that device and backend. A backend of None matches any."""
        return device == self.device and (None in (backend, self.backend) or backend == self.backend)

    def joined(self, other: "Pin", subject: object) -> "Pin":
        """The pin that requires what both pins do. `subject` names the node in the error if they conflict."""
        if not self.admits(other.device, other.backend):
            raise PlacementConflict(
                f"{subject} is pinned to {self.place} by {self.label}, and to {other.place} by {other.label}. "
                "Remove one of the pins, or narrow it.",
                node=str(subject),
                pins=[self.label, other.label],
            )
        both = Pin(self.device, self.is_fixed or other.is_fixed, self.backend or other.backend)
        label = next((pin.label for pin in (self, other) if pin == both), f"{self.label} and {other.label}")
        return replace(both, label=label)
