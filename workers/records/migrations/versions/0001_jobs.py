"""Jobs, with their files, labels and logs."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "jobs",
        sa.Column("id", sa.String(32), nullable=False),
        sa.Column("tenant", sa.String(64), nullable=False),
        sa.Column("status", sa.String(16), nullable=False),
        sa.Column("stage", sa.Text),
        sa.Column("progress", sa.Double, nullable=False),
        sa.Column("attempts", sa.Integer, nullable=False),
        sa.Column("worker", sa.Text),
        sa.Column("lease_expires_at", sa.DateTime(timezone=True)),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("started_at", sa.DateTime(timezone=True)),
        sa.Column("finished_at", sa.DateTime(timezone=True)),
        sa.Column("spec", sa.JSON, nullable=False),
        sa.Column("error", sa.JSON),
        sa.Column("verification", sa.JSON),
        sa.PrimaryKeyConstraint("id", name="pk_jobs"),
        sa.Index("ix_jobs_tenant_created_at_id", "tenant", "created_at", "id"),
        sa.Index("ix_jobs_tenant_status_created_at_id", "tenant", "status", "created_at", "id"),
        sa.Index("ix_jobs_status_created_at", "status", "created_at"),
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
        sa.PrimaryKeyConstraint("job_id", "key", name="pk_job_labels"),
        sa.Index("ix_job_labels_key_value", "key", "value"),
    )
    op.create_table(
        "job_logs",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), nullable=False),
        _job_id("fk_job_logs_job_id"),
        sa.Column("attempt", sa.Integer, nullable=False),
        sa.Column("at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("level", sa.String(16), nullable=False),
        sa.Column("message", sa.Text, nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_job_logs"),
        sa.Index("ix_job_logs_job_id_id", "job_id", "id"),
    )


def _job_id(constraint: str) -> sa.Column[str]:
    reference = sa.ForeignKey("jobs.id", name=constraint, ondelete="CASCADE")
    return sa.Column("job_id", sa.String(32), reference, nullable=False)
