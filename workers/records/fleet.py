"""Tracks the live workers. Each announces itself at intervals, and counts as gone when it stops doing so."""

from dataclasses import dataclass
from datetime import timedelta

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from workers.needs import Offer
from workers.records.database import Database, clock, insert
from workers.records.tables import Presence

_REMEMBERED = timedelta(days=7)


@dataclass(frozen=True)
class Fleet:
    database: Database

    def announce(self, worker: str, offer: Offer, term: timedelta) -> None:
        """Records that the worker is alive for `term`. A term of zero says that it takes no more jobs."""
        with self.database.transaction() as session:
            time = clock(session)
            values = {**offer.model_dump(), "alive_until": time + term}
            row = insert(session, Presence).values(name=worker, **values)
            session.execute(row.on_conflict_do_update(index_elements=[Presence.name], set_=values))

    def forget_the_departed(self) -> None:
        with self.database.transaction() as session:
            session.execute(delete(Presence).where(Presence.alive_until < clock(session) - _REMEMBERED))

    def is_alive_on(self, host: str) -> bool:
        with self.database.transaction() as session:
            here = Presence.name.startswith(f"{host}:", autoescape=True)
            return session.scalar(select(Presence.name).where(here, Presence.alive_until > clock(session))) is not None

    def workers(self) -> dict[str, Offer]:
        """Returns the offers of the workers that are alive, by the workers' names."""
        with self.database.transaction() as session:
            return _workers(session, timedelta())

    def offers(self) -> list[Offer]:
        return list(self.workers().values())


def offers(session: Session, within: timedelta = timedelta()) -> list[Offer]:
    """Returns the offers of the workers that are alive, or that were alive `within` this long."""
    return list(_workers(session, within).values())


def _workers(session: Session, within: timedelta) -> dict[str, Offer]:
    rows = session.scalars(select(Presence).where(Presence.alive_until > clock(session) - within).order_by("name"))
    return {row.name: Offer.model_validate(row, from_attributes=True) for row in rows}
