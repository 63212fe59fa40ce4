"""The job database, and its transactions."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import datetime
from pathlib import Path

from sqlalchemy import Delete, Update, exc, false, func, select, update
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.orm import Session, sessionmaker

from workers.records.engines import TURN_SECONDS, service_engine
from workers.records.reserve import Reserve
from workers.records.schema import migrate
from workers.records.tables import Base, Tenant, UtcDateTime, now

# The drivers raise these when the database is down, busy, full or read-only, as opposed to being misused.
OUTAGES = (exc.OperationalError, exc.InterfaceError, exc.InternalError, exc.TimeoutError)


class Database:
    def __init__(self, url: str) -> None:
        self.engine = service_engine(url)
        is_local = self.engine.dialect.name == "sqlite"
        self.reserve = Reserve(Path(f"{self.engine.url.database}.reserve") if is_local else None)
        self._sessions = sessionmaker(self.engine, expire_on_commit=False)
        self._turns: dict[str, threading.Semaphore] = {}
        # SQLite needs space to open its log, and a service must start on a full disk for jobs to be deleted.
        with self.reserve.lent():
            migrate(url)
            with self.transaction() as session:
                session.execute(select(Tenant.name).limit(1))

    def transaction(self) -> AbstractContextManager[Session]:
        """Commits at the end of the block. Rows that it loaded stay readable afterwards."""
        return self._sessions.begin()

    @contextmanager
    def locking(self, tenant: str) -> Iterator[tuple[Session, Tenant]]:
        """Opens a transaction that holds the tenant's lock, which guards the states of the tenant's jobs and files."""
        with self._turn(tenant), self.transaction() as session:
            row = insert(session, Tenant).values(name=tenant)
            session.execute(row.on_conflict_do_update(index_elements=[Tenant.name], set_={"name": tenant}))
            yield session, session.get_one(Tenant, tenant)

    def check(self) -> None:
        """Raises unless the database takes writes. It changes no row."""
        with self.transaction() as session:
            changed(session, update(Tenant).where(false()).values(served_at=None))

    @contextmanager
    def _turn(self, tenant: str) -> Iterator[None]:
        """Threads that want the same lock queue here, without a connection, so that they leave the pool to the rest."""
        # SQLite has one lock for all tenants, and its waiters only poll. PostgreSQL hands a lock on at once, so a
        # few threads wait there with their transactions begun.
        lock, threads = ("", 1) if self.engine.dialect.name == "sqlite" else (tenant, 3)
        turn = self._turns.setdefault(lock, threading.Semaphore(threads))
        if not turn.acquire(timeout=TURN_SECONDS):
            raise exc.TimeoutError(f"The tenant {tenant!r} has been locked for {TURN_SECONDS} seconds.")
        try:
            yield
        finally:
            turn.release()


def clock(session: Session) -> datetime:
    """Returns the time that all processes agree on: the server's, or with SQLite that of the one machine."""
    if session.get_bind().dialect.name == "sqlite":
        return now()
    return session.scalars(select(func.clock_timestamp(type_=UtcDateTime))).one()


def insert(session: Session, table: type[Base]) -> sqlite.Insert | postgresql.Insert:
    """An INSERT that can say ON CONFLICT."""
    return sqlite.insert(table) if session.get_bind().dialect.name == "sqlite" else postgresql.insert(table)


def changed(session: Session, statement: Update | Delete) -> int:
    """Runs the statement, and counts the rows that it matched. SQLite before 3.35 has no RETURNING."""
    session.flush()
    return session.connection().execute(statement).rowcount
