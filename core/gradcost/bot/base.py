"""Find the commit to compare with, in a clone that may lack it.

A merge commit is held against its first parent, and a branch against the point where it left the
base. Against the base's tip, what others have merged since would pass for the branch's doing.
"""

import re

from gradcost.bot.forges import Event
from gradcost.bot.git import Git
from gradcost.errors import GitError, SettingError

_DEEPER = ("--deepen=50", "--deepen=1000", "--unshallow")
_ANCESTOR = re.compile(r"(?P<start>.+?)(?P<steps>([~^]\d*)*)")


def base_commit(git: Git, head: str, asked: str | None, event: Event) -> str:
    if event.merge_commit == head and git.parents(head)[1:]:
        of_the_request = (None, event.base_commit, event.base_branch, f"origin/{event.base_branch}")
        if asked in of_the_request:
            return git.have(git.parents(head)[0])
    name = asked or event.base_commit or event.base_branch
    if not name:
        raise SettingError("--base is missing, and no pull request names one. Try --base main.")
    return _fork_point(git, head, _resolved(git, name), name)


def _resolved(git: Git, name: str) -> str:
    if found := git.commit(name):
        # A local branch that is behind would blame this one for what others have pushed.
        upstream = None if name == "HEAD" else git.commit(f"{name}@{{upstream}}")
        return upstream if upstream and git.maybe("merge-base", found, upstream) == found else found
    match = _ANCESTOR.fullmatch(name)
    assert match is not None
    commit = git.commit(match["start"]) or _from_remote(git, match["start"])
    for sign, digits in re.findall(r"([~^])(\d*)", match["steps"]):
        count = int(digits or 1)
        for parent in [1] * count if sign == "~" else [count] * bool(count):
            if len(parents := git.parents(commit)) < parent:
                raise GitError(
                    f"--base is {name}, but the history does not go back that far. Name a later "
                    "commit, or a branch such as main."
                )
            commit = git.have(parents[parent - 1])
    return commit


def _from_remote(git: Git, name: str) -> str:
    remote = git.remote
    if re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", name):
        return git.have(name)
    if remote is not None:
        if found := git.commit(f"{remote}/{name}"):
            return found
        short = name.removeprefix(f"{remote}/")
        refs = (f"refs/heads/{short}", f"refs/tags/{short}^{{}}", f"refs/tags/{short}")
        listed = dict(line.split()[::-1] for line in git("ls-remote", remote, *refs).splitlines())
        for ref in filter(listed.__contains__, refs):
            return git.have(listed[ref])
    raise GitError(
        f"--base is {name!r}, which is no branch, tag or commit here or on the remote. `git "
        "branch --all` lists the branches."
    )


def _fork_point(git: Git, head: str, tip: str, name: str) -> str:
    if tip == head or tip in git.parents(head):
        return tip
    for depth in (*_DEEPER, None):
        if found := git.maybe("merge-base", head, tip):
            return found
        if depth is None or not git.is_shallow:
            break
        # The head may be a local commit, which the remote does not know.
        try:
            git.fetch(tip, head, depth=depth)
        except GitError:
            git.fetch(tip, depth=depth)
    raise GitError(
        f"--base is {name}, which has no history in common with HEAD. Name the branch that this "
        "work started from."
    )
