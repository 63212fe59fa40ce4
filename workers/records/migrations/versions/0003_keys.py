"""Keys for stored files, the queue of removals, each worker's retention and sandbox, and replaced webhook secrets.

Every job now has a `request`, and no longer names its worker.
"""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.create_table(
        "removals",
        sa.Column("key", sa.Text, nullable=False),
        sa.Column("tenant", sa.String(64), nullable=False),
        sa.Column("size", sa.BigInteger, nullable=False),
        sa.PrimaryKeyConstraint("key", name="pk_removals"),
    )
    op.create_table(
        "retentions",
        sa.Column("subject", sa.Text, nullable=False),
        sa.Column("seconds", sa.Double, nullable=False),
        sa.Column("counts_until", sa.DateTime(timezone=True), nullable=False),
        sa.PrimaryKeyConstraint("subject", "seconds", name="pk_retentions"),
    )
    op.add_column("tenants", sa.Column("replaced_secrets", sa.JSON))
    op.add_column("workers", sa.Column("sandbox_shortfall", sa.Text))
    _give_files_keys()
    # A job without a digest gets one that equals no other job's, so it never shares a result.
    op.execute("UPDATE jobs SET request = id WHERE request IS NULL")
    with op.batch_alter_table("jobs") as jobs:
        jobs.alter_column("request", nullable=False)
        jobs.drop_column("worker")


def _give_files_keys() -> None:
    """Each file stays where it is in the store, under the key that used to follow from its digest."""
    op.add_column("files", sa.Column("key", sa.Text))
    op.add_column("files", sa.Column("is_written", sa.Boolean, nullable=False, server_default=sa.true()))
    op.execute(
        "UPDATE files SET key = CASE tenant WHEN 'default' THEN '' ELSE 'tenants/' || tenant || '/' END "
        "|| 'sha256/' || substr(sha256, 1, 2) || '/' || sha256"
    )
    being_removed = "FROM files WHERE removing_until IS NOT NULL"
    op.execute(f"INSERT INTO removals (key, tenant, size) SELECT key, tenant, size {being_removed}")
    op.execute(f"DELETE {being_removed}")
    with op.batch_alter_table("files") as files:
        files.alter_column("key", nullable=False)
        files.drop_column("removing_until")
