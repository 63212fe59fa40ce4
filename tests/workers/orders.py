"""Jobs and workers for tests of the records, where nothing is compiled."""

import io
import itertools
from datetime import timedelta

from compiler.spec import Extensions, Hardware, parse_spec
from compiler.target import resolve_target
from workers.needs import Offer
from workers.records import Leases, Outcome, backlog
from workers.service import Submission
from workers.store import measure

HOUR = timedelta(hours=1)

_numbers = itertools.count()


def offer(*backends, build="build", cpu="x86-64-v3", devices=()):
    def reports(*names):
        return [{"name": name, "package": name, "version": "1", "available": True, "attrs": {}} for name in names]

    attrs = resolve_target(cpu).attrs
    return Offer(
        build=build,
        extensions=Extensions(backends=reports(*backends), devices=reports("cuda", "opencl"), intrinsics=[]),
        hardware=Hardware(cpu=cpu, cpus=1, arch=attrs.arch, features=attrs.features, libc="glibc", devices=devices),
    )


def leases_of(service, term=HOUR, wait=HOUR):
    return Leases(service.database, term, max_attempts=2, wait=wait)


def claim(service, *backends, build="build", cpu="x86-64-v3", **options):
    """Claims what a worker would, if the queues had a task for each job."""
    leases, own = leases_of(service, **options), offer(*backends, build=build, cpu=cpu)
    waiting, _ = leases.lanes_for(own)
    with service.database.transaction() as session:
        ids = [id for lane in waiting for id in backlog.jobs_in(session, lane)]
    return next(filter(None, (leases.claim(id, "worker", own) for id in ids)), None)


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
