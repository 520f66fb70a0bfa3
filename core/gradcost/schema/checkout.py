"""A folder that holds one commit's files, from which a job has to take the model's code."""

from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Self

from gradcost.profile import Value

_ASIDE = {"test", "tests", "stubs", "docs", "examples", "vendor", "third_party", "build"}


class Checkout(Value):
    root: Path
    # From the root: where the job runs, and the folders that packages are imported from.
    directory: str
    import_roots: list[str]
    # Its Python files, but for those of tests, examples and copies of other projects.
    code: list[str]
    # Another commit's folder, to which an editable install may point.
    other: Path | None = None

    @classmethod
    def of(
        cls,
        root: Path,
        files: Iterable[str],
        directory: str,
        roots: Iterable[str],
        other: Path | None = None,
    ) -> Self:
        paths = (PurePosixPath(file) for file in files if file.endswith(".py"))
        return cls(
            root=root,
            directory=directory,
            import_roots=[f for f in dict.fromkeys([*roots, ".", "src"]) if (root / f).is_dir()],
            code=[str(path) for path in paths if _ASIDE.isdisjoint(path.parts[:-1])],
            other=other,
        )

    @property
    def working_folder(self) -> Path:
        folder = self.root / self.directory
        return folder if folder.is_dir() else self.root

    @cached_property
    def _folders(self) -> dict[str, list[str]]:
        """For every way to end a file's path, what comes before."""
        folders = defaultdict(list)
        for parts in (path.split("/") for path in self.code):
            for cut in range(len(parts)):
                folders["/".join(parts[cut:])].append("/".join(parts[:cut]) or ".")
        return dict(folders)

    def import_root_of(self, file: str) -> str | None:
        """The folder, outside any package, from which a file such as `pkg/net.py` is imported."""
        folders = self._folders.get(file, ())
        outside = (f for f in folders if not (self.root / f / "__init__.py").exists())
        return min(outside, key=len, default=None)

    def factory_roots(self, spec_folder: str) -> list[Path]:
        """Where `gradcost run` would look for a factory's file."""
        return list(dict.fromkeys([self.working_folder, self.root / spec_folder]))
