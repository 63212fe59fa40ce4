"""Each worker's hardware, each webhook's path prefix, and a job's needs as an object."""

import json

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"

_FIELDS = {"backend": "backends", "kind of device": "device_kinds"}


def upgrade() -> None:
    op.execute("DELETE FROM workers")  # Each announces itself again when it starts.
    with op.batch_alter_table("workers") as workers:
        workers.add_column(sa.Column("hardware", sa.JSON))
        workers.alter_column("hardware", nullable=False)
    op.add_column("job_webhooks", sa.Column("prefix", sa.Text, nullable=False, server_default=""))
    _rewrite_needs()


def _rewrite_needs() -> None:
    """They were a list of pairs. A job that is queued goes on needing only what it did, and so no hardware."""
    jobs, connection = sa.table("jobs", sa.column("needs")), op.get_bind()
    for old in connection.scalars(sa.select(jobs.c.needs).distinct()).all():
        lists = {field: [name for own, name in json.loads(old) if own == kind] for kind, field in _FIELDS.items()}
        new = json.dumps({field: names for field, names in lists.items() if names}, separators=(",", ":"))
        connection.execute(sa.update(jobs).where(jobs.c.needs == old).values(needs=new))
    with op.batch_alter_table("jobs") as table:
        table.alter_column("needs", server_default=None)
