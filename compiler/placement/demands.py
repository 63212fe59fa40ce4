"""What the pins ask of each call: its own pin, and the fixed pins of the calls whose results it reads."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from compiler.errors import PlacementConflict
from compiler.ir.devices import pin_of
from compiler.ir.expr import HOST
from compiler.ir.graph import Call, Function
from compiler.ir.pins import Pin
from compiler.placement.backend import Backend, Refusal


@dataclass(frozen=True)
class Demand:
    """A pin that binds a call. If the pin is on a call whose result this one reads, `through` is that call."""

    pin: Pin
    through: Call | None = None

    def admits(self, backend: Backend) -> bool:
        return self.pin.admits(backend.device, None if self.through else backend.name)

    def __str__(self) -> str:
        if self.through:
            return f"it reads {self.through.label}, which {self.pin.label} fixes on {self.pin.device!r}"
        return f"{self.pin.label} pins it to {self.pin.place}"

    def unmet(self, call: Call, refusals: Mapping[Backend, Refusal]) -> PlacementConflict:
        """Returns the error for a call that none of the admitted backends takes."""
        reasons = "; ".join(refusal.reason for refusal in refusals.values())
        advice = "Remove `is_fixed` from the pin" if self.through else "Narrow the pin"
        instead = "drop its backend" if self.pin.device == HOST else f"pin it to {HOST!r}"
        return PlacementConflict(
            f"{call.label}: {self}, but it cannot run there: {reasons}. {advice}, or {instead}.",
            node=call.label,
            pins=[self.pin.label],
        )


def demands_of(function: Function) -> list[Demand | None]:
    """Returns for each call the one demand that implies any others on it. Raises if they name different devices."""
    return [_strongest(call, _demands(call, function)) for call in function.calls]


def _demands(call: Call, function: Function) -> Iterator[Demand]:
    if own := pin_of(call):
        yield Demand(own)
    for tensor in () if call.host_duty else call.reads:
        if (source := function.producers.get(tensor)) and (pin := pin_of(source)) and pin.is_fixed:
            yield Demand(pin, source)


def _strongest(call: Call, demands: Iterator[Demand]) -> Demand | None:
    first = next(demands, None)
    for other in demands:
        if first and other.pin.device != first.pin.device:
            raise PlacementConflict(
                f"{call.label} would have to run on two devices: {first}, and {other}. "
                "Change one of the pins, or remove `is_fixed` to allow a copy between them.",
                node=call.label,
                pins=[first.pin.label, other.pin.label],
            )
    return first
