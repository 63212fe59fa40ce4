"""How long jobs and unused files are kept, when the workers' settings may differ.

Every worker states its settings again and again, and the longest that has been stated lately applies to all. So a
worker whose variable is missing or too small removes nothing that another would keep.
"""

from collections.abc import Mapping
from datetime import datetime, timedelta

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from workers.records.database import Database, clock, insert
from workers.records.tables import Retention

JOBS, FILES = "jobs", "files"

# A setting still counts for this many leases after its worker has stopped, which is time enough for a restart.
_TERM_IN_LEASES = 10


def agree(database: Database, seconds: Mapping[str, float], lease: timedelta) -> dict[str, float]:
    """States a worker's settings by their subject, and returns those that apply."""
    with database.reserve.lent(), database.transaction() as session:
        now = clock(session)
        until = now + _TERM_IN_LEASES * lease
        # Time in which no worker ran uses up no term. After an outage, the first to start must not decide alone.
        latest = session.scalar(select(func.max(Retention.counts_until)))
        if latest is not None and until - latest > lease:
            for row in session.scalars(select(Retention)).all():
                row.counts_until += until - latest
        for subject, own in sorted(seconds.items()):
            stated = insert(session, Retention).values(subject=subject, seconds=own, counts_until=until)
            key = [Retention.subject, Retention.seconds]
            session.execute(stated.on_conflict_do_update(index_elements=key, set_={"counts_until": until}))
        return {subject: longest(session, subject, own, now) for subject, own in seconds.items()}


def longest(session: Session, subject: str, own: float, now: datetime) -> float:
    """The longest of the caller's own setting and those of the workers."""
    stated = select(Retention.seconds).where(Retention.subject == subject, Retention.counts_until > now)
    return max([own, *session.scalars(stated)])
