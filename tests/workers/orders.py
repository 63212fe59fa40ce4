"""Jobs and workers for tests of the records, where nothing is compiled."""

import io
import itertools
from datetime import timedelta

from compiler.spec import Extensions, parse_spec
from workers.needs import Offer
from workers.records import Leases, Outcome
from workers.service import Submission
from workers.store import measure

HOUR = timedelta(hours=1)

_numbers = itertools.count()


def offer(*backends, build="build"):
    reports = [{"name": name, "package": name, "version": "1", "available": True} for name in backends]
    return Offer(build=build, extensions=Extensions(backends=reports, devices=[], intrinsics=[]))


def leases_of(service, term=HOUR, wait=HOUR):
    return Leases(service.database, term, max_attempts=2, wait=wait)


def claim(service, *backends, build="build", **options):
    return leases_of(service, **options).claim("worker", offer(*backends, build=build))


def submit(service, model=None, *, tenant="tenant", spec=None, key=None, **fields):
    """Without a `model`, the job is like no other. Text is a digest."""
    model = b"model %d" % next(_numbers) if model is None else model
    content = model if isinstance(model, str) else io.BytesIO(model)
    return service.submit(
        tenant, Submission(parse_spec({"target": "x86-64-v2", **(spec or {})}), content, **fields), key
    )


def finish(service, lease, library=b"library", error=None, verification=None):
    files, file = service.files(lease.job.tenant), io.BytesIO(library)
    files.add({measure(file): file}, is_upload=False)
    return lease.finish(
        Outcome(error and error.problem(), verification, {"libmodel.so": measure(file)}), files.ledger, {}
    )
