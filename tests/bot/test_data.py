"""What the base's worktree gets of the files that git does not track."""

import os
import shutil
from contextlib import contextmanager
from time import time_ns

import pytest

from benchmarks.ci_project import Project
from gradcost.bot import data
from gradcost.bot.git import Git
from gradcost.bot.trees import base_tree, working_tree


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path / "project")
    project.commit({".gitignore": "data\nout\n*.bin\n.venv\nbuild\n__pycache__\n"})
    return project


@contextmanager
def lent(project, commit="HEAD", began_ns=None):
    git = Git(project.root)
    with (
        base_tree(git, git.commit(commit)) as tree,
        data.lent_data(git, tree.root, began_ns or time_ns(), tree.notes),
    ):
        yield tree


def contents(folder):
    walked = os.walk(folder, followlinks=True)
    paths = (os.path.join(inner, name) for inner, _, names in walked for name in names)
    names = (os.path.relpath(path, folder) for path in paths)
    return {name: (folder / name).read_bytes() for name in names if not name.startswith(".git")}


def test_the_base_gets_data_but_no_code_and_no_bundle_gets_either(project):
    tracked = set(contents(project.root))
    project.commit({"later.txt": "", "fresh/README": ""})
    given = [
        "data/train.bin",
        "data/build/a.txt",
        "specs/t.bin",
        "fresh/t.bin",
        "w.pth",
        "new.yaml",
    ]
    code = ["data/prepare.py", "data/fast.so", "__pycache__/a.pyc", "build/lib/a.json", "run.sh"]
    code += [".venv/pyvenv.cfg", ".venv/share/a.txt", "data/a.egg-info/PKG-INFO", "data/tool"]
    project.write({name: name for name in [*given, *code, "lib/tinylm/model.py"]})
    (project.root / "data/tool").chmod(0o755)
    (project.root / "out").mkdir()
    os.mkfifo(project.root / "data/pipe")
    with lent(project, "HEAD^") as tree:
        found = contents(tree.root)
        assert {n: found[n] for n in found.keys() - tracked} == {n: n.encode() for n in given}
        assert [(tree.root / name).exists() for name in ("out", "lib")] == [True, False]
        assert set(given).isdisjoint(tree.files + working_tree(Git(project.root)).files)


def test_the_bases_own_version_of_a_file_stays(project):
    project.commit({"sizes.json": "old"})
    project.git("rm", "--quiet", "sizes.json")
    project.commit()
    project.write({"sizes.json": "new"})
    with lent(project, "HEAD^") as tree:
        assert (tree.root / "sizes.json").read_text() == "old"


def test_a_base_that_writes_and_deletes_leaves_the_users_files_alone(project, monkeypatch):
    monkeypatch.setattr(data, "MOST_COPIED_BYTES", 100)
    project.write({"out/log": "mine", "out/last.pt": "0" * 200, "data/train.bin": "1" * 200})
    before = contents(project.root)
    with lent(project) as tree:
        assert (tree.root / "data/train.bin").samefile(project.root / "data/train.bin")
        for name in ("out/log", "out/new", "data/new"):
            (tree.root / name).write_text("the base's")
        shutil.rmtree(tree.root / "out")
    assert (contents(project.root), tree.notes, tree.root.exists()) == (before, [], False)


def test_a_write_through_a_link_is_told(project, monkeypatch):
    monkeypatch.setattr(data, "MOST_COPIED_BYTES", 0)
    project.write({"out/last.pt": "mine"})
    os.utime(project.root / "out/last.pt", (0, 0))
    with lent(project) as tree:
        (tree.root / "out/last.pt").write_text("the base's")
    assert "changed out/last.pt in the working tree" in tree.notes[0]


def test_what_the_heads_run_wrote_is_kept_from_the_base(project):
    project.write({"data/raw.txt": "", "data/tokens.cache": "", "data/skewed.txt": ""})
    for name, seconds in (("raw.txt", 100), ("tokens.cache", 300), ("skewed.txt", 2**33)):
        os.utime(project.root / "data" / name, (seconds, seconds))
    with lent(project, began_ns=200 * 10**9) as tree:
        assert sorted(os.listdir(tree.root / "data")) == ["raw.txt", "skewed.txt"]


def test_a_large_folder_is_one_link_unless_it_holds_code(project, monkeypatch):
    monkeypatch.setattr(data, "MOST_ENTRIES", 10)
    files = [f"data/{folder}/{n}.jpg" for folder in ("plain", "mixed") for n in range(20)]
    project.write(
        dict.fromkeys([*files, "data/mixed/deep/labels.py", "data/mixed/deep/a", "out/log"], "mine")
    )
    before = contents(project.root)
    with lent(project) as tree:
        assert contents(tree.root).keys() == before.keys() - {"data/mixed/deep/labels.py"}
        folders = ("data", "data/plain", "data/mixed", "out")
        assert [name for name in folders if (tree.root / name).is_symlink()] == ["data/plain"]
    assert contents(project.root) == before


def test_links_lead_neither_to_the_heads_code_nor_to_the_users_folders(project, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    (disk / "train.bin").write_text("mine")
    links = {project.root / "data": disk, project.root / "alias": "src", disk / "loop": disk}
    for link, target in (
        links | {project.root / "up": "..", project.root / "self": "self"}
    ).items():
        link.symlink_to(target)
    project.write({"src/tinylm/model.py": "edited"})
    with lent(project) as tree:
        assert (tree.root / "alias/tinylm/model.py").read_text() != "edited"
        assert not (tree.root / "up").exists()
        assert os.listdir(tree.root / "data") == ["train.bin"]
        (tree.root / "data/train.bin").unlink()
    assert (disk / "train.bin").read_text() == "mine"


def test_nothing_is_put_below_a_link_that_the_base_tracks(project, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    (project.root / "store").symlink_to(disk)
    project.commit()
    (project.root / "store").unlink()
    project.commit()
    project.write({"store/deep/train.bin": ""})
    with lent(project, "HEAD^"):
        assert os.listdir(disk) == []


def test_a_submodules_data_is_found(project, tmp_path):
    project.git("submodule", "--quiet", "add", Project(tmp_path / "library").root, "vendor")
    project.commit()
    project.write({"vendor/table.bin": "1"})
    with lent(project) as tree:
        assert (tree.root / "vendor/table.bin").read_text() == "1"
