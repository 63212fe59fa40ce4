"""Prometheus metrics. All are read from the database, so every API process reports those of the whole service."""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString
from sqlalchemy import func, select
from sqlalchemy.orm import Session

from workers.records import Caller, Database, fleet, tallies
from workers.records.database import clock
from workers.records.tables import Job, Tally, Tenant, Webhook
from workers.status import Status


@dataclass(frozen=True, eq=False)
class Metrics(Collector):
    """Collects the metrics that `caller` may see: every tenant's for an operator, and otherwise its own."""

    database: Database
    caller: Caller

    def collect(self) -> Iterator[Metric]:
        with self.database.transaction() as session:
            stored = {self.caller.tenant: 0} | dict(session.execute(select(Tenant.name, Tenant.stored_bytes)).all())
            if not self.caller.is_operator:
                stored = {self.caller.tenant: stored[self.caller.tenant]}
            return iter([*_gauges(session, stored), *_counters(session, list(stored))])


def _gauges(session: Session, stored: dict[str, int]) -> Iterator[Metric]:
    def gauge(name: str, meaning: str, values: dict[str, float] | dict[str, int]) -> Metric:
        family = GaugeMetricFamily(name, meaning, labels=["tenant"])
        for tenant in sorted(stored):
            family.add_metric([tenant], values.get(tenant, 0))
        return family

    jobs = select(Job.tenant, func.count()).group_by(Job.tenant)
    queued, running = (
        dict(session.execute(jobs.where(Job.status == it)).all()) for it in (Status.QUEUED, Status.RUNNING)
    )
    oldest = select(Job.tenant, func.min(Job.created_at)).where(Job.status == Status.QUEUED).group_by(Job.tenant)
    now = clock(session)
    ages = {tenant: max(0.0, (now - since).total_seconds()) for tenant, since in session.execute(oldest)}
    owed = dict(session.execute(jobs.join(Webhook).where(Webhook.due_at.is_not(None))).all())

    yield gauge("kiln_queue_depth", "Jobs that are queued.", queued)
    yield gauge("kiln_oldest_queued_job_age_seconds", "The age of the oldest queued job, or 0.", ages)
    yield gauge("kiln_running_jobs", "Jobs that are being compiled.", running)
    yield gauge("kiln_stored_bytes", "Uploads and artifacts, as the quota counts them.", stored)
    yield gauge("kiln_pending_webhooks", "Webhooks of ended jobs that are still to be delivered.", owed)
    yield GaugeMetricFamily("kiln_workers", "Workers that take jobs.", len(fleet.offers(session)))


def _counters(session: Session, tenants: list[str]) -> Iterator[Metric]:
    counts: dict[str, dict[tuple[str, ...], float]] = defaultdict(dict)
    for row in session.scalars(select(Tally).where(Tally.tenant.in_(tenants)).order_by(Tally.tenant, Tally.labels)):
        counts[row.name][row.tenant, *json.loads(row.labels)] = row.value

    for name, tally, meaning, labels in (
        ("kiln_jobs_ended", tallies.ENDED, "Jobs that have ended.", ["tenant", "status", "code", "cached"]),
        ("kiln_jobs_retried", tallies.RETRIED, "Attempts that were lost, with their job queued again.", ["tenant"]),
    ):
        counter = CounterMetricFamily(name, meaning, labels=labels)
        for key, value in counts[tally].items():
            counter.add_metric(key, value)
        yield counter

    stages = HistogramMetricFamily(
        "kiln_stage_seconds", "The time that jobs spent in a stage.", labels=["tenant", "stage"]
    )
    for key, total in counts[tallies.STAGE_SECONDS].items():
        below = accumulate(counts[tallies.STAGE_BUCKET].get((*key, str(bound)), 0) for bound in tallies.BUCKETS)
        stages.add_metric(key, list(zip(map(floatToGoString, tallies.BUCKETS), below)), total)
    yield stages
