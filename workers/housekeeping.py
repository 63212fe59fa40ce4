"""Removes what is no longer needed. Every worker does this, and any number may at once."""

import logging
import math
import shutil
from collections.abc import Set
from datetime import timedelta
from functools import cache
from pathlib import Path

from workers.records import Leases
from workers.records.jobs import outdated
from workers.records.retention import FILES, JOBS, agree
from workers.records.tables import now
from workers.service import Service

log = logging.getLogger(__name__)

_DAY_SECONDS = 86400


def apply_retention(service: Service) -> None:
    seconds = agree_on_retention(service)[JOBS]
    while seconds < math.inf and (batch := outdated(service.database, timedelta(seconds=seconds))):
        for tenant, ids in batch.items():
            service.jobs(tenant).delete_all(ids)
            for id in ids:
                log.info("The job has passed its retention, and is removed.", extra={"job": id, "tenant": tenant})
    service.collect(is_short=service.store.is_nearly_full(0))


def abort_abandoned_uploads(service: Service) -> None:
    """No write is still going on after the time for which an unused file is kept, since the ledger then gives it up."""
    for key in service.store.abort_uploads(now() - timedelta(seconds=agree_on_retention(service)[FILES])):
        log.info("The unfinished upload of %s is aborted.", key)


def agree_on_retention(service: Service) -> dict[str, float]:
    """Tells the other workers this one's settings, and returns the seconds for which all would keep jobs and files."""
    settings = service.settings
    own = {JOBS: (settings.retention_days or math.inf) * _DAY_SECONDS, FILES: settings.keep_files_seconds}
    agreed = agree(service.database, own, timedelta(seconds=settings.lease_seconds))
    if agreed[JOBS] > own[JOBS]:
        _warn_once("KILN_RETENTION_DAYS", agreed[JOBS] / _DAY_SECONDS)
    if agreed[FILES] > own[FILES]:
        _warn_once("KILN_KEEP_FILES_SECONDS", agreed[FILES])
    return agreed


@cache
def _warn_once(name: str, longest: float) -> None:
    log.warning(
        "This worker's %s does not apply for now, because another worker has it %s, or had lately. The longest "
        "setting applies to all.",
        name,
        "unset" if longest == math.inf else f"at {longest:g}",
    )


def scratch_name(job_id: str, attempt: int) -> str:
    return f"{job_id}.{attempt}"


def clear_scratch(scratch: Path, leases: Leases, own: Set[str]) -> None:
    """Removes the folders of attempts whose worker died. Other workers may share `scratch`."""
    # Folders are listed before leases are read, since a lease comes before its folder.
    if folders := {folder.name for folder in scratch.iterdir()} - own:
        for name in folders - {scratch_name(*lease) for lease in leases.held()} - own:
            shutil.rmtree(scratch / name, ignore_errors=True)
