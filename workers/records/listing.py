"""A page of jobs. It walks the index of the rarest filter in order, so its time does not grow with the table."""

from collections.abc import Sequence
from datetime import UTC, datetime
from itertools import accumulate

from sqlalchemy import ColumnElement, Select, Text, Tuple, cast, exists, false, func, literal, select, tuple_
from sqlalchemy.orm import Session, aliased

from workers.errors import InvalidRequest
from workers.records.tables import Job, Label, UtcDateTime
from workers.status import Status

_CURSOR_TIME = "%Y%m%dT%H%M%S%f"
_MAX_COUNTED = 1000
_PAGE_BYTES = 2 << 20

_BYTES = sum(func.coalesce(func.length(cast(it, Text)), 0) for it in (Job.spec, Job.error, Job.verification))


def page(
    session: Session, tenant: str, limit: int, cursor: str | None, status: Status | None, labels: Sequence[str]
) -> tuple[list[str], str | None]:
    """Returns the ids of a page of jobs, newest first, and the next cursor. A page of very large jobs ends early."""
    query = select(Job.id, Job.created_at, literal(0) + _BYTES)
    if (first := _rarest(session, tenant, status, labels)) is not None:
        query = query.join(Label).where(Label.tenant == tenant, _matches(Label, first))
        time, id = Label.created_at, Label.job_id
    else:
        query = query.where(Job.tenant == tenant)
        time, id = Job.created_at, Job.id
    if cursor is not None:
        query = query.where(tuple_(time, id) < _position(cursor))
    if status is not None:
        query = query.where(Job.status == status)
    for label in set(labels) - {first}:
        other = aliased(Label)
        query = query.where(exists().where(other.job_id == Job.id, _matches(other, label)))
    rows = session.execute(query.order_by(time.desc(), id.desc()).limit(limit + 1)).all()
    before = accumulate((size for *_, size in rows), initial=0)
    taken = [row for row, size in zip(rows[:limit], before) if size < _PAGE_BYTES]
    # A cursor is a position in the order, not a reference to a row: it stays good when jobs come and go.
    next_cursor = f"{taken[-1].created_at:{_CURSOR_TIME}}-{taken[-1].id}" if len(taken) < len(rows) else None
    return [row.id for row in taken], next_cursor


def _rarest(session: Session, tenant: str, status: Status | None, labels: Sequence[str]) -> str | None:
    """Returns the label that the fewest jobs have, or None if fewer have the status. Counts stop at `_MAX_COUNTED`."""
    walks: dict[str | None, Select[str]] = {}
    if status is not None:
        jobs = select(Job.id).where(Job.tenant == tenant, Job.status == status)
        walks[None] = jobs.order_by(Job.created_at.desc())
    for label in labels:
        labelled = select(Label.job_id).where(Label.tenant == tenant, _matches(Label, label))
        walks[label] = labelled.order_by(Label.created_at.desc())

    def length(key: str | None) -> int:
        return session.scalars(select(func.count()).select_from(walks[key].limit(_MAX_COUNTED).subquery())).one()

    return min(walks, key=length) if len(walks) > 1 else next(iter(walks), None)


def _matches(row: type[Label], label: str) -> ColumnElement[bool]:
    if "\0" in label:  # No label has a NUL, and PostgreSQL would raise instead of comparing.
        return false()
    key, equals, value = label.partition("=")
    return (row.key == key) & (row.value == value) if equals else row.key == key


def _position(cursor: str) -> Tuple:
    try:
        time, id = cursor.split("-")
        when = datetime.strptime(time, _CURSOR_TIME).replace(tzinfo=UTC)
        return tuple_(literal(when, UtcDateTime), literal(bytes.fromhex(id).hex()))
    except ValueError:
        raise InvalidRequest(f"The cursor {cursor!r} is not valid. Pass a page's `next_cursor` as it is.") from None
