"""Sum a module, a function or a source line in each of several jobs."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import sqlalchemy as sa

from gradcost.delta.patterns import modules_in
from gradcost.errors import RequestError
from gradcost.schema.answers import SUMMED, FunctionsInJob
from gradcost.service.store import listing
from gradcost.service.store.database import Database
from gradcost.service.store.functions import Selection
from gradcost.service.store.tables import functions, profiles

Row = dict[str, Any]

# A large model's sites take megabytes.
_JOBS_AT_ONCE = 16


def across_jobs(
    database: Database, among: listing.Filter, wanted: Selection, limit: int, cursor: str | None
) -> tuple[list[FunctionsInJob], str | None]:
    """One row for each job that succeeded, newest first."""
    if among.status not in (None, "succeeded"):
        raise RequestError(
            f"status: is {among.status}, but only jobs that succeeded are summed. Leave this "
            "filter out."
        )
    found, following = listing.page(database, replace(among, status="succeeded"), limit, cursor)
    sums = sums_by_job(database, [job.id for job in found], wanted)
    absent = {"functions": 0, **dict.fromkeys(SUMMED)}
    totals = [
        FunctionsInJob(
            job_id=job.id,
            name=job.name,
            created_at=job.created_at,
            commit=job.spec["labels"].get("commit"),
            estimated=job.estimated,
            **sums.get(job.id, absent),
        )
        for job in found
    ]
    return totals, following


def sums_by_job(database: Database, job_ids: Sequence[str], wanted: Selection) -> dict[str, Row]:
    """A job that has none of it is left out.

    The functions have only what the step allocated. So `at_peak_bytes` comes from the peak's sites,
    which have the weights, buffers and optimizer state too. A site has no phase and is no call.
    """
    sums = {}
    for job_id, modules, sites in _by_module(database, job_ids, wanted):
        if wanted.module:
            classes = dict.fromkeys(site["module"] for site in sites)
            classes |= {row["module"]: row["class_name"] for row in modules}
            chosen = modules_in(wanted.module, classes)
            modules, sites = ([r for r in own if r["module"] in chosen] for own in (modules, sites))
        held = [site["bytes"] for site in sites if wanted.source in (None, site["source"])]
        total = {name: _sum([row[name] for row in modules]) for name in ("functions", *SUMMED)}
        if total["functions"] or held:
            at_peak = sum(held) if _has_sites(wanted) else total["self_at_peak_bytes"]
            sums[job_id] = total | {"functions": total["functions"] or 0, "at_peak_bytes": at_peak}
    return sums


def _has_sites(wanted: Selection) -> bool:
    return wanted.phase is None and wanted.name is None


def _by_module(
    database: Database, job_ids: Sequence[str], wanted: Selection
) -> Iterator[tuple[str, list[Row], list[Row]]]:
    """Each job's sums for every module, and the sites at its peak."""
    is_wanted = sa.and_(sa.true(), *wanted.conditions())
    sums = (
        # Postgres sums integers as decimals.
        sa.cast(sa.func.sum(column).filter(is_wanted), column.type).label(column.name)
        for column in functions.c[SUMMED]
    )
    query = sa.select(
        *functions.c["job_id", "module"],
        sa.func.min(functions.c.name).filter(functions.c.kind == "module").label("class_name"),
        sa.func.count().filter(is_wanted).label("functions"),
        *sums,
    ).group_by(functions.c.job_id, functions.c.module)
    peaks = sa.select(profiles.c.job_id, profiles.c.document["memory", "at_peak_sites"])
    for start in range(0, len(job_ids), _JOBS_AT_ONCE):
        some = job_ids[start : start + _JOBS_AT_ONCE]
        modules = defaultdict(list)
        for row in database.dicts(query.where(functions.c.job_id.in_(some))):
            modules[row["job_id"]].append(row)
        found = (
            database.rows(peaks.where(profiles.c.job_id.in_(some))) if _has_sites(wanted) else ()
        )
        sites = {row[0]: row[1] for row in found}
        yield from ((job_id, modules[job_id], sites.get(job_id, [])) for job_id in some)


def _sum(figures: list[Any]) -> Any:
    """None unless one is known, as SQL's is."""
    known = [figure for figure in figures if figure is not None]
    return sum(known) if known else None
