"""The two sides as folders: the working tree as it is, and the base in a worktree."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from gradcost.bot.git import Git
from gradcost.errors import GitError

_SUBMODULE = "160000"
_GENERATED = (".py", ".so")


@dataclass(frozen=True, kw_only=True)
class Tree:
    side: Literal["base", "head"]
    root: Path
    commit: str
    # In ISO 8601.
    committed_at: str
    # From the root, submodules included.
    files: list[str]
    is_dirty: bool = False
    notes: list[str] = field(default_factory=list)


def working_tree(git: Git) -> Tree:
    if (commit := git.commit("HEAD")) is None:
        raise GitError("The repository has no commit yet. Make one, to compare with.")
    files = [*_tracked(git), *_new_code(git), *_generated(git)]
    is_dirty = bool(git("status", "--porcelain", "--untracked-files=no") or _new_code(git))
    return Tree(
        side="head",
        root=git.root,
        commit=commit,
        committed_at=git.date_of(commit),
        files=_plain(git.root, files),
        is_dirty=is_dirty,
    )


@contextmanager
def base_tree(git: Git, commit: str) -> Iterator[Tree]:
    with tempfile.TemporaryDirectory(prefix="gradcost-base-") as scratch:
        # With the checkout's own name, in case that is a package's.
        root = Path(scratch).resolve() / (git.root.name or "base")
        try:
            git("worktree", "add", "--quiet", "--detach", str(root), commit)
            notes = list(_fill_submodules(git, commit, root, Path(scratch) / ".index"))
            notes += _copy_generated(git, root)
            yield Tree(
                side="base",
                root=root,
                commit=commit,
                committed_at=git.date_of(commit),
                files=_plain(root, list(_walked(root))),
                notes=notes,
            )
        finally:
            git.maybe("worktree", "remove", "--force", "--force", str(root))


def _walked(root: Path) -> Iterator[str]:
    """Its files, and its links to folders."""
    for folder, folders, names in os.walk(root):
        links = [name for name in folders if Path(folder, name).is_symlink()]
        yield from (os.path.relpath(Path(folder, n), root) for n in names + links if n != ".git")


def _submodules(git: Git, commit: str) -> Iterator[tuple[str, str]]:
    for line in git.listed("ls-tree", "-r", commit):
        details, _, path = line.partition("\t")
        if details.startswith(_SUBMODULE):
            yield path, details.split()[2]


def _fill_submodules(git: Git, commit: str, root: Path, index: Path) -> Iterator[str]:
    """From the user's own copies, which need no credentials. One that is empty there stays so."""
    for path, pinned in _submodules(git, commit):
        if not (git.root / path / ".git").exists():
            if not (git.root / path).is_dir():
                yield (
                    f"The base commit's submodule {path} is not in the working tree, so the base "
                    "was measured with that folder empty."
                )
            continue
        inner = Git(git.root / path)
        inner("read-tree", inner.have(pinned), GIT_INDEX_FILE=str(index))
        inner("checkout-index", "--all", f"--prefix={root / path}/", GIT_INDEX_FILE=str(index))
        index.unlink()
        yield from _fill_submodules(inner, pinned, root / path, index)


def _tracked(git: Git) -> Iterator[str]:
    for path in git.listed("ls-files"):
        if (git.root / path / ".git").exists():
            yield from (f"{path}/{inner}" for inner in _tracked(Git(git.root / path)))
        else:
            yield path


def untracked(git: Git) -> Iterator[str]:
    """Ignored or not, submodules included. A folder in which nothing is tracked is one name."""
    yield from (path.rstrip("/") for path in git.listed("ls-files", "--others", "--directory"))
    for path, _ in _submodules(git, "HEAD"):
        if (git.root / path / ".git").exists():
            yield from (f"{path}/{inner}" for inner in untracked(Git(git.root / path)))


def _new_code(git: Git) -> list[str]:
    """Other untracked files may be anything, credentials too, so they go into no bundle."""
    found = git.listed("ls-files", "--others", "--exclude-standard", "--", "*.py")
    return [path for path in found if "/site-packages/" not in path]


def _generated(git: Git) -> list[str]:
    """What a build leaves inside packages, such as `_version.py`."""
    ignored = git.listed("ls-files", "--others", "--ignored", "--exclude-standard", "--directory")
    inside = (git.root / p for p in ignored if (git.root / p).with_name("__init__.py").exists())
    files = (f for path in inside for f in (path.rglob("*") if path.is_dir() else [path]))
    return [f.relative_to(git.root).as_posix() for f in files if f.suffix in _GENERATED]


def _copy_generated(git: Git, root: Path) -> list[str]:
    copied = [p for p in _generated(git) if not (root / p).exists()]
    for path in copied:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(git.root / path, root / path)
    note = (
        "The base commit was measured with the working tree's build products, such as "
        f"{next(iter(copied), '')}, so a change in compiled code does not show."
    )
    return [note] * any(path.endswith(".so") for path in copied)


def _plain(root: Path, paths: list[str]) -> list[str]:
    """A link counts as what it points to, if that is inside the tree."""
    known, files = set(paths), set()
    for path in known:
        real = (root / path).resolve()
        if not real.is_relative_to(root):
            continue
        inner = real.relative_to(root).as_posix()
        if real.is_file() and inner in known:
            files.add(path)
        elif real.is_dir() and (root / path).is_symlink():
            below = (other for other in known if other.startswith(f"{inner}/"))
            files.update(
                path + other[len(inner) :] for other in below if not (root / other).is_symlink()
            )
    return sorted(path for path in files if (root / path).is_file())
