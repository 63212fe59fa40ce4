"""accuracy.json: how near the outputs are to the float model's, and on which inputs that was measured."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal, Self

from compiler.errors import GateFailed
from compiler.quantise.cases import Split
from compiler.quantise.similarity import Similarity, rounded
from compiler.quantise.trials import unmeasurable
from compiler.spec import Spec

FILE = "accuracy.json"
FORMAT = 1

Ranking = Literal["calibration", "held_out"]
Subject = Literal["library", "quantised graph"]


@dataclass(frozen=True)
class OutputAccuracy:
    name: str
    similarity: float
    worst_case: str
    worst_case_similarity: float
    is_blank: bool


@dataclass(frozen=True)
class Accuracy:
    similarity: float
    required: float
    precision: str
    measured_on: Subject
    inputs: Literal["samples", "seeded"]
    calibration_cases: int
    held_out_cases: int
    outputs: Sequence[OutputAccuracy]
    before_widening: float | None = None
    ranked_on: Ranking | None = None

    @classmethod
    def of(cls, found: Similarity, names: Sequence[str], spec: Spec, split: Split, subject: Subject) -> Self:
        if found.are_blank.all() and spec.min_similarity:
            advice = "Supply samples in which the model finds something."
            raise unmeasurable(spec, f"Every output is empty or zero on the inputs that were tried. {advice}")
        outputs = [
            OutputAccuracy(name, rounded(whole), split.held_out[own.argmin()].name, rounded(own.min()), bool(is_blank))
            for name, whole, own, is_blank in zip(names, found.by_output, found.by_case.T, found.are_blank)
        ]
        counts = len(split.calibration), len(split.held_out)
        return cls(found.least, spec.min_similarity, spec.precision, subject, split.source, *counts, outputs)

    @property
    def summary(self) -> list[str]:
        cases = f"{self.held_out_cases} {'sample' if self.inputs == 'samples' else 'seeded input'}"
        cases += "s" * (self.held_out_cases != 1)
        unseen = f" apart from the {self.calibration_cases} that calibration saw" if self.calibration_cases else ""
        found = f"The {self.measured_on} has a similarity of {self.similarity} to the float model"
        lines = [f"{found}, on {cases}{unseen}."]
        if self.inputs == "seeded":
            lines.append("Seeded inputs stood in for samples. Real inputs may give another figure, so supply some.")
        elif self.precision == "int8" and not self.calibration_cases:
            lines.append("One sample cannot be divided, so nothing was calibrated. Supply several.")
        worst = min(self.outputs, key=lambda output: output.worst_case_similarity)
        if self.held_out_cases > 1 and worst.worst_case_similarity < self.required:
            alone = f"{worst.name!r} has only {worst.worst_case_similarity} on {worst.worst_case}"
            lines.append(f"That is for the cases together. The output {alone}.")
        if blank := [repr(output.name) for output in self.outputs if output.is_blank]:
            lines.append(f"Those inputs say little about what was empty or zero on them all: {', '.join(blank)}.")
        if self.before_widening is not None:
            lines.append(f"It was {self.before_widening} before the layers that cost the most were widened.")
        if self.ranked_on == "held_out":
            lines.append("Those layers were ranked on the same inputs, so the figure may be a little too high.")
        return lines

    def write(self, out: Path) -> None:
        fields = {"format": FORMAT, **asdict(self), "summary": self.summary}
        (out / FILE).write_text(json.dumps(fields, indent=2) + "\n", encoding="utf-8")

    def check(self) -> None:
        if self.similarity < self.required:
            worst = min(self.outputs, key=lambda output: output.similarity)
            fact = f"the {self.measured_on}'s output {worst.name!r} has a similarity of {self.similarity}"
            detail = f"require.min_similarity is {self.required}, but {fact}. Lower it, or choose a wider precision."
            raise GateFailed(detail, gate="min_similarity", required=self.required, found=self.similarity)
