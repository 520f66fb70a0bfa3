"""Read what a GitHub Actions job is about from its event and its variables."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from gradcost.bot.forges import fields
from gradcost.bot.forges.fields import commit, text
from gradcost.bot.forges.forge import Event


def read_event(environment: Mapping[str, str]) -> Event:
    variables = dict(environment)
    payload = None
    with suppress(KeyError, OSError, ValueError):
        payload = json.loads(Path(variables["GITHUB_EVENT_PATH"]).read_bytes())
    if run := fields.field(payload, "workflow_run"):
        return _workflow_run(run, fields.number(payload, "repository", "id"))
    return _pull_request(payload, variables) or _push(payload, variables)


def _pull_request(payload: object, variables: dict[str, str]) -> Event | None:
    request = fields.field(payload, "pull_request")
    ref = re.fullmatch(r"refs/pull/(\d+)/(merge|head)", variables.get("GITHUB_REF", ""))
    number = fields.number(request, "number") or (int(ref[1]) if ref else None)
    if number is None:
        return None
    checked_out = commit(variables, "GITHUB_SHA")
    head = commit(request, "head", "sha") or (checked_out if ref and ref[2] == "head" else None)
    # Under pull_request_target, and once the request is merged, the job is on the base branch.
    on_merge = ref[2] == "merge" if ref else not variables.get("GITHUB_REF")
    on_merge &= variables.get("GITHUB_EVENT_NAME") != "pull_request_target"
    return Event(
        number=number,
        branch=text(request, "head", "ref") or text(variables, "GITHUB_HEAD_REF"),
        head_commit=head,
        merge_commit=checked_out if on_merge and checked_out != head else None,
        base_branch=text(request, "base", "ref") or text(variables, "GITHUB_BASE_REF"),
        base_commit=commit(request, "base", "sha"),
        labels=fields.label_names(request),
    )


def _push(payload: object, variables: dict[str, str]) -> Event:
    return Event(
        branch=_branch(text(variables, "GITHUB_REF")),
        head_commit=commit(variables, "GITHUB_SHA"),
        base_branch=_branch(text(payload, "merge_group", "base_ref")),
        base_commit=commit(payload, "before") or commit(payload, "merge_group", "base_sha"),
    )


def _workflow_run(run: object, repository_id: int | None) -> Event:
    of_request = (text(run, "event") or "pull_request").startswith("pull_request")
    # The list can also hold requests from this branch to other repositories.
    named = (
        request
        for request in fields.items(run, "pull_requests")
        if fields.number(request, "base", "repo", "id") in (repository_id, None)
    )
    source = fields.number(run, "head_repository", "id")
    from_fork = None not in (source, repository_id) and source != repository_id
    request = next(named, None) if of_request and not from_fork else None
    return Event(
        number=fields.number(request, "number"),
        branch=text(run, "head_branch"),
        head_commit=commit(run, "head_sha"),
        base_branch=text(request, "base", "ref"),
        base_commit=commit(request, "base", "sha"),
        is_relayed=True,
        head_repository=text(run, "head_repository", "full_name") if of_request else None,
    )


def _branch(ref: str | None) -> str | None:
    return ref.removeprefix("refs/heads/") if ref and ref.startswith("refs/heads/") else None
