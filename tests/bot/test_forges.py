"""The bot's one comment, against local servers that behave as GitHub and GitLab do."""

from email.utils import formatdate

import httpx
import pytest

from gradcost.bot.forges import ForgeError, ReadOnlyError, api, forge_from_environment
from gradcost.bot.forges.publication import marked
from tests.support.forges import BASE, HEAD, MERGE, TOKEN, FakeGitHub, FakeGitLab

NEWER = "d" * 40
NOW = 1_800_000_000
DATE = {"Date": formatdate(NOW, usegmt=True)}


@pytest.fixture(params=[FakeGitHub, FakeGitLab])
def server(request, tmp_path):
    with request.param(tmp_path) as running:
        yield running


@pytest.fixture
def github(tmp_path):
    with FakeGitHub(tmp_path) as running:
        yield running


@pytest.fixture
def gitlab(tmp_path):
    with FakeGitLab(tmp_path) as running:
        yield running


def job(server, *event, sleep=lambda _: None, **variables):
    return forge_from_environment(server.environment(*event) | variables, sleep)


def said(server):
    return [body.partition("\n")[2] for body in server.bodies]


def test_there_is_no_forge_outside_ci():
    assert forge_from_environment({"CI": "true", "GITHUB_TOKEN": TOKEN}) is None


@pytest.mark.parametrize("merge", [None, MERGE])
def test_the_head_is_never_the_merge_and_is_known_without_a_request(server, merge):
    server.merge = merge
    forge = job(server)
    event = forge.event
    assert (event.head_commit, event.merge_commit, event.base_commit) == (HEAD, merge, BASE)
    assert (forge.repository, event.branch, event.base_branch) == ("acme/models", "wider", "main")
    blob = "blob" if isinstance(server, FakeGitHub) else "-/blob"
    assert forge.files_url(HEAD) == f"{server.url}/acme/models/{blob}/{HEAD}"
    assert server.requests == []


def test_a_push_has_a_base_unless_it_made_the_branch_and_has_no_request(server):
    forge = job(server, "push")
    event = forge.event
    assert (event.branch, event.head_commit, event.base_commit) == ("main", HEAD, BASE)
    assert (forge.publish("one", HEAD), forge.labels(), server.requests) == ("no_request", [], [])
    server.base = "0" * 40
    assert job(server, "push").event.base_commit is None


def test_pull_request_target_runs_on_no_merge(github):
    variables = {"GITHUB_EVENT_NAME": "pull_request_target", "GITHUB_REF": "refs/heads/main"}
    forge = job(github, GITHUB_SHA=BASE, **variables)
    assert (forge.event.head_commit, forge.event.merge_commit) == (HEAD, None)


def test_one_comment_is_made_and_then_edited(server):
    outcomes = [job(server).publish(body, HEAD) for body in ("one\n", "one\n", "two")]
    assert outcomes == ["created", "same", "updated"]
    assert (said(server), server.writes) == (["two"], ["POST", server.edit_method])


def test_each_key_has_a_comment_with_a_short_marker(github):
    keys = ["", "a", "a head=", "a --> b\n", "é" * 300, "é" * 301]
    assert {job(github).publish("one", HEAD, key=key) for key in keys} == {"created"}
    for body in github.bodies:
        line = body.partition("\n")[0]
        assert len(line.encode()) < 200 and line.count("--") == 2 and HEAD in line


def test_a_pasted_or_quoted_marker_is_left_alone(server):
    body = marked("theirs", "", HEAD)
    server.add(body, "stranger")
    server.add(body, "project_42_bot_other" if isinstance(server, FakeGitLab) else "other[bot]")
    server.add(f"> {body}")
    assert job(server).publish("one", HEAD) == "created"
    assert said(server) == ["theirs", "theirs", "theirs", "one"]


def test_a_system_note_is_skipped(gitlab):
    gitlab.add(marked("theirs", "", HEAD), system=True)
    assert job(gitlab).publish("one", HEAD) == "created"


def test_no_line_of_a_note_is_a_quick_action(gitlab):
    job(gitlab).publish("/close\na/b\n\r/merge", HEAD)
    assert said(gitlab) == [" /close\na/b\n /merge"]


@pytest.mark.parametrize("prefix", ["", "/api/v3"])
@pytest.mark.parametrize("author", ["alice", "memory-app[bot]"])
def test_a_person_or_an_app_finds_its_own_comment(tmp_path, author, prefix):
    with FakeGitHub(tmp_path, prefix=prefix) as github:
        github.add(marked("theirs", "", HEAD))
        github.author = author
        github.add(marked("one", "", HEAD))
        assert job(github, GITHUB_TOKEN="", GH_TOKEN=TOKEN).publish("two", HEAD) == "updated"
        assert (said(github), github.writes) == (["theirs", "two"], ["PATCH"])


def test_a_token_that_cannot_ask_who_it_is_ends_with_one_comment(server):
    server.minimal, server.author = True, "somebody"
    assert [job(server).publish(body, HEAD) for body in ("one", "two")] == ["created", "updated"]
    assert said(server) == ["two"]


@pytest.mark.parametrize("links_away", [False, True])
def test_the_comment_is_found_on_any_page_without_leaving_the_origin(server, tmp_path, links_away):
    for index in range(301):
        server.add(*([marked("one", "", HEAD)] if index == 150 else ["Nice", "stranger"]))
    with FakeGitHub(tmp_path) as elsewhere:
        server.link_origin = elsewhere.url if links_away else None
        assert job(server).publish("two", HEAD) == "updated"
        assert elsewhere.requests == []


def test_a_redirect_is_followed_only_within_the_origin(server, tmp_path):
    job(server).publish("one", HEAD, key="first")
    path = next(path for method, path in server.requests if path.endswith(("comments", "notes")))
    server.fail("POST", 301, headers={"Location": path})
    assert (job(server).publish("two", HEAD), said(server)) == ("created", ["one", "two"])
    with FakeGitHub(tmp_path) as elsewhere:
        server.fail("GET", 307, headers={"Location": elsewhere.url + path})
        with pytest.raises(ForgeError, match="redirects to"):
            job(server).publish("three", HEAD)
        assert elsewhere.requests == []


def test_an_older_head_neither_posts_nor_overwrites(server):
    slow = job(server)
    server.head = NEWER
    assert (slow.publish("old", HEAD), server.writes) == ("outdated", [])
    job(server).publish("new", NEWER)
    assert (slow.publish("old", HEAD), said(server)) == ("outdated", ["new"])


def test_a_head_that_moves_during_a_wait_is_noticed(server):
    server.fail("POST", 429)
    forge = job(server, sleep=lambda _: setattr(server, "head", NEWER))
    assert (forge.publish("old", HEAD), server.comments) == ("outdated", [])


def test_only_to_update_edits_but_does_not_create(server):
    assert job(server).publish("one", HEAD, only_to_update=True) == "quiet"
    server.add(marked("one", "", BASE))
    assert job(server).publish("two", HEAD, only_to_update=True) == "updated"


def test_a_token_that_may_not_write_is_not_tried_again(server):
    server.read_only = True
    with pytest.raises(ReadOnlyError, match=r"403.*token with"):
        job(server).publish("one", HEAD)
    with pytest.raises(ReadOnlyError, match="_TOKEN is not set"):
        job(server, GITHUB_TOKEN="", GITLAB_TOKEN="").publish("one", HEAD)
    assert server.writes == ["POST"]


@pytest.mark.parametrize(
    ("status", "options", "seconds"),
    [
        (403, {"headers": {"Retry-After": 7}}, 7),
        (429, {"headers": DATE | {"Retry-After": formatdate(NOW + 9, usegmt=True)}}, 9),
        (403, {"headers": DATE | {"x-ratelimit-remaining": 0, "x-ratelimit-reset": NOW + 30}}, 31),
        (429, {"headers": DATE | {"RateLimit-Reset": NOW + 20}}, 21),
        (403, {"message": "You have exceeded a secondary rate limit"}, 60),
        (429, {"headers": {"Retry-After": "nan"}}, 60),
        (502, {}, 1),
    ],
)
def test_a_limit_is_waited_out(github, status, options, seconds):
    waits = []
    github.fail("POST", status, **options)
    assert job(github, sleep=waits.append).publish("one", HEAD) == "created"
    assert (waits, said(github)) == ([seconds], ["one"])


@pytest.mark.parametrize(
    ("status", "headers", "expected"),
    [
        (429, {"Retry-After": 3600}, []),
        (429, {"Retry-After": 120}, [120, 120]),
        (500, {}, [1, 2, 4, 8]),
    ],
)
def test_the_waiting_is_bounded(github, status, headers, expected):
    waits = []
    github.fail("GET", status, headers=headers, times=99)
    with pytest.raises(ForgeError, match="again later") as caught:
        job(github, sleep=waits.append).publish("one", HEAD)
    assert waits == expected and not isinstance(caught.value, ReadOnlyError)


@pytest.mark.parametrize("fate", [502, "drop", "timeout"])
def test_a_post_that_was_stored_without_an_answer_is_not_repeated(server, fate, monkeypatch):
    send = httpx.HTTPTransport.handle_request

    def time_out(transport, request):
        reply = send(transport, request)
        if reply.status_code == 201:
            assert request.extensions["timeout"]["read"] == api.TIMEOUT_SECONDS
            reply.close()
            raise httpx.ReadTimeout("timed out")
        return reply

    if fate == "timeout":
        monkeypatch.setattr(httpx.HTTPTransport, "handle_request", time_out)
    else:
        server.fail("POST", fate, stored=True)
    assert job(server).publish("one", HEAD) == "created"
    assert (said(server), server.writes) == (["one"], ["POST"])


def test_jobs_that_race_end_with_the_older_comment(server):
    server.before("POST", lambda: server.add(marked("rival", "", HEAD)))
    assert job(server).publish("one", HEAD) == "created"
    assert (said(server), server.comments[0].id) == (["one"], 1)


def test_a_job_that_loses_a_race_to_a_newer_head_takes_its_comment_back(server):
    def overtake():
        server.head = NEWER
        server.add(marked("new", "", NEWER))

    server.before("POST", overtake)
    assert (job(server).publish("old", HEAD), said(server)) == ("outdated", ["new"])


def test_a_comment_that_is_deleted_under_an_edit_is_made_anew(server):
    server.add(marked("one", "", HEAD))
    server.before(server.edit_method, server.comments.clear)
    assert (job(server).publish("two", HEAD), said(server)) == ("created", ["two"])


def test_a_refusal_gives_the_platforms_reason(server):
    with pytest.raises(ForgeError, match=rf"maximum is {server.limit_characters}.*fewer specs"):
        job(server).publish("x" * server.limit_characters, HEAD)
    assert server.writes == ["POST"]


@pytest.mark.parametrize("token", [TOKEN, f"{TOKEN}-expired", f"{TOKEN}\nmore", f"{TOKEN}é"])
def test_no_error_holds_the_token(github, token):
    github.fail("POST", 401, message=f"{TOKEN} is revoked")
    with pytest.raises(ForgeError, match="GITHUB_TOKEN") as caught:
        job(github, GITHUB_TOKEN=token).publish("one", HEAD)
    assert TOKEN not in str(caught.value)


def test_labels_are_live_and_fall_back_on_the_event(server):
    server.labels = ["stale"]
    forge, broken = job(server), job(server, GITHUB_API_URL="nonsense", CI_API_V4_URL="nonsense")
    server.labels = []
    assert (forge.labels(), broken.labels()) == ([], ["stale"])
    server.fail("GET", 500, path="", times=99)
    assert forge.labels() == ["stale"]


def test_the_event_decides_where_the_server_knows_only_comments(server):
    server.minimal = True
    outcomes = [job(server).publish(*result) for result in [("a", HEAD), ("b", HEAD), ("c", NEWER)]]
    assert outcomes == ["created", "updated", "outdated"]
    assert server.writes == ["POST", server.edit_method]


@pytest.mark.parametrize("source", ["GITHUB_EVENT_PATH", "GITHUB_REF"])
def test_an_event_or_a_ref_is_enough(github, source):
    full = github.environment(payload={"pull_request": {"number": 7, "head": {"sha": HEAD}}})
    names = (source, "GITHUB_REPOSITORY", "GITHUB_API_URL", "GITHUB_TOKEN")
    forge = forge_from_environment({name: full[name] for name in names})
    assert forge.publish("one", HEAD) == "created"


@pytest.mark.parametrize("source", ["acme/models", "visitor/models"])
def test_a_workflow_run_speaks_only_for_its_own_request_and_commit(github, source):
    github.head_repository = "copycat/models"
    github.other_requests = [github.request() | {"number": 8}]
    github.head_repository = source
    forge = job(github, "workflow_run")
    assert (forge.event.head_commit, forge.event.merge_commit) == (HEAD, None)
    assert forge.publish("one", HEAD) == "created"
    github.head = NEWER
    assert [forge.publish("two", commit) for commit in (HEAD, NEWER)] == ["outdated"] * 2
    assert said(github) == ["one"]


def test_a_workflow_run_of_another_fork_has_no_request(github):
    github.head_repository = "copycat/models"
    forge = job(github, "workflow_run")
    github.head_repository = "visitor/models"
    assert (forge.publish("one", HEAD), forge.labels()) == ("no_request", [])


def test_the_summary_grows_by_whole_lines_up_to_its_limit(github):
    forge = job(github)
    forge.write_summary("one")
    forge.write_summary("two")
    assert github.summary.split() == ["one", "two"]
    for _ in range(3):
        forge.write_summary("| é |\n" * 200_000)
    assert 1024**2 - 100 < len(github.summary.encode()) <= 1024**2
    assert github.summary.endswith("| é |\n\nThe rest does not fit in a step's summary.\n")
