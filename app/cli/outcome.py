"""Records what was compiled and how the compile ended, when there is no bundle whose manifest could say so.

The record has the fields of a job, so `kiln explain --html` shows a folder of reports as it shows a job.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from app.cli.output import printable, problem_of
from compiler.errors import DiskFull, KilnError
from compiler.spec import Spec
from tensorkiln_client import ClientError, Problem, Status
from tensorkiln_client.bundle import digest_of
from workers.archive import MANIFEST, reports_in

OUTCOME = "kiln-outcome.json"

# Reports are made to be passed on, so the other fields of a spec, such as its `constants`, stay out of them.
SHOWN_SPEC_FIELDS = {"name", "target", "backends", "devices", "plan_only"}

_MAX_LABEL_LENGTH = 256


class Outcome(BaseModel):
    status: Status
    error: Problem | None
    labels: dict[str, str]
    uploads: dict[str, str]
    spec: dict[str, Any]


def model_label(model: Path) -> dict[str, str]:
    """Returns the label from which the web page takes a model's name."""
    return {"model": printable(model.name)[:_MAX_LABEL_LENGTH]}


@contextmanager
def recording_outcome(folder: Path, model: Path, spec: Spec) -> Iterator[None]:
    """Writes the record into `folder` if the compile in the block leaves only reports there."""
    try:
        yield
    except (KilnError, ClientError) as error:
        if reports_in(folder) and not isinstance(error, DiskFull):
            _write(folder, model, spec, Problem(**problem_of(error)))
        raise
    if not (folder / MANIFEST).exists():
        _write(folder, model, spec, None)


def _write(folder: Path, model: Path, spec: Spec, error: Problem | None) -> None:
    outcome = Outcome(
        status=Status.FAILED if error else Status.SUCCEEDED,
        error=error,
        labels=model_label(model),
        uploads={"model": digest_of(model)},
        spec=spec.model_dump(mode="json", include=SHOWN_SPEC_FIELDS),
    )
    # A problem may quote text of the model's that is not valid Unicode, which only `json` can write.
    (folder / OUTCOME).write_text(json.dumps(outcome.model_dump(), indent=2, default=str) + "\n")
