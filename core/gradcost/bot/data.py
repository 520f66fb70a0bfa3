"""Give the base's worktree the data that git does not track, such as `data/train.bin`.

A link to an ignored folder would be quickest, but the base could then import the working tree's
code from it, and empty the user's output folder. So folders are real, small files are copies, and
large files are links, whose removal costs the user nothing. Only a folder with too many entries for
that is one link, and only if it holds no code.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from time import time_ns

from gradcost.bot.git import Git
from gradcost.bot.trees import untracked

MOST_COPIED_BYTES = 128 * 2**20
MOST_ENTRIES = 5_000

_CODE = (
    *(".py", ".pyc", ".pyo", ".pyw", ".pyz", ".pyx", ".ipynb", ".egg", ".whl", ".sh"),
    *(".so", ".pyd", ".dylib", ".dll", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp"),
    *(".egg-info", ".dist-info"),
)
_OF_TOOLS = {
    *(".git", "__pycache__", "site-packages", "dist-packages", "node_modules", "__pypackages__"),
    *(".tox", ".nox", ".eggs", ".mypy_cache", ".ruff_cache", ".pytest_cache"),
}
# Deeper down in a data set, these are ordinary words.
_OF_BUILDS = {"build", "_build", "dist"}
_MARKS_OF_ENVIRONMENTS = ("pyvenv.cfg", "conda-meta")


@contextmanager
def lent_data(git: Git, root: Path, head_began_ns: int, notes: list[str]) -> Iterator[None]:
    """What the head's run wrote is its output, or a cache in its format, so the base lacks it."""
    loan = _Loan(git.root, root, range(head_began_ns, time_ns()))
    loan.lay_out(list(untracked(git)))
    yield
    if written := [path for path, before in loan.links.items() if _written_ns(path) != before]:
        notes.append(
            f"The base's run changed {written[0].relative_to(git.root)} in the working tree, which "
            "was too large to copy for it. Have the script write somewhere else."
        )


class _Loan:
    def __init__(self, working_tree: Path, root: Path, heads_run: range) -> None:
        self._working_tree, self._root, self._heads_run = working_tree, root, heads_run
        self._files: list[tuple[int, Path]] = []
        self._is_plain: dict[str, bool] = {}
        # What the base can write to, and when that was last written.
        self.links: dict[Path, int | None] = {}

    def lay_out(self, names: list[str]) -> None:
        """Level by level and the smallest first, so that a data set cannot crowd out the rest."""
        tops = [name for name in names if name.rpartition("/")[2] not in _OF_BUILDS]
        parents = {parent for parent in set(map(os.path.dirname, tops)) if self._made(parent)}
        level = [self._working_tree / name for name in tops if os.path.dirname(name) in parents]
        entries = MOST_ENTRIES
        while level:
            folders = [(_listed(path), path) for path in level if self._takes_folder(path)]
            level = []
            for inner, folder in sorted(folders, key=lambda pair: len(pair[0])):
                if len(inner) > entries and self._can_link(folder):
                    self._link(folder)
                elif self._made(folder.relative_to(self._working_tree).as_posix()):
                    entries = max(entries - len(inner), 0)
                    level += [folder / entry.name for entry in inner]
        self._place_files()

    def _own(self, path: Path) -> Path:
        return self._root / path.relative_to(self._working_tree)

    def _made(self, name: str) -> bool:
        """Never below a link that the base tracks, which may lead to the user's files."""
        folder = self._root / name
        with suppress(OSError, RuntimeError):
            if folder.resolve() == folder:
                folder.mkdir(parents=True, exist_ok=True)
                return True
        return False

    def _takes_folder(self, path: Path) -> bool:
        """Deals with all else, and says whether it is a folder of data."""
        if _is_code(path.name):
            return False
        # What cannot be read here, the head could not read either.
        with suppress(OSError, RuntimeError):
            if path.is_symlink() and not self._follows(path):
                return False
            if path.is_dir():
                is_environment = any((path / mark).exists() for mark in _MARKS_OF_ENVIRONMENTS)
                is_scratch = path.resolve() == self._root.parent
                return not (is_environment or is_scratch or _holds_only_code(str(path)))
            status = path.stat()
            is_program = status.st_mode & 0o111 and not path.suffix
            if path.is_file() and not is_program and status.st_mtime_ns not in self._heads_run:
                self._files.append((status.st_size, path))
        return False

    def _follows(self, link: Path) -> bool:
        """A link to another place in the repository leads to the base's own version of that."""
        target = link.resolve()
        if target.is_relative_to(self._working_tree):
            self._own(link).symlink_to(self._own(target))
            return False
        return not any(above.resolve().is_relative_to(target) for above in link.parents)

    def _can_link(self, folder: Path) -> bool:
        if os.path.lexists(self._own(folder)):
            return False
        is_elsewhere = not folder.resolve().is_relative_to(self._working_tree)
        return is_elsewhere or self._is_plain_data(str(folder))

    def _is_plain_data(self, folder: str) -> bool:
        """By names alone, because a million calls of `stat` would be slow."""
        if folder not in self._is_plain:
            is_output = (_written_ns(folder) or 0) in self._heads_run
            self._is_plain[folder] = not is_output and all(map(self._is_data, _listed(folder)))
        return self._is_plain[folder]

    def _is_data(self, entry: os.DirEntry[str]) -> bool:
        if _is_code(entry.name):
            return False
        if entry.is_symlink():
            is_inside = Path(os.path.realpath(entry)).is_relative_to(self._working_tree)
            return not (is_inside and entry.is_dir())
        return not entry.is_dir() or self._is_plain_data(entry.path)

    def _place_files(self) -> None:
        left_bytes = MOST_COPIED_BYTES
        for index, (size, path) in enumerate(sorted(self._files, key=lambda file: file[0])):
            if os.path.lexists(own := self._own(path)):
                continue
            if (left_bytes := left_bytes - size) < 0 or index >= MOST_ENTRIES:
                self._link(path)
            else:
                with suppress(OSError):
                    shutil.copy2(path, own)

    def _link(self, path: Path) -> None:
        with suppress(OSError):
            self._own(path).symlink_to(path)
            self.links[path] = _written_ns(path)


def _is_code(name: str) -> bool:
    return name.endswith(_CODE) or name in _OF_TOOLS


def _holds_only_code(folder: str) -> bool:
    """Emptied of it, such a folder would hide the base's own package of that name."""
    entries = _listed(folder)
    others = (entry for entry in entries if not _is_code(entry.name))
    return bool(entries) and all(
        e.is_dir(follow_symlinks=False) and _holds_only_code(e.path) for e in others
    )


def _listed(folder: str | Path) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(folder))
    except OSError:
        return []


def _written_ns(path: str | Path) -> int | None:
    try:
        return os.stat(path).st_mtime_ns
    except OSError:
        return None
