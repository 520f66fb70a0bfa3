"""GitHub and GitHub Enterprise."""

from collections.abc import Callable, Mapping

from gradcost.bot.forges import fields
from gradcost.bot.forges.api import Access, Api
from gradcost.bot.forges.errors import ForgeError
from gradcost.bot.forges.fields import text
from gradcost.bot.forges.forge import Forge
from gradcost.bot.forges.github_event import read_event
from gradcost.bot.forges.thread import Routes

_PUBLIC_SERVER = "https://github.com"
_PUBLIC_API = "https://api.github.com"
_WORKFLOW_AUTHOR = "github-actions[bot]"
_HOW_TO_WRITE = (
    "To comment, the job needs a token with `pull-requests: write`. A fork's never has it: "
    "save the result with --save, and post it with `gradcost comment` from a workflow_run workflow."
)
# GitHub drops a step's whole summary once it is larger.
_SUMMARY_BYTES = 1024 * 1024
_CUT = b"\n\nThe rest does not fit in a step's summary.\n"


class GitHub(Forge):
    def __init__(self, environment: Mapping[str, str], sleep: Callable[[float], None]) -> None:
        self.event = read_event(environment)
        self.repository = environment["GITHUB_REPOSITORY"]
        self._server = (environment.get("GITHUB_SERVER_URL") or _PUBLIC_SERVER).rstrip("/")
        self._summary_path = environment.get("GITHUB_STEP_SUMMARY")
        self._access = _access(environment, self._server)
        self._sleep = sleep

    def files_url(self, commit: str) -> str:
        return f"{self._server}/{self.repository}/blob/{commit}"

    def write_summary(self, body: str) -> None:
        if not (path := self._summary_path):
            return
        try:
            with open(path, "ab") as file:
                # Without a blank line, Markdown would join this to what is there.
                gap = "\n\n" if file.tell() else ""
                content = f"{gap}{body.rstrip()}\n".encode(errors="replace")
                file.write(_fitted(content, _SUMMARY_BYTES - file.tell()))
        except OSError as error:
            raise ForgeError(
                f"The summary cannot be written to {path} ({error.strerror}). "
                "Point GITHUB_STEP_SUMMARY at a writable file, or unset it."
            ) from None

    def _routes(self, api: Api) -> Routes | None:
        if (number := self.event.number or self._find_request(api)) is None:
            return None
        return Routes(
            request=f"repos/{self.repository}/pulls/{number}",
            comments=f"repos/{self.repository}/issues/{number}/comments",
            comment=f"repos/{self.repository}/issues/comments",
            edit_method="PATCH",
        )

    def _find_request(self, api: Api) -> int | None:
        """The commit alone would not do: anyone can push another's commit to a fork."""
        source, branch = self.event.head_repository or "", self.event.branch
        query = {"head": f"{source.partition('/')[0]}:{branch}"} if branch else {}
        moved_on = None
        for request in api.pages(f"repos/{self.repository}/pulls", state="open", **query):
            if text(request, "head", "repo", "full_name") != source:
                continue
            if text(request, "head", "sha") == self.event.head_commit:
                return fields.number(request, "number")
            if branch and text(request, "head", "ref") == branch:
                moved_on = fields.number(request, "number")
        return moved_on

    def _identify(self, api: Api) -> Callable[[str | None], bool]:
        login = text(api.read("user"), "login") or self._app_login(api) or _WORKFLOW_AUTHOR
        return lambda author: author == login

    def _app_login(self, api: Api) -> str | None:
        """An app's token, as a workflow's is, may not read /user but may ask GraphQL."""
        path = "../graphql" if self._access.url.rstrip("/").endswith("/v3") else "graphql"
        question = {"query": "query { viewer { login } }"}
        try:
            answer = api.retries.retry(lambda: api.send("POST", path, question))
        except ForgeError:
            return None
        login = text(answer, "data", "viewer", "login")
        # Without the suffix, the name could be a person's.
        return login and f"{login.removesuffix('[bot]')}[bot]"

    def _is_head(self, commit: str, request: object) -> bool:
        event = self.event
        if event.is_relayed and commit != event.head_commit:
            return False
        head = text(request, "head", "sha") or event.head_commit
        if event.head_commit is None and commit == event.merge_commit:
            # With no event file, a job may know the head only by its merge.
            return text(request, "merge_commit_sha") in (commit, None)
        return head in (commit, None)


def _access(environment: Mapping[str, str], server: str) -> Access:
    variable = "GITHUB_TOKEN"
    if not environment.get(variable, "").strip() and environment.get("GH_TOKEN"):
        variable = "GH_TOKEN"
    token = environment.get(variable, "").strip()
    headers = {"Accept": "application/vnd.github+json"}
    # An enterprise's token must not go to the public API for want of a variable.
    usual_url = _PUBLIC_API if server == _PUBLIC_SERVER else f"{server}/api/v3"
    return Access(
        platform="GitHub",
        url=environment.get("GITHUB_API_URL") or usual_url,
        url_variable="GITHUB_API_URL",
        token=token,
        token_variable=variable,
        headers=headers | ({"Authorization": f"Bearer {token}"} if token else {}),
        how_to_write=_HOW_TO_WRITE,
    )


def _fitted(content: bytes, room_bytes: int) -> bytes:
    if len(content) <= room_bytes:
        return content
    if room_bytes < len(_CUT):
        return b""
    whole_lines, _, _ = content[: room_bytes - len(_CUT)].rpartition(b"\n")
    return whole_lines + _CUT
