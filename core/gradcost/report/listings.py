"""What the service's queries give, for a terminal."""

from collections.abc import Mapping, Sequence
from typing import Any

from gradcost.report.changes import signed
from gradcost.report.table import inert, table
from gradcost.report.totals import module_title
from gradcost.schema.answers import GROUP_FIELDS, Grouping, History, Sweep
from gradcost.schema.job import Job
from gradcost.units import format_bytes, format_seconds


def jobs_text(jobs: Sequence[Job]) -> str:
    header = ("Job", "name", "strategy", "status", "peak", "step", "device", "submitted (UTC)")
    rows = [
        (
            job.id,
            job.name,
            job.strategy_title,
            job.status + (f": {job.error.kind}" if job.error else "") + ", uploaded" * job.uploaded,
            bytes_cell(job.peak_bytes, job.estimated),
            seconds_cell(job.step_seconds, job.simulated),
            job.ran_on or job.spec["device"],
            f"{job.created_at:%Y-%m-%d %H:%M}",
        )
        for job in jobs
    ]
    return table(header, "<<<<>><<", rows) or "No job matches."


def job_line(job: Job) -> str:
    return inert(
        f"Job {job.id}, {job.name}: {job.status}" + f", {job.progress}" * bool(job.progress)
    )


def upload_line(job: Job) -> str:
    owner = f" by {job.owner}" if job.owner else ""
    return inert(f"Uploaded{owner} on {job.created_at:%Y-%m-%d}, and not measured by this service.")


def functions_text(rows: Sequence[Mapping[str, Any]], group: Grouping | None) -> str:
    """The figures are the functions' own, without their children's."""
    fields = [GROUP_FIELDS[group]] if group else ["name", "phase", "module", "source"]

    def cells(row: Mapping[str, Any]) -> list[str]:
        texts = {field: row["key" if group else field] for field in fields}
        return [
            *(module_title(text) if f == "module" else text or "-" for f, text in texts.items()),
            f"{row['calls']:,}",
            bytes_cell(row["self_at_peak_bytes"]),
            seconds_cell(row["self_seconds"]),
            bytes_cell(row["self_used_bytes"]),
        ]

    header = (fields[0].capitalize(), *fields[1:], "calls", "at peak", "time", "used")
    text = table(header, "<" * len(fields) + ">>>>", [cells(row) for row in rows])
    return text or "No function matches."


def history_text(history: History) -> str:
    header = ("When (UTC)", "branch", "commit", "peak", "change", "trend", "step", "job")
    parts = []
    for key, environment in history.environments.items():
        rows = [
            (
                f"{point.at:%Y-%m-%d %H:%M}",
                point.branch or "-",
                (point.commit or "-")[:7] + "+" * point.dirty,
                bytes_cell(point.peak_bytes, point.estimated),
                "-" if point.peak_change_bytes is None else signed(point.peak_change_bytes),
                point.trend.replace("_", " "),
                seconds_cell(point.step_seconds, point.simulated),
                point.job_id + " (uploaded)" * point.uploaded,
            )
            for point in history.items
            if point.environment == key
        ]
        title = f"{environment.device} ({environment.device_name}), torch {environment.torch}"
        parts.append(f"Environment {key}: {inert(title)}\n{table(header, '<<<>><><', rows)}")
    return "\n\n".join(parts) or "No job of this name has succeeded."


def sweep_text(sweep: Sweep) -> str:
    header = ("Strategy", "batch", "status", "peak", "step", "samples/s", "", "job")
    rows = [
        (
            item.strategy,
            str(item.batch_size or "-"),
            item.error_kind or item.status,
            bytes_cell(item.peak_bytes, item.estimated),
            seconds_cell(item.step_seconds, item.simulated),
            "~" * item.simulated + f"{speed:,.1f}" if (speed := item.samples_per_second) else "-",
            "*" * item.on_frontier,
            item.job_id,
        )
        for item in sweep.items
    ]
    legend = f"* No other job has both a lower peak and less time for a {sweep.per}."
    return "\n".join([table(header, "<><>>><<", rows), "", legend, *sweep.notes])


def bytes_cell(count: int | None, is_predicted: bool = False) -> str:
    return "-" if count is None else "~" * is_predicted + format_bytes(count)


def seconds_cell(seconds: float | None, is_predicted: bool = False) -> str:
    return "-" if seconds is None else "~" * is_predicted + format_seconds(seconds)
