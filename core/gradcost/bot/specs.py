"""Find the specs on each side, and pair them."""

import glob
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gradcost.bot.trees import Tree
from gradcost.errors import SettingError, SpecError
from gradcost.schema.job import Failure
from gradcost.spec import Spec
from gradcost.spec.reader import read_spec


@dataclass(frozen=True)
class SpecFile:
    # From the repository's root.
    path: str
    spec: Spec | None
    failure: Failure | None = None

    @property
    def name(self) -> str:
        return self.spec.name if self.spec else self.path

    @property
    def folder(self) -> str:
        return Path(self.path).parent.as_posix()


# The base's and the head's.
Pair = tuple[SpecFile | None, SpecFile | None]


def from_root(root: Path, given: str) -> str:
    """A path or a glob as it was typed, counted from the repository's root."""
    path = Path(given).absolute()
    path = path.parent.resolve() / path.name
    if not path.is_relative_to(root):
        raise SettingError(
            f"The spec {given} is outside the repository, so the base commit has no version of "
            "it. Move it into the repository."
        )
    return path.relative_to(root).as_posix()


def paired(base: Tree, head: Tree, patterns: Sequence[str], are_required: bool) -> list[Pair]:
    """By path, or by name where a file was moved."""
    old, new = (
        {path: _read(tree, path) for p in patterns for path in _found(tree, p)}
        for tree in (base, head)
    )
    for pattern in patterns if are_required or not (old or new) else ():
        if not (_found(base, pattern) or _found(head, pattern)):
            raise SettingError(
                f"There is no spec {pattern}, in the working tree or in the base commit. Check "
                "the path, which is shown from the repository's root."
            )
    gone = {path: file for path, file in old.items() if path not in new}
    pairs: list[Pair] = []
    for path, file in new.items():
        moved = next((key for key, other in gone.items() if other.name == file.name), "")
        pairs.append((old.get(path) or gone.pop(moved, None), file))
    return pairs + [(file, None) for file in gone.values()]


def _found(tree: Tree, pattern: str) -> list[str]:
    if (tree.root / pattern).is_file():
        return [pattern]
    matches = glob.glob(pattern, root_dir=tree.root, recursive=True)
    return sorted(path for path in matches if (tree.root / path).is_file())


def _read(tree: Tree, path: str) -> SpecFile:
    try:
        spec = read_spec(tree.root / path)
        if spec.source is not None:
            raise SpecError("source: is set by gradcost ci itself. Remove it.")
        return SpecFile(path, spec)
    except SpecError as error:
        return SpecFile(path, None, Failure.of(error))
