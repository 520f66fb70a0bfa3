"""Run git in one repository."""

import os
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from gradcost.errors import GitError

# A hook that runs gradcost sets these, and they would hold for every repository that it touches.
_OF_A_HOOK = ("GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE")


def _trusted(folder: Path) -> dict[str, str]:
    """In a container, a CI job's checkout belongs to another user, and git refuses to find it.

    The job runs that checkout's code anyway. A repository that is named is not refused, whereas
    `-c safe.directory` counts only from git 2.38 on, and the user's config is not ours to change.
    """
    workspace = os.environ.get("GITHUB_WORKSPACE") or os.environ.get("CI_PROJECT_DIR")
    if not (workspace or os.environ.get("CI")):
        return {}
    folder = folder.resolve()
    above = [p for p in folder.parents if workspace and p.is_relative_to(Path(workspace).resolve())]
    root = next((path for path in (folder, *above) if (path / ".git").exists()), None)
    return {"GIT_DIR": str(root / ".git"), "GIT_WORK_TREE": str(root)} if root else {}


@dataclass(frozen=True)
class Git:
    root: Path

    @classmethod
    def around(cls, folder: Path) -> Self:
        try:
            return cls(Path(cls(folder)("rev-parse", "--show-toplevel")).resolve())
        except GitError as error:
            if "safe.directory" in str(error):
                raise GitError(str(error).removesuffix(".")) from None
            raise GitError(f"{error} Run gradcost ci inside a git checkout.") from None

    def __call__(self, *arguments: str, **variables: str) -> str:
        environment = {name: value for name, value in os.environ.items() if name not in _OF_A_HOOK}
        try:
            done = subprocess.run(
                ["git", "-c", f"core.hooksPath={os.devnull}", "-c", "gc.auto=0", *arguments],
                cwd=self.root,
                env=environment
                | {"GIT_TERMINAL_PROMPT": "0", "GIT_OPTIONAL_LOCKS": "0"}
                | _trusted(self.root)
                | variables,
                stdin=subprocess.DEVNULL,
                capture_output=True,
            )
        except OSError as error:
            raise GitError(f"git cannot be run: {error.strerror}. Install it.") from None
        if done.returncode:
            said = done.stderr.decode(errors="replace").strip()[-1000:].rstrip(".")
            raise GitError(f"git {arguments[0]} failed: {said}.")
        return os.fsdecode(done.stdout).removesuffix("\n")

    def maybe(self, *arguments: str) -> str | None:
        try:
            return self(*arguments)
        except GitError:
            return None

    def listed(self, *arguments: str) -> list[str]:
        """For a command that takes `-z`."""
        return [line for line in self(arguments[0], "-z", *arguments[1:]).split("\0") if line]

    def commit(self, name: str) -> str | None:
        return self.maybe(
            "rev-parse", "--verify", "--quiet", "--end-of-options", f"{name}^{{commit}}"
        )

    def date_of(self, commit: str) -> str:
        return self("show", "--no-patch", "--no-show-signature", "--format=%cI", commit).strip()

    def parents(self, commit: str) -> list[str]:
        """From the object itself, because a shallow clone hides those that it lacks."""
        header = self("cat-file", "commit", commit).partition("\n\n")[0]
        return [line.split()[1] for line in header.splitlines() if line.startswith("parent ")]

    @property
    def is_shallow(self) -> bool:
        return self("rev-parse", "--is-shallow-repository") == "true"

    @property
    def remote(self) -> str | None:
        remotes = self("remote").split()
        return "origin" if "origin" in remotes else next(iter(remotes), None)

    def fetch(self, *commits: str, depth: str = "--depth=1") -> None:
        """It adds objects, and moves no ref. A whole clone stays whole."""
        if (remote := self.remote) is None:
            raise GitError(
                f"The clone lacks the commit {commits[0]}, and has no remote to fetch it from. "
                "Add a remote, or name a commit that the clone has with --base."
            )
        quietly = ("--quiet", "--no-tags", "--no-write-fetch-head", "--no-recurse-submodules")
        self("fetch", *quietly, *[depth] * self.is_shallow, remote, *commits)

    def have(self, commit: str) -> str:
        if self.commit(commit) is None:
            self.fetch(commit)
        return commit
