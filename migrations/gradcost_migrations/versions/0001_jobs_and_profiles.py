"""Jobs, their results, and workers."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    _create_jobs()
    _create_of_job(
        "labels",
        sa.Column("key", sa.Text, primary_key=True),
        sa.Column("value", sa.Text, nullable=False),
    )
    op.create_index("labels_by_value", "labels", ["key", "value"])
    _create_of_job(
        "profiles",
        sa.Column("format", sa.Integer, nullable=False),
        *_bytes("peak_bytes", "resident_bytes", "step_peak_bytes"),
        sa.Column("leak_bytes_per_step", sa.BigInteger),
        sa.Column("step_seconds", sa.Double),
        sa.Column("document", sa.JSON, nullable=False),
    )
    _create_functions()
    _create_of_job("traces", sa.Column("gzipped_json", sa.LargeBinary, nullable=False))
    _create_of_job("logs", sa.Column("text", sa.Text, nullable=False))
    op.create_table(
        "workers",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("devices", sa.JSON, nullable=False),
        sa.Column("allow_code", sa.Boolean, nullable=False),
        sa.Column("lease_ends", sa.Double, nullable=False),
    )


def _create_jobs() -> None:
    op.create_table(
        "jobs",
        sa.Column("number", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        sa.Column("id", sa.Text, nullable=False, unique=True),
        sa.Column("idempotency_key", sa.Text, unique=True),
        *(sa.Column(name, sa.Text, nullable=False) for name in ("name", "strategy", "device")),
        sa.Column("needs_code", sa.Boolean, nullable=False),
        sa.Column("status", sa.Text, nullable=False),
        *(sa.Column(name, sa.Integer, nullable=False) for name in ("attempt", "lost_leases")),
        sa.Column("lease_ends", sa.Double),
        *(sa.Column(name, sa.Text) for name in ("worker", "progress")),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        *(sa.Column(name, sa.DateTime(timezone=True)) for name in ("started_at", "finished_at")),
        *(sa.Column(f"error_{name}", sa.Text) for name in ("kind", "message", "traceback")),
        sa.Column("spec", sa.JSON, nullable=False),
    )
    op.create_index("jobs_by_status", "jobs", ["status", "number"])
    op.create_index("jobs_by_name", "jobs", ["name", "number"])


def _create_functions() -> None:
    _create_of_job(
        "functions",
        sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("parent", sa.Integer),
        sa.Column("depth", sa.Integer, nullable=False),
        *(sa.Column(name, sa.Text, nullable=False) for name in ("kind", "name")),
        *(sa.Column(name, sa.Text) for name in ("module", "source")),
        sa.Column("phase", sa.Text, nullable=False),
        sa.Column("calls", sa.BigInteger, nullable=False),
        *(sa.Column(name, sa.Double) for name in ("seconds", "self_seconds")),
        *_bytes("used_bytes", "self_used_bytes", "acquired_bytes", "self_acquired_bytes"),
        *_bytes("at_peak_bytes", "self_at_peak_bytes"),
    )


def _create_of_job(table: str, *columns: sa.schema.SchemaItem) -> None:
    job = sa.ForeignKey("jobs.id", ondelete="CASCADE")
    op.create_table(table, sa.Column("job_id", sa.Text, job, primary_key=True), *columns)


def _bytes(*names: str) -> list[sa.Column[int]]:
    return [sa.Column(name, sa.BigInteger, nullable=False) for name in names]
