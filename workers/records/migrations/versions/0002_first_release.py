"""The schema of the first release. Its databases are at this revision, so the numbering starts here."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = None

_TIME = sa.DateTime(timezone=True)


def upgrade() -> None:
    _create_job_tables()
    _create_service_tables()


def _create_job_tables() -> None:
    op.create_table(
        "jobs",
        sa.Column("id", sa.String(32), nullable=False),
        sa.Column("tenant", sa.String(64), nullable=False),
        sa.Column("status", sa.String(16), nullable=False),
        sa.Column("stage", sa.Text),
        sa.Column("progress", sa.Double, nullable=False),
        sa.Column("attempts", sa.Integer, nullable=False),
        sa.Column("worker", sa.Text),
        sa.Column("lease_expires_at", _TIME),
        sa.Column("created_at", _TIME, nullable=False),
        sa.Column("started_at", _TIME),
        sa.Column("finished_at", _TIME),
        sa.Column("spec", sa.JSON, nullable=False),
        sa.Column("error", sa.JSON),
        sa.Column("verification", sa.JSON),
        sa.Column("request", sa.String(64)),
        sa.Column("build", sa.String(64)),
        sa.Column("cached", sa.Boolean, nullable=False, server_default=sa.false()),
        sa.Column("needs", sa.Text, nullable=False, server_default="[]"),
        sa.Column("idempotency_key", sa.Text),
        sa.PrimaryKeyConstraint("id", name="pk_jobs"),
        sa.Index("ix_jobs_tenant_created_at_id", "tenant", "created_at", "id"),
        sa.Index("ix_jobs_tenant_status_created_at_id", "tenant", "status", "created_at", "id"),
        sa.Index("ix_jobs_status_created_at", "status", "created_at"),
        sa.Index("ix_jobs_tenant_request_status_build", "tenant", "request", "status", "build"),
        sa.Index("ix_jobs_tenant_idempotency_key", "tenant", "idempotency_key", unique=True),
        sa.Index("ix_jobs_finished_at", "finished_at"),
    )
    op.create_table(
        "job_files",
        _job_id("fk_job_files_job_id"),
        sa.Column("role", sa.String(16), nullable=False),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("sha256", sa.String(64), nullable=False),
        sa.Column("size", sa.BigInteger, nullable=False),
        sa.PrimaryKeyConstraint("job_id", "role", "name", name="pk_job_files"),
        sa.Index("ix_job_files_sha256", "sha256"),
    )
    op.create_table(
        "job_labels",
        _job_id("fk_job_labels_job_id"),
        sa.Column("key", sa.Text, nullable=False),
        sa.Column("value", sa.Text, nullable=False),
        sa.Column("tenant", sa.String(64), nullable=False),
        sa.Column("created_at", _TIME, nullable=False),
        sa.PrimaryKeyConstraint("job_id", "key", name="pk_job_labels"),
        sa.Index("ix_job_labels_tenant_key_created_at_job_id", "tenant", "key", "created_at", "job_id"),
        sa.Index("ix_job_labels_tenant_key_value_created_at_job_id", "tenant", "key", "value", "created_at", "job_id"),
    )
    op.create_table(
        "job_logs",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), nullable=False),
        _job_id("fk_job_logs_job_id"),
        sa.Column("attempt", sa.Integer, nullable=False),
        sa.Column("at", _TIME, nullable=False),
        sa.Column("level", sa.String(16), nullable=False),
        sa.Column("message", sa.Text, nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_job_logs"),
        sa.Index("ix_job_logs_job_id_id", "job_id", "id"),
    )
    op.create_table(
        "job_webhooks",
        _job_id("fk_job_webhooks_job_id"),
        sa.Column("url", sa.Text, nullable=False),
        sa.Column("status", sa.String(16), nullable=False),
        sa.Column("attempts", sa.Integer, nullable=False),
        sa.Column("due_at", _TIME),
        sa.PrimaryKeyConstraint("job_id", name="pk_job_webhooks"),
        sa.Index("ix_job_webhooks_due_at", "due_at"),
    )


def _create_service_tables() -> None:
    op.create_table(
        "tenants",
        sa.Column("name", sa.String(64), nullable=False),
        sa.Column("stored_bytes", sa.BigInteger, nullable=False),
        sa.Column("served_at", _TIME),
        sa.Column("webhook_secret", sa.Text),
        sa.PrimaryKeyConstraint("name", name="pk_tenants"),
    )
    op.create_table(
        "tokens",
        sa.Column("id", sa.String(16), nullable=False),
        sa.Column("sha256", sa.String(64), nullable=False),
        sa.Column("tenant", sa.String(64), nullable=False),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("is_operator", sa.Boolean, nullable=False),
        sa.Column("created_at", _TIME, nullable=False),
        sa.Column("revoked_at", _TIME),
        sa.PrimaryKeyConstraint("id", name="pk_tokens"),
        sa.Index("ix_tokens_sha256", "sha256", unique=True),
    )
    op.create_table(
        "files",
        sa.Column("tenant", sa.String(64), nullable=False),
        sa.Column("sha256", sa.String(64), nullable=False),
        sa.Column("size", sa.BigInteger, nullable=False),
        sa.Column("is_awaited", sa.Boolean, nullable=False),
        sa.Column("due_at", _TIME),
        sa.Column("removing_until", _TIME),
        sa.PrimaryKeyConstraint("tenant", "sha256", name="pk_files"),
        sa.Index("ix_files_due_at", "due_at"),
    )
    op.create_table(
        "workers",
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("build", sa.String(64), nullable=False),
        sa.Column("extensions", sa.JSON, nullable=False),
        sa.Column("alive_until", _TIME, nullable=False),
        sa.PrimaryKeyConstraint("name", name="pk_workers"),
    )
    op.create_table(
        "tallies",
        sa.Column("tenant", sa.String(64), nullable=False),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("labels", sa.Text, nullable=False),
        sa.Column("value", sa.Double, nullable=False),
        sa.PrimaryKeyConstraint("tenant", "name", "labels", name="pk_tallies"),
    )


def _job_id(constraint: str) -> sa.Column[str]:
    reference = sa.ForeignKey("jobs.id", name=constraint, ondelete="CASCADE")
    return sa.Column("job_id", sa.String(32), reference, nullable=False)
