"""The commands that ask a service, and those that look after its database."""

import json
import threading

import pytest

from gradcost import Client
from gradcost.cli import main
from gradcost.report.text import profile_text
from gradcost.schema.job import Failure
from tests.support.processes import eventually
from tests.support.queueing import TRACE, changed, claim, saved, submit
from tests.support.servers import on_sqlite
from tests.support.specs import ROOT

pytestmark = on_sqlite


@pytest.fixture
def run(api, capsys, monkeypatch):
    monkeypatch.setenv("GRADCOST_URL", api.url)

    def command(*arguments, status=0):
        assert main([str(argument) for argument in arguments]) == status
        printed = capsys.readouterr()
        return printed.out + printed.err * bool(status)

    return command


def test_jobs_show_and_history_print_what_the_routes_give(run, database, mlp_profile, tmp_path):
    small, large = (
        saved(database, mlp_profile, name="a\x1b[2J", peak_bytes=p) for p in (10**6, 10**9)
    )
    whole, failed = saved(database, mlp_profile, log="said\n"), submit(database)
    claim(database).fail(Failure(kind="crash", message="it broke"), "")
    waiting = submit(database)
    listed = run("jobs", "--search", "2j", "--sort", "peak_bytes", "--order", "asc")
    assert [line.split()[0] for line in listed.splitlines()[1:]] == [small, large]
    assert "1.00 GB" in listed and "\x1b" not in listed
    assert run("jobs", "--status", "failed", "--csv").splitlines()[1].startswith(failed)
    assert "succeeded" in run("jobs", "--status", "done", status=2)
    assert "+999.0 MB  regressed" in run("history", "a\x1b[2J")
    assert run("show", whole, "--html", tmp_path / "a.html") == f"{profile_text(mlp_profile)}\n"
    assert "Live bytes through the step" in (tmp_path / "a.html").read_text()
    assert run("show", whole, "--json") == f"{mlp_profile.model_dump_json()}\n"
    assert run("show", whole, "--log") == "said\n"
    assert len(json.loads(run("show", whole, "--functions", "--json"))["items"]) == len(
        mlp_profile.functions
    )
    assert "(outside the model)" in run("show", whole, "--group", "module")
    assert "it broke" in run("show", failed, status=1)
    assert "no worker is running" in run("show", waiting)
    assert "Cancel it first" in run("delete", waiting, status=2)
    run("cancel", waiting), run("delete", waiting)
    assert "no job" in run("show", waiting, status=2)


def test_submit_says_that_it_does_not_send_a_scripts_files(api, capsys):
    assert main(["submit", "--url", api.url, "--", "python", "train.py"]) == 0
    assert "sends none of your files" in capsys.readouterr().err
    assert main(["submit", "--url", api.url, str(ROOT / "examples/gpt.yaml")]) == 0
    assert "your files" not in capsys.readouterr().err


def test_a_sweep_prints_one_table_and_a_batch_that_does_not_fit_is_no_fault(
    run, database, mlp_profile
):
    def work():
        for index in range(3):
            eventually(lambda: claim(database)).succeed(
                changed(mlp_profile, 9 - index, 1.0), TRACE, ""
            )
        claim(database).fail(Failure(kind="out_of_memory", message=""), "")

    threading.Thread(target=work).start()
    grid = ("--strategy", "plain,{kind: checkpoint, policy: speed}", "--batch-size", "2", "4")
    rows = run("sweep", ROOT / "examples/gpt.yaml", *grid, "--wait").splitlines()[1:5]
    assert [row.split()[:-1] for row in rows[1::2]] == [
        ["plain", "in", "2", "slices", "4", "succeeded", "8", "B", "1.00", "s", "4.0", "*"],
        ["checkpoint", "speed", "in", "2", "slices", "4", "out_of_memory", "-", "-", "-"],
    ]
    assert "not a list" in run("sweep", ROOT / "examples/gpt.yaml", "--strategy", "{kind", status=2)


def test_a_token_is_made_used_and_revoked(run, monkeypatch):
    assert "gradcost token create" in run("api", "--host", "0.0.0.0", "--port", 0, status=2)
    secret = run("token", "create", "ci", "--scope", "read,code").strip()
    assert "GRADCOST_TOKEN" in run("jobs", status=2)
    monkeypatch.setenv("GRADCOST_TOKEN", secret)
    assert run("jobs") == "No job matches.\n"
    assert "read,code" in (listed := run("token", "list")) and secret not in listed
    run("token", "revoke", "ci")
    assert "revoked" in run("jobs", status=2)
    assert "token list" in run("token", "revoke", "ci", status=2)
    assert "database: ok" in run("health")
    assert "No worker" in run("health", "--worker", status=1)


def test_pruned_jobs_come_back_from_an_export(run, database, mlp_profile, tmp_path, monkeypatch):
    for _ in range(3):
        saved(database, mlp_profile)
    before, file = run("jobs", "--json"), tmp_path / "all.db"
    assert "Exported 3 jobs" in run("export", file)
    assert "exists already" in run("export", file, status=2)
    assert "--keep" in run("prune", status=2)
    assert "would delete 2 jobs" in run("prune", "--keep", 1, "--dry-run")
    assert "Deleted 0 jobs" in run("prune", "--older-than", "1h")
    assert "Deleted 2 jobs" in run("prune", "--keep", 1)
    assert "Imported 2 jobs" in run("import", file)
    assert run("jobs", "--json") == before
    monkeypatch.setenv("GRADCOST_DATABASE_URL", str(database.url))
    assert "Keep one" in run("prune", "--keep", 0, "--data", tmp_path, status=2)
    monkeypatch.delenv("GRADCOST_DATABASE_URL")
    assert "no database" in run("prune", "--keep", 0, "--data", tmp_path / "typo", status=2)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_upload_stores_a_file_and_the_other_commands_say_so(run, mlp_profile, tmp_path, encoding):
    file = tmp_path / "p.json"
    file.write_text(mlp_profile.model_dump_json(indent=2), encoding=encoding)
    job = json.loads(run("upload", file, "--json"))
    assert job["uploaded"] and "succeeded, uploaded" in run("jobs")
    first, report = run("show", job["id"]).split("\n", 1)
    assert first.startswith("Uploaded on") and report == f"{profile_text(mlp_profile)}\n"
    assert run("show", job["id"], "--json") == f"{mlp_profile.model_dump_json()}\n"
    assert "(uploaded)" in run("history", job["name"])
    assert json.loads(run("diff", job["id"], file, "--json"))["peak_bytes"]["change"] == 0


def test_upload_keeps_a_failed_jobs_error(run, api, mlp_profile, tmp_path):
    error = {"kind": "over_budget", "message": "It is too large.", "traceback": None}
    file = tmp_path / "p.json"
    file.write_text(json.dumps(mlp_profile.model_dump(mode="json") | {"error": error}))
    printed = run("upload", file)
    (job,) = Client(api.url).jobs()
    assert printed == f"Job {job.id} (failed: over_budget): {api.url}/jobs/{job.id}\n"
    assert "It is too large." in run("show", job.id, status=1)


@pytest.mark.parametrize(
    ("text", "words"),
    [(None, "Cannot read"), ("loss 2.3\n{}", "it is not JSON"), ('{"model": 1}', "format: should")],
)
def test_upload_refuses_what_is_no_profile(run, tmp_path, text, words):
    if text is not None:
        (tmp_path / "p.json").write_text(text)
    assert words in run("upload", tmp_path / "p.json", status=2)
