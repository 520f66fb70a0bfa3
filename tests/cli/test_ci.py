"""`gradcost ci`, `comment` and `diff` as commands, on real repositories."""

import json
import shutil
import signal

import pytest

from benchmarks.ci_project import MODEL, SPEC, Project, planted
from gradcost import Client
from tests.support.forges import FakeGitHub, FakeGitLab, outside_ci
from tests.support.processes import Running, eventually, gradcost, is_gone, waiting_pids
from tests.support.specs import ROOT, factory

CLONE = planted("a needless clone")
# As setuptools makes one: no entry on the path, but a finder that knows the working tree.
EDITABLE = """
import sys
from importlib.util import spec_from_file_location

class Finder:
    def find_spec(self, name, path=None, target=None):
        if name == "tinylm":
            return spec_from_file_location(name, {file!r})

sys.meta_path.append(Finder())
"""


def ci(root, *arguments, environment=None):
    done = gradcost(
        "ci", "--json", *arguments, cwd=root, environment=outside_ci() | (environment or {})
    )
    return done, json.loads(done.stdout)


def outcomes(verdict):
    return {result["name"]: result["outcome"] for result in verdict["results"]}


def spec(name, factory="tinylm.model:make", more=""):
    return SPEC.format(name=name).replace("tinylm.model:make", factory) + f"steps: 1\n{more}"


def test_every_outcome_on_uncommitted_changes_and_the_checkout_is_left_as_it_was(tmp_path):
    project = Project(tmp_path / "project", specs=())
    names = {
        "regressed": spec("regressed"),
        "removed": spec("removed"),
        "old_path": spec("moved", "../same.py:make"),
    }
    names |= {
        "improved": spec("improved", more="batch_size: 8"),
        "head_failed": spec("head_failed"),
    }
    names |= {"base_failed": spec("base_failed", "tinylm.later:make"), "lenient": spec("lenient")}
    settings = 'specs = ["specs/*.yaml"]\n[spec.lenient]\npercent = 50\n[spec.typo]\n'
    project.commit(
        {f"specs/{name}.yaml": text for name, text in names.items()}
        | {"same.py": MODEL, "gradcost.toml": settings}
    )
    project.write(
        CLONE | {"src/tinylm/later.py": MODEL, "gradcost.toml": f"percent = 99\n{settings}"}
    )
    project.write(
        {
            "specs/new.yaml": spec("new"),
            "specs/improved.yaml": spec("improved"),
            "specs/head_failed.yaml": "model: 1",
        }
    )
    (project.root / "specs/removed.yaml").unlink()
    (project.root / "specs/old_path.yaml").rename(project.root / "specs/new_path.yaml")
    before = sorted(project.root.rglob("*")), project.git("status", "--short")

    done, verdict = ci(project.root, "--base", "HEAD", "--markdown", tmp_path / "comment.md")
    kinds = ("regressed", "removed", "improved", "head_failed", "base_failed", "new")
    assert outcomes(verdict) == {kind: kind for kind in kinds} | {
        "lenient": "unchanged",
        "moved": "unchanged",
    }
    assert (done.returncode, verdict["is_dirty"]) == (1, True)
    assert "uses the base commit's limits" in verdict["notes"][0]
    assert "limits for typo" in verdict["notes"][1]
    assert "`spec.batch_size` from `8` to `null`" in (tmp_path / "comment.md").read_text()
    assert (sorted(project.root.rglob("*")), project.git("status", "--short")) == before


@pytest.mark.parametrize("install", ["path", "finder", "renamed"])
def test_an_editable_install_does_not_make_the_base_run_the_heads_code(tmp_path, install):
    project = Project(tmp_path / "project")
    project.git("mv", "src", "python")
    project.commit({"specs/tiny.yaml": spec("tiny")})
    project.commit({"python/tinylm/model.py": CLONE["src/tinylm/model.py"]})
    folder = "lib" if install == "renamed" else "python"
    (project.root / "python").rename(project.root / folder)
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text(
        EDITABLE.format(file=str(project.root / "python/tinylm/__init__.py"))
    )
    path = site if install == "finder" else project.root / folder
    done, verdict = ci(
        project.root / "specs",
        "--base",
        "HEAD^",
        "tiny.yaml",
        environment={"PYTHONPATH": str(path)},
    )
    (result,) = verdict["results"]
    assert (done.returncode, result["delta"]["peak_bytes"]["change"]) == (1, 2 * 4 * 128 * 128 * 2)
    assert result["loaded"] == {
        "base": ["python/tinylm/model.py"],
        "head": [f"{folder}/tinylm/model.py"],
    }


def test_code_that_is_not_the_commits_fails_and_never_passes_as_unchanged(tmp_path):
    project = Project(tmp_path / "project", specs=())
    project.git("mv", "src", "python")
    project.write({"python/sizes.py": "WIDTH = 64", "tests/stubs/numpy/__init__.py": ""})
    shutil.copytree(project.root / "python", tmp_path / "installed")
    factories = {
        "installed": "tinylm.model:make",
        "imports": "imports.py:make",
        "absolute": f"{project.root}/net.py:make",
        "reads": "reads.py:make",
        "fine": "net.py:make",
    }
    project.write({f"specs/{name}.yaml": spec(name, own) for name, own in factories.items()})
    project.write({"net.py": MODEL, "imports.py": f"import sizes\n{MODEL}", "width.txt": "1"})
    project.commit({"reads.py": f"open('{project.root}/width.txt').close()\n{MODEL}"})
    project.write({"width.txt": "2"})
    environment = {"PYTHONPATH": str(tmp_path / "installed")}
    _, verdict = ci(project.root, "--base", "HEAD", "specs/*", environment=environment)
    assert outcomes(verdict) == {
        **dict.fromkeys(("installed", "imports"), "head_failed"),
        **dict.fromkeys(("absolute", "reads"), "base_failed"),
        "fine": "unchanged",
    }
    assert {result["error"]["kind"] for result in verdict["results"][:4]} == {"wrong_source"}
    assert "Add 'python' to `roots`" in verdict["results"][0]["error"]["message"]


def test_a_change_to_gradcosts_own_zoo_is_seen(tmp_path):
    project = Project(tmp_path / "project", specs=())
    shutil.copytree(
        ROOT / "core", project.root / "core", ignore=shutil.ignore_patterns("__pycache__")
    )
    shutil.copy(ROOT / "benchmarks/zoo/deep_mlp.yaml", project.root)
    project.commit()
    file = "core/gradcost/engine/models/zoo/small.py"
    project.write({file: (ROOT / file).read_text().replace("nn.Tanh()", "nn.GELU()")})
    environment = {"PYTHONPATH": str(project.root / "core")}
    (result,) = ci(project.root, "--base", "HEAD", "deep_mlp.yaml", environment=environment)[1][
        "results"
    ]
    assert (result["outcome"], result["loaded"]["base"][-1]) == ("regressed", file)


def test_a_forks_merge_commit_gets_its_verdict_and_a_trusted_run_posts_it(tmp_path):
    upstream = Project(tmp_path / "upstream")
    upstream.git("checkout", "--quiet", "-b", "feature")
    head = upstream.commit(CLONE)
    upstream.git("checkout", "--quiet", "main")
    base = upstream.commit({"README": "moved on"})
    upstream.git("checkout", "--quiet", "-b", "merge")
    upstream.git("merge", "--quiet", "--no-ff", "feature", "-m", "Merge")
    merge, clone, saved = (
        upstream.git("rev-parse", "HEAD"),
        tmp_path / "clone",
        tmp_path / "result.json",
    )
    upstream.git("clone", "--quiet", "--depth=1", f"file://{upstream.root}", clone)
    with FakeGitHub(tmp_path, head=head, base=base, merge=merge) as github:
        github.read_only, github.head_repository = True, "stranger/fork"
        done, verdict = ci(
            clone, "specs/tiny.yaml", "--comment", "--save", saved, environment=github.environment()
        )
        assert (done.returncode, verdict["base_commit"], github.bodies) == (1, base, [])
        assert "no comment" in done.stderr
        assert "1 regressed" in github.summary

        github.read_only = False
        trusted = outside_ci() | github.environment("workflow_run")
        assert [gradcost("comment", saved, environment=trusted).returncode for _ in range(2)] == [
            0,
            0,
        ]
        (body,) = github.bodies
        line = MODEL[: MODEL.index("flatten(2))")].count("\n") + 1
        assert f"/blob/{merge}/src/tinylm/model.py#L{line})" in body

        saved.write_text(json.dumps(verdict | {"measured_commit": "x) @team"}))
        refused = gradcost("comment", saved, environment=trusted)
        assert (refused.returncode, github.bodies) == (2, [body])


def test_the_label_accepts_a_regression_and_an_unchanged_commit_only_edits(tmp_path):
    project = Project(tmp_path / "project")
    base, head = project.git("rev-parse", "HEAD"), project.commit(CLONE)
    with FakeGitLab(tmp_path, head=head, base=base) as gitlab:
        gitlab.labels = ["accept-memory"]
        done, verdict = ci(project.root, "specs/*", "--comment", environment=gitlab.environment())
        assert (done.returncode, outcomes(verdict)) == (0, {"tiny": "regressed"})
        assert "regressed (accepted)" in gitlab.bodies[0]
        gitlab.head = project.commit({"src/tinylm/model.py": f"# Mended.\n{MODEL}"})
        ci(project.root, "specs/*", "--comment", environment=gitlab.environment())
        (body,) = gitlab.bodies
        assert "Memory is unchanged" in body


def test_a_terminated_run_leaves_no_worktree_and_no_process(tmp_path):
    project = Project(tmp_path / "project")
    project.commit({"waits.json": json.dumps({"model": factory("waits", folder=str(tmp_path))})})
    with Running(
        "ci", "--base", "HEAD", "waits.json", environment=outside_ci(), cwd=project.root
    ) as command:
        pids = waiting_pids(tmp_path)
        assert len(project.git("worktree", "list").splitlines()) == 2
        command.stop(signal.SIGTERM)
    assert len(project.git("worktree", "list").splitlines()) == 1
    eventually(lambda: all(map(is_gone, pids)))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--base", "HEAD", "nothing.yaml"], "There is no spec nothing.yaml"),
        (["--base", "HEAD", "../outside.yaml"], "outside the repository"),
        (["--base", "HEAD"], "No spec is named"),
        (["--base", "mian", "specs/*"], "no branch, tag or commit"),
        (["--base", "HEAD", "--comment", "specs/*"], "Use --markdown"),
    ],
)
def test_bad_input_exits_with_2(tmp_path, arguments, words):
    done, reply = ci(Project(tmp_path / "project").root, *arguments)
    assert done.returncode == 2
    assert words in reply["error"]["message"]


def test_a_service_measures_bundles_and_reuses_the_base(tmp_path, environment):
    project = Project(tmp_path / "project")
    base = project.commit({"data/large.bin": "0" * 1000, "gradcost.toml": 'exclude = ["data"]'})
    project.git("checkout", "--quiet", "-b", "feature")
    head = project.commit(CLONE)
    flags = ("--port", 0, "--device", "cpu", "--allow-code")
    with Running("up", *flags, environment=environment) as service, Client(service.url) as client:
        service.expect("ready")
        arguments = ("--base", "main", "--url", service.url, "specs/*")
        runs = [ci(project.root, *arguments)]
        # Anyone who may submit could upload a base with figures of their own.
        forged = client.upload_profile(
            client.job(runs[0][1]["results"][0]["jobs"]["base"]).profile()
        )
        runs.append(ci(project.root, *arguments))
        forged.delete()
        first, second = (verdict["results"][0] for _, verdict in runs)
        assert [done.returncode for done, _ in runs] == [1, 1]
        assert first["delta"]["causes"][0]["path"] == "src/tinylm/model.py"
        assert first["jobs"]["base"] == second["jobs"]["base"]
        labels = [job.spec["labels"] for job in client.jobs(labels={"repository": "project"})]
        assert [(own["branch"], own["commit"]) for own in labels] == [
            ("feature", head),
            ("main", base),
            ("feature", head),
        ]
        assert [own.get("base_commit") for own in labels] == [base, None, base]
        by_id = gradcost("diff", *first["jobs"].values(), "--url", service.url, "--json")
        assert json.loads(by_id.stdout) == first["delta"]


def test_diff_reads_files_of_every_format_so_far_and_refuses_others(tmp_path, mlp_profile):
    old, new = ROOT / "tests/store/schema_0001/profile.json", tmp_path / "new.json"
    new.write_text(mlp_profile.model_dump_json(), encoding="utf-16")
    delta = json.loads(gradcost("diff", old, new, "--json").stdout)
    assert delta["peak_bytes"]["head"] == mlp_profile.memory.peak_bytes
    assert sum(cause["change_bytes"] for cause in delta["causes"]) == delta["peak_bytes"]["change"]
    assert "| peak |" in gradcost("diff", old, new, "--markdown").stdout
    for wrong, words in [
        (ROOT / "examples/lstm.json", "is not a gradcost profile"),
        (tmp_path / "none", "Cannot read"),
    ]:
        done = gradcost("diff", old, wrong)
        assert done.returncode == 2
        assert words in done.stderr


def test_estimates_catch_a_regression_in_a_batch_that_no_runner_holds(tmp_path):
    project = Project(tmp_path / "project", specs=())
    project.commit({"specs/large.yaml": spec("large", more="estimate: true\nbatch_size: 20000")})
    project.write(CLONE)
    done, verdict = ci(project.root, "--base", "HEAD", "specs/large.yaml")
    (result,) = verdict["results"]
    assert (done.returncode, result["outcome"], result["delta"]["step_seconds"]) == (
        1,
        "regressed",
        None,
    )
    assert result["delta"]["peak_bytes"]["base"] > 10**10
    assert "clone" in result["delta"]["causes"][0]["code"]
