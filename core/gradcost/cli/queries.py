"""`gradcost jobs`, `show`, `history`, `cancel` and `delete`."""

import sys
from argparse import Namespace
from collections.abc import Callable
from typing import Any

import httpx

from gradcost.cli.files import check_writable
from gradcost.cli.result import show_fit, show_result
from gradcost.client import Client
from gradcost.errors import SettingError
from gradcost.report.html.standalone import standalone_page
from gradcost.report.listings import functions_text, history_text, job_line, jobs_text, upload_line
from gradcost.schema.answers import History
from gradcost.schema.job import Job

_OF_JOBS = ("name", "search", "model", "status", "strategy", "device", "label", "sort", "order")
_OF_FUNCTIONS = ("phase", "module", "search", "group", "sort", "limit")
_OF_HISTORY = ("name", "repository", "branch", "default_branch", "module", "function", "source")
_LARGEST_PAGE = 500


def jobs(options: Namespace) -> None:
    query = _given(options, *_OF_JOBS, "text", "owner", "sweep", "limit", "cursor")
    _print(options, "/v1/jobs", query, lambda page: jobs_text([Job(**j) for j in page["items"]]))


def history(options: Namespace) -> None:
    query = _given(options, *_OF_HISTORY, "limit", "cursor")
    _print(options, "/v1/history", query, lambda page: history_text(History(**page)))


def show(options: Namespace) -> int:
    check_writable("--html", options.html)
    query = _given(options, *_OF_FUNCTIONS)
    wants_functions = options.functions or options.csv or bool(query)
    if options.log and (wants_functions or options.json):
        raise SettingError("--log prints plain text and nothing else. Leave out the other flags.")
    with Client(options.url) as client:
        handle = client.job(options.job)
        job = handle.state()
        if options.html:
            page = standalone_page(handle.profile(), job.error, handle.log(), job.uploaded)
            options.html.write_text(page, encoding="utf-8", errors="replace")
        if options.log:
            print(handle.log(), end="")
            return 0
        if not wants_functions:
            return _show_outcome(client, job, options.json)
    is_text = not (options.json or options.csv)
    query = {"sort": "self_at_peak_bytes", **({"limit": 20} if is_text else {}), **query}
    path = f"/v1/jobs/{job.id}/functions"
    _print(options, path, query, lambda page: functions_text(page["items"], options.group))
    return 0


def _show_outcome(client: Client, job: Job, as_json: bool) -> int:
    if job.uploaded:
        print(upload_line(job), file=sys.stderr if as_json else sys.stdout)
    if job.peak_bytes is not None:
        return show_result(client.job(job.id).profile(), job.error, as_json)
    if job.kind == "fit" and job.status == "succeeded":
        return show_fit(client.fit_of(job.id).wait(), as_json)
    if job.error:
        print(job.error.traceback or "", end="", file=sys.stderr)
        raise job.error.as_error()
    print(job.model_dump_json() if as_json else job_line(job))
    return 0


def cancel(options: Namespace) -> None:
    with Client(options.url) as client:
        for job_id in options.jobs:
            print(job_line(client.job(job_id).cancel()))


def delete(options: Namespace) -> None:
    with Client(options.url) as client:
        for job_id in options.jobs:
            client.job(job_id).delete()
            print(f"Job {job_id} is deleted.")


def _given(options: Namespace, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(options, name, None)) is not None}


def _print(
    options: Namespace, path: str, query: dict[str, Any], text: Callable[[Any], str]
) -> None:
    with Client(options.url) as client:
        if options.csv:
            following = _print_csv(client, path, query)
        else:
            reply = client.request("GET", path, params=query)
            print(reply.text if options.json else text(reply.json()))
            following = reply.json()["next"]
    if following:
        go_on = f" For the next page, add --cursor {following}" * ("cursor" in options)
        print(f"There are more rows. --csv without --limit prints all.{go_on}", file=sys.stderr)


def _print_csv(client: Client, path: str, query: dict[str, Any]) -> str | None:
    """Every page, unless the query has a limit. Returns the cursor of what is left."""
    asked, is_first = query | {"format": "csv"}, True
    while True:
        reply = client.request("GET", path, params=asked)
        rows = reply.content if is_first else reply.content.partition(b"\n")[2]
        if sys.stdout.isatty():
            print(rows.decode("utf-8-sig"), end="")
        else:
            sys.stdout.buffer.write(rows)
        following = httpx.URL(reply.links.get("next", {}).get("url", "")).params.get("cursor")
        if not following or "limit" in query:
            return str(following) if following else None
        asked, is_first = asked | {"cursor": following, "limit": _LARGEST_PAGE}, False
