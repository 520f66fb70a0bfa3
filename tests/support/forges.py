"""GitHub and GitLab, as far as the bot uses them, on a port of 127.0.0.1.

with FakeGitHub(tmp_path, head=sha) as github:
    subprocess.run(["gradcost", "ci", "--comment"], env=outside_ci() | github.environment())
    assert len(github.comments) == 1
"""

import json
import os
import re
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from urllib.parse import parse_qsl, urlencode, urlsplit

HEAD, BASE, MERGE = "a" * 40, "b" * 40, "c" * 40
TOKEN = "made-up-token"
NOT_FOUND = (404, {"message": "Not Found"}, {})


def outside_ci():
    """This process's variables, less those of a real CI job that may be running the tests."""
    theirs = ("GITHUB_", "GH_", "GITLAB_", "CI_")
    return {name: value for name, value in os.environ.items() if not name.startswith(theirs)}


@dataclass
class Comment:
    id: int
    author: str
    body: str
    system: bool = False


@dataclass
class Fault:
    method: str
    path: str
    status: int | str | None
    times: int = 1
    headers: dict = field(default_factory=dict)
    message: str = "Trouble"
    stored: bool = False
    before: Callable[[], object] | None = None


class FakeForge:
    """Tests may set `head`, `labels`, `author`, `read_only` and `minimal` at any time."""

    repository = "acme/models"
    number = 7

    def __init__(self, folder, *, head=HEAD, base=BASE, merge=None, prefix=None):
        self.folder, self.head, self.base, self.merge = folder, head, base, merge
        self.prefix = self.prefix if prefix is None else prefix
        self.comments, self.labels, self.requests = [], [], []
        self.read_only = False
        # Knows comments alone, and answers 404 to all else.
        self.minimal = False
        # What Link headers begin with, if not this server's own address.
        self.link_origin = None
        self._faults, self._ids = [], count(1)
        self._lock = threading.RLock()

    def __enter__(self):
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.forge = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.002,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    @property
    def bodies(self):
        return [comment.body for comment in self.comments]

    @property
    def writes(self):
        """The methods of the requests that tried to change a comment."""
        return [m for m, path in self.requests if m != "GET" and not path.endswith("graphql")]

    def add(self, body, author=None, system=False):
        self.comments.append(Comment(next(self._ids), author or self.author, body, system))
        return self.comments[-1]

    def fail(self, method, status, *, path="comments|notes", **options):
        """Spoil the next matching request. `status` may also be "drop".

        With `stored`, the request takes effect all the same.
        """
        self._faults.append(Fault(method, path, status, **options))

    def before(self, method, action, *, path="comments|notes"):
        """Run `action` just before the next matching request is served."""
        self.fail(method, None, path=path, before=action)

    def serve(self, method, target, headers, payload):
        path, query = urlsplit(target).path, dict(parse_qsl(urlsplit(target).query))
        with self._lock:
            self.requests.append((method, path))
            fault = self._next_fault(method, path)
            if fault and fault.before:
                fault.before()
            if fault is None or fault.status is None or fault.stored:
                answer = self._admit(method, path, query, headers, payload)
        if fault is None or fault.status is None:
            return answer
        if fault.status == "drop":
            return None
        return fault.status, {"message": fault.message}, fault.headers

    def _next_fault(self, method, path):
        for fault in self._faults:
            if fault.times and fault.method == method and re.search(fault.path, path):
                fault.times -= 1
                return fault
        return None

    def _admit(self, method, path, query, headers, payload):
        token = self._token(headers)
        if token != TOKEN and (token or method != "GET"):
            return 401, {"message": "Bad credentials"}, {}
        return self._route(method, path, query, payload)

    def _thread(self, method, path, query, payload, comment_id):
        if method == "GET":
            return self._page([self._shown(comment) for comment in self._listed()], path, query)
        if self.read_only:
            return self.forbidden
        if method != "DELETE" and len(payload["body"]) > self.limit_characters:
            return self.too_long
        if method == "POST" and comment_id is None:
            return 201, self._shown(self.add(payload["body"].rstrip())), {}
        found = [comment for comment in self.comments if str(comment.id) == comment_id]
        if not found or method not in ("DELETE", self.edit_method):
            return NOT_FOUND
        # As on both platforms, a token that may write may change anyone's comment.
        if method == "DELETE":
            self.comments.remove(found[0])
            return 204, None, {}
        found[0].body = payload["body"].rstrip()
        return 200, self._shown(found[0]), {}

    def _page(self, entries, path, query):
        size, page = min(int(query.get("per_page", self.page_size)), 100), int(query.get("page", 1))
        link = f"{self.link_origin or self.url}{path}?{urlencode(query | {'page': page + 1})}"
        headers = {"Link": f'<{link}>; rel="next"'} if page * size < len(entries) else {}
        return 200, entries[(page - 1) * size : page * size], headers


class FakeGitHub(FakeForge):
    """`prefix="/api/v3"` makes it an enterprise's. An `author` without [bot] is a person."""

    prefix, page_size, edit_method, limit_characters = "", 30, "PATCH", 65_536
    author = "github-actions[bot]"
    head_repository = FakeForge.repository
    # Open pull requests that are listed ahead of this one.
    other_requests = ()
    forbidden = (
        403,
        {"message": "Resource not accessible by integration"},
        {"x-ratelimit-remaining": "990", "x-ratelimit-reset": "4000000000"},
    )
    too_long = (
        422,
        {
            "message": "Validation Failed",
            "errors": [{"message": "Body is too long (maximum is 65536 characters)"}],
        },
        {},
    )

    @property
    def summary(self):
        path = self.folder / "summary.md"
        return path.read_text() if path.exists() else ""

    def environment(self, event="pull_request", payload=None):
        """Write the event as things stand: "pull_request", "push" or "workflow_run"."""
        usual, ref, commit = {
            "pull_request": (
                {"pull_request": self.request()},
                f"refs/pull/{self.number}/merge",
                self.merge or self.head,
            ),
            "push": ({"before": self.base, "after": self.head}, "refs/heads/main", self.head),
            "workflow_run": ({"workflow_run": self._run()}, "refs/heads/main", self.base),
        }[event]
        path = self.folder / "event.json"
        path.write_text(json.dumps(payload or {"repository": {"id": 1}, **usual}))
        return {
            "GITHUB_ACTIONS": "true",
            "GITHUB_API_URL": self.url + self.prefix,
            "GITHUB_EVENT_NAME": event,
            "GITHUB_EVENT_PATH": str(path),
            "GITHUB_REF": ref,
            "GITHUB_REPOSITORY": self.repository,
            "GITHUB_SERVER_URL": self.url,
            "GITHUB_SHA": commit,
            "GITHUB_STEP_SUMMARY": str(self.folder / "summary.md"),
            "GITHUB_TOKEN": TOKEN,
        }

    def request(self):
        source = {"full_name": self.head_repository}
        return {
            "number": self.number,
            "head": {"sha": self.head, "ref": "wider", "repo": source},
            "base": {"sha": self.base, "ref": "main", "repo": {"id": 1}},
            "merge_commit_sha": self.merge,
            "labels": [{"name": name} for name in self.labels],
        }

    def _run(self):
        from_fork = self.head_repository != self.repository
        return {
            "event": "pull_request",
            "head_sha": self.head,
            "head_branch": "wider",
            "head_repository": {"id": 2 if from_fork else 1, "full_name": self.head_repository},
            "pull_requests": [] if from_fork else [self.request()],
        }

    def _token(self, headers):
        return headers.get("Authorization", "").removeprefix("Bearer ")

    def _listed(self):
        return self.comments

    def _shown(self, comment):
        return {"id": comment.id, "body": comment.body, "user": {"login": comment.author}}

    def _route(self, method, path, query, payload):
        home = f"{self.prefix}/repos/{self.repository}"
        if found := re.fullmatch(rf"{home}/issues/(?:{self.number}/comments|comments/(\d+))", path):
            return self._thread(method, path, query, payload, found[1])
        if self.minimal:
            return NOT_FOUND
        if path == f"{self.prefix}/user":
            is_app = self.author.endswith("[bot]")
            return self.forbidden if is_app else (200, {"login": self.author}, {})
        if path == self.prefix.removesuffix("/v3") + "/graphql":
            return 200, {"data": {"viewer": {"login": self.author}}}, {}
        if path == f"{home}/pulls":
            return self._page([*self.other_requests, self.request()], path, query)
        return (200, self.request(), {}) if path == f"{home}/pulls/{self.number}" else NOT_FOUND


class FakeGitLab(FakeForge):
    prefix, page_size, edit_method, limit_characters = "/api/v4", 20, "PUT", 1_000_000
    author = "project_42_bot_5f3a"
    forbidden = (403, {"error": "insufficient_scope"}, {})
    too_long = (400, {"message": {"note": ["is too long (maximum is 1000000 characters)"]}}, {})

    def environment(self, event="merge_request_event"):
        """The variables as things stand, for "merge_request_event" or "push"."""
        always = {
            "GITLAB_CI": "true",
            "GITLAB_TOKEN": TOKEN,
            "CI_API_V4_URL": self.url + self.prefix,
            "CI_PIPELINE_SOURCE": event,
            "CI_PROJECT_ID": "42",
            "CI_PROJECT_PATH": self.repository,
            "CI_PROJECT_URL": f"{self.url}/{self.repository}",
            "CI_COMMIT_SHA": self.head,
        }
        if event == "push":
            return always | {"CI_COMMIT_BRANCH": "main", "CI_COMMIT_BEFORE_SHA": self.base}
        return always | {
            "CI_COMMIT_SHA": self.merge or self.head,
            "CI_COMMIT_BEFORE_SHA": "0" * 40,
            "CI_MERGE_REQUEST_DIFF_BASE_SHA": self.base,
            "CI_MERGE_REQUEST_IID": str(self.number),
            "CI_MERGE_REQUEST_LABELS": ",".join(self.labels),
            "CI_MERGE_REQUEST_PROJECT_ID": "42",
            "CI_MERGE_REQUEST_SOURCE_BRANCH_NAME": "wider",
            "CI_MERGE_REQUEST_SOURCE_BRANCH_SHA": self.head if self.merge else "",
            "CI_MERGE_REQUEST_TARGET_BRANCH_NAME": "main",
        }

    def _token(self, headers):
        return headers.get("PRIVATE-TOKEN", "")

    def _listed(self):
        return self.comments[::-1]

    def _shown(self, comment):
        author = {"username": comment.author}
        return {"id": comment.id, "body": comment.body, "author": author, "system": comment.system}

    def _route(self, method, path, query, payload):
        home = rf"{self.prefix}/projects/(?:42|acme%2Fmodels)/merge_requests/{self.number}"
        if found := re.fullmatch(rf"{home}/notes(?:/(\d+))?", path):
            return self._thread(method, path, query, payload, found[1])
        if self.minimal:
            return NOT_FOUND
        if path == f"{self.prefix}/user":
            return 200, {"username": self.author}, {}
        request = {"iid": self.number, "sha": self.head, "labels": self.labels}
        return (200, request, {}) if re.fullmatch(home, path) else NOT_FOUND


class _Handler(BaseHTTPRequestHandler):
    def answer(self):
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        payload = json.loads(sent) if sent else None
        answer = self.server.forge.serve(self.command, self.path, self.headers, payload)
        if answer is None:
            return
        status, content, headers = answer
        body = b"" if content is None else json.dumps(content).encode()
        usual = {"Date": self.date_time_string(), "Content-Type": "application/json"}
        self.send_response_only(status)
        for name, value in (usual | headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = answer
