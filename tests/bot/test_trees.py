"""Finding the base and laying it out, in real repositories."""

import os

import pytest

from benchmarks.ci_project import Project
from gradcost.bot.base import base_commit
from gradcost.bot.forges import Event
from gradcost.bot.git import Git
from gradcost.bot.trees import base_tree, working_tree
from gradcost.errors import GitError, SettingError
from gradcost.schema.bundle import pack


@pytest.fixture
def upstream(tmp_path):
    """`feature` left `main` at `fork`, and each has gone on. `merge` is as GitHub makes it."""
    project = Project(tmp_path / "upstream")
    project.fork = project.commit({"a": "1"})
    project.git("tag", "-a", "v1", "-m", "v1")
    project.git("checkout", "--quiet", "-b", "feature")
    project.feature = [project.commit({"b": str(n)}) for n in range(3)]
    project.git("checkout", "--quiet", "main")
    project.tip = project.commit({"a": "2"})
    project.git("checkout", "--quiet", "-b", "merge")
    project.git("merge", "--quiet", "--no-ff", "feature", "-m", "Merge")
    project.git("checkout", "--quiet", "main")
    return project


def clone(upstream, branch, *options):
    root = upstream.root.parent / "clone"
    upstream.git("clone", "--quiet", "--branch", branch, *options, f"file://{upstream.root}", root)
    git = Git(root)
    return git, git.commit("HEAD")


@pytest.mark.parametrize("options", [(), ("--depth=1",), ("--single-branch",)])
@pytest.mark.parametrize("name", ["main", "origin/main", "v1", "HEAD~3", "HEAD^^^", "tip"])
def test_a_branch_is_held_against_where_it_left_the_base(upstream, options, name):
    git, head = clone(upstream, "feature", *options)
    refs = git("for-each-ref")
    assert base_commit(git, head, upstream.tip if name == "tip" else name, Event()) == upstream.fork
    assert git("for-each-ref") == refs
    assert "--depth=1" in options or not git.is_shallow


@pytest.mark.parametrize("name", [None, "origin/main", "HEAD^1"])
@pytest.mark.parametrize("is_known", [True, False])
def test_a_merge_commit_is_held_against_its_first_parent_though_the_base_moved(
    upstream, name, is_known
):
    git, head = clone(upstream, "merge", "--depth=1")
    newer = upstream.commit({"a": "3"})
    event = Event(merge_commit=head * is_known, base_commit=newer, base_branch="main")
    assert base_commit(git, head, name, event) == upstream.tip


def test_a_local_branch_that_is_behind_does_not_blame_this_one(upstream):
    git, _ = clone(upstream, "main")
    git("checkout", "--quiet", "-b", "mine")
    git("branch", "--force", "main", upstream.fork)
    assert base_commit(git, upstream.tip, "main", Event()) == upstream.tip


def test_a_base_that_cannot_be_found_is_refused(upstream):
    git, head = clone(upstream, "feature", "--depth=1")
    for name, words in [
        ("mian", "no branch, tag or commit"),
        ("HEAD~9", "does not go back"),
        ("--all", "no branch"),
    ]:
        with pytest.raises(GitError, match=words):
            base_commit(git, head, name, Event())
    with pytest.raises(SettingError, match="--base is missing"):
        base_commit(git, head, None, Event())


def test_the_base_has_its_own_submodules_and_the_checkout_is_left_as_it_was(tmp_path):
    inner, library, project = (Project(tmp_path / name) for name in ("inner", "library", "project"))
    library.git("submodule", "--quiet", "add", inner.root, "inner")
    library.commit({"version": "old"})
    project.git("submodule", "--quiet", "add", library.root, "vendor/library")
    project.git("submodule", "--quiet", "update", "--init", "--recursive")
    base = project.commit(
        {".gitignore": "_version.py\n_made/\n", ".gitattributes": "specs export-ignore\n"}
    )
    library.commit({"version": "new"})
    project.git("submodule", "--quiet", "update", "--remote")
    project.write(
        {
            "src/tinylm/_made/a.py": "",
            "src/tinylm/_version.py": "",
            "src/tinylm/new.py": "",
            "secret.json": "",
        }
    )

    def state():
        return [
            project.git(*command.split())
            for command in (
                "status --short --ignored",
                "worktree list",
                "submodule status --recursive",
            )
        ]

    before, git = state(), Git(project.root)
    with pytest.raises(KeyboardInterrupt), base_tree(git, base) as tree:
        assert (tree.root / "vendor/library/version").read_text() == "old"
        head = working_tree(git)
        assert head.is_dirty
        assert set(head.files) - set(tree.files) == {"src/tinylm/new.py"}
        assert {
            "src/tinylm/_version.py",
            "vendor/library/inner/specs/tiny.yaml",
            "specs/tiny.yaml",
        } < set(tree.files)
        raise KeyboardInterrupt
    assert state() == before
    assert not tree.root.exists()
    assert (project.root / "vendor/library/version").read_text() == "new"


def test_a_commit_gives_one_bundle_from_either_side_and_no_link_leads_out(tmp_path):
    project = Project(tmp_path / "project")
    (tmp_path / "outside").write_text("private")
    for name, target in {
        "out": tmp_path / "outside",
        "config": ".git/config",
        "alias": "specs",
    }.items():
        os.symlink(target, project.root / name)
    commit, git = project.commit(), Git(project.root)
    head = working_tree(git)
    assert head.files == [
        "alias/tiny.yaml",
        "specs/tiny.yaml",
        "src/tinylm/__init__.py",
        "src/tinylm/model.py",
    ]
    with base_tree(git, commit) as base:
        assert pack(base.root, base.files) == pack(head.root, head.files)
