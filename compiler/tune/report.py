"""Writes tuning.json, with the choices that the compile took, and the reason why it could not take the others."""

import logging
from pathlib import Path

from compiler.driver import Driver
from compiler.spec import StaleChoice, Tuning

log = logging.getLogger(__name__)


def write_tuning(driver: Driver, found: Tuning | None, out: Path) -> None:
    """Reports on what a search has `found`, or else on the spec's `tuning`, once `driver` has lowered the model."""
    if not (tuning := found or driver.spec.tuning):
        return
    choices, reasons = driver.choices, {}
    for key, entry in tuning.choices.items():
        subject = f"The choice for {entry.nodes or key}"
        if key not in choices.met:
            reasons[key] = f"{subject} is for a kernel or a target that this compile does not have."
        elif choices.met[key].taken != entry.option:
            reasons[key] = f"{subject} names an option that the compiler does not offer for it."
    for reason in reasons.values():
        log.info("Ignored as stale: %s", reason)
    taken = {key: entry for key, entry in sorted(tuning.choices.items()) if key not in reasons}
    stale = [StaleChoice(key=key, reason=reason[:1000]) for key, reason in sorted(reasons.items())]
    report = Tuning(format=1, choices=taken, stale=stale, search=found.search if found else None)
    (out / "tuning.json").write_text(report.model_dump_json(indent=2) + "\n", encoding="utf-8")
