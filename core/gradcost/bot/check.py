"""Measure the base and the working tree, and judge each spec."""

import re
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from time import time_ns
from typing import get_args

from gradcost.bot.base import base_commit
from gradcost.bot.config import Config, read_config
from gradcost.bot.data import lent_data
from gradcost.bot.forges import Event, Forge
from gradcost.bot.gate import Measured, judged
from gradcost.bot.git import Git
from gradcost.bot.measurer import Measurer, Setting, Task
from gradcost.bot.specs import Pair, SpecFile, from_root, paired
from gradcost.bot.trees import Tree, base_tree, working_tree
from gradcost.bot.verdict import ACCEPTING_LABEL, Outcome, Result, Verdict
from gradcost.errors import SettingError


def check(
    base_name: str | None, given: Sequence[str], measurer: Measurer, forge: Forge | None
) -> Verdict:
    git = Git.around(Path.cwd())
    head, event = working_tree(git), forge.event if forge else Event()
    patterns = [from_root(git.root, pattern) for pattern in given]
    with base_tree(git, base_commit(git, head.commit, base_name, event)) as base:
        newer = read_config(head.root, "the working tree")
        config, notes = _base_config(base, newer)
        if not (patterns := patterns or list(dict.fromkeys(config.specs + newer.specs))):
            raise SettingError(
                "No spec is named. Pass spec files as arguments, or list them as `specs` in "
                "gradcost.toml."
            )
        pairs = paired(base, head, patterns, are_required=bool(given))
        setting = Setting(
            working_tree=git.root,
            directory=Path.cwd().resolve().relative_to(git.root).as_posix(),
            # These say where things are, and loosen nothing, so the head's count too.
            roots=list(dict.fromkeys(newer.roots + config.roots)),
            exclude=newer.exclude,
            repository=forge.repository if forge else _repository(git),
            base_commit=base.commit,
            branches=_branches(git, base_name, event),
        )
        results = _results(pairs, base, head, measurer, setting, config)
    outcomes = {result.outcome for result in results}
    accepted = "regressed" in outcomes and forge is not None and ACCEPTING_LABEL in forge.labels()
    return Verdict(
        results=sorted(results, key=lambda result: get_args(Outcome).index(result.outcome)),
        passed="head_failed" not in outcomes and (accepted or "regressed" not in outcomes),
        accepted=accepted,
        base_commit=base.commit,
        head_commit=event.head_commit or head.commit,
        measured_commit=head.commit,
        is_dirty=head.is_dirty,
        notes=[*notes, *base.notes, *_notes(config, pairs, results, measurer.is_local)],
    )


def _base_config(base: Tree, newer: Config) -> tuple[Config, list[str]]:
    """The gate is the base's, or a pull request could loosen its own."""
    try:
        config = read_config(base.root, "the base")
    except SettingError as error:
        # Otherwise the pull request that mends them could never pass.
        return Config(), [
            f"The default limits apply, because the base commit's settings cannot be read. {error}"
        ]
    places = {"specs", "roots", "exclude"}
    if config.model_dump(exclude=places) == newer.model_dump(exclude=places):
        return config, []
    return config, [
        (
            "This change edits gradcost's limits. The check uses the base commit's limits, and the "
            "new ones apply once they are merged."
        )
    ]


def _results(
    pairs: list[Pair], base: Tree, head: Tree, measurer: Measurer, setting: Setting, config: Config
) -> list[Result]:
    def measured(
        tree: Tree, tasks: dict[int, Task], files: list[SpecFile | None]
    ) -> list[Measured | None]:
        done = dict(zip(tasks, measurer.measure(tree, list(tasks.values()), setting), strict=True))
        return [
            done.get(i, Measured(failure=file.failure)) if file else None
            for i, file in enumerate(files)
        ]

    olds, news = ([pair[side] for pair in pairs] for side in (0, 1))
    began_ns = time_ns()
    heads = measured(
        head, {i: Task(f.spec, f.folder) for i, f in enumerate(news) if f and f.spec}, news
    )
    tasks = {
        index: Task(file.spec, file.folder, own.profile.environment)
        for index, (file, own) in enumerate(zip(olds, heads, strict=True))
        if file and file.spec and own and own.profile
    }
    reads_data = measurer.is_local and any(task.spec.needs_code for task in tasks.values())
    loan = lent_data(Git(head.root), base.root, began_ns, base.notes)
    with loan if reads_data else nullcontext():
        bases = measured(base, tasks, olds)
    results = []
    for old, new, before, after in zip(olds, news, bases, heads, strict=True):
        # By the base's name, or renaming a spec would shed its limits.
        known, shown = old or new, new if new and (new.spec or not old) else old
        assert known and shown
        results.append(
            judged(shown.name, shown.path, before, after, config.gate(known.name, known.path))
        )
    return results


def _notes(
    config: Config, pairs: list[Pair], results: list[Result], is_local: bool
) -> Iterator[str]:
    for spec in (new.spec for _, new in pairs if new and new.spec):
        yield from (f"{spec.name} {t.unsteadiness}" for t in spec.techniques if t.unsteadiness)
    known = {key for pair in pairs for file in pair if file for key in (file.name, file.path)}
    if unused := ", ".join(key for key in config.spec if key not in known):
        yield (
            f"gradcost's settings have limits for {unused}, but no spec here has that name or "
            "path. Correct the name, or remove those limits."
        )
    lacking = {r.outcome for r in results if r.error and "FileNotFoundError" in r.error.message}
    if lacking and not is_local:
        yield (
            "A file was not found. The service's workers get no data files that git ignores or "
            "does not track. Put such files on the workers, and name them by absolute paths."
        )
    elif "base_failed" in lacking:
        yield (
            "The base commit's run did not find a file. That run gets the working tree's "
            "untracked and ignored data, but no untracked code, no build folders, and nothing "
            "that the head's run wrote. Commit the file, or create it before gradcost ci runs."
        )


def _repository(git: Git) -> str:
    """Only the end of the remote's URL, which may have a password at its start."""
    url = (git.remote and git.maybe("remote", "get-url", git.remote)) or ""
    match = re.search(r"([\w.-]+/[\w.-]+?)(\.git)?/*$", url)
    return match[1] if match else git.root.name


def _branches(git: Git, base_name: str | None, event: Event) -> dict[str, str | None]:
    is_branch = base_name and not re.search(r"^HEAD$|^[0-9a-f]{7,}$|[~^]", base_name)
    base = base_name.removeprefix(f"{git.remote}/") if base_name and is_branch else None
    return {
        "base": base or event.base_branch,
        "head": event.branch or git.maybe("symbolic-ref", "--quiet", "--short", "HEAD"),
    }
