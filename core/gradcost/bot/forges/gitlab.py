"""GitLab, where a pull request is a merge request and a comment is a note."""

import re
from collections.abc import Callable, Mapping
from urllib.parse import quote

from gradcost.bot.forges import fields
from gradcost.bot.forges.api import Access, Api
from gradcost.bot.forges.fields import text
from gradcost.bot.forges.forge import Event, Forge
from gradcost.bot.forges.thread import Routes

_TOKEN_AUTHOR = re.compile(r"(project|group)_\d+_bot")
_HOW_TO_WRITE = (
    "CI_JOB_TOKEN cannot write notes. Put an access token with the `api` scope and at least the "
    "Reporter role in GITLAB_TOKEN, as a variable that is masked but not protected."
)


class GitLab(Forge):
    def __init__(self, environment: Mapping[str, str], sleep: Callable[[float], None]) -> None:
        def first(*names: str) -> str | None:
            return next(filter(None, (environment.get(f"CI_{name}") for name in names)), None)

        # A fork's pipeline runs in the fork, but the request belongs to its target.
        self.repository = first("MERGE_REQUEST_PROJECT_PATH", "PROJECT_PATH") or ""
        self._project = first("MERGE_REQUEST_PROJECT_ID", "PROJECT_ID") or self.repository
        # The source's commit is set only where the job runs on a merge of it.
        head = first("MERGE_REQUEST_SOURCE_BRANCH_SHA", "COMMIT_SHA")
        checked_out = first("COMMIT_SHA")
        self.event = Event(
            number=fields.number(first("MERGE_REQUEST_IID")),
            branch=first("MERGE_REQUEST_SOURCE_BRANCH_NAME", "COMMIT_BRANCH"),
            head_commit=head,
            merge_commit=checked_out if checked_out != head else None,
            base_branch=first("MERGE_REQUEST_TARGET_BRANCH_NAME"),
            base_commit=fields.commit(first("MERGE_REQUEST_DIFF_BASE_SHA", "COMMIT_BEFORE_SHA")),
            labels=list(filter(None, (first("MERGE_REQUEST_LABELS") or "").split(","))),
        )
        api_url = (first("API_V4_URL") or "").rstrip("/")
        server = (first("SERVER_URL") or api_url.removesuffix("/api/v4")).rstrip("/")
        self._project_url = (
            first("MERGE_REQUEST_PROJECT_URL", "PROJECT_URL") or f"{server}/{self.repository}"
        )
        self._access = _access(environment, api_url or f"{server}/api/v4")
        self._sleep = sleep

    def files_url(self, commit: str) -> str:
        return f"{self._project_url}/-/blob/{commit}"

    def write_summary(self, body: str) -> None:
        """A job's page has no summary."""

    def _harmless(self, body: str) -> str:
        # A line such as "/merge" would be run as a quick action, with the token's rights.
        return re.sub(r"(?m)^/", " /", body.replace("\r", ""))

    def _routes(self, api: Api) -> Routes:
        request = f"projects/{quote(self._project, safe='')}/merge_requests/{self.event.number}"
        notes = f"{request}/notes"
        return Routes(request=request, comments=notes, comment=notes, edit_method="PUT")

    def _identify(self, api: Api) -> Callable[[str | None], bool]:
        if username := text(api.read("user"), "username"):
            return lambda author: author == username
        # The likeliest author is then the user that GitLab makes for an access token.
        return lambda author: bool(_TOKEN_AUTHOR.match(author or ""))

    def _is_head(self, commit: str, request: object) -> bool:
        return (text(request, "sha") or self.event.head_commit) in (commit, None)


def _access(environment: Mapping[str, str], url: str) -> Access:
    token = environment.get("GITLAB_TOKEN", "").strip()
    return Access(
        platform="GitLab",
        url=url,
        url_variable="CI_API_V4_URL",
        token=token,
        token_variable="GITLAB_TOKEN",
        headers={"PRIVATE-TOKEN": token} if token else {},
        how_to_write=_HOW_TO_WRITE,
    )
