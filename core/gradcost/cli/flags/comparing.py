"""The flags of `diff`, `ci` and `comment`."""

from argparse import ArgumentParser
from pathlib import Path

from gradcost.cli.flags.declare import (
    SERVICE_DEFAULT,
    Commands,
    add_command,
    add_file,
    add_json,
    add_switch,
    add_url,
)


def add_commands(commands: Commands) -> None:
    for add in (_diff, _ci, _comment):
        add(commands)


def _diff(commands: Commands) -> None:
    summary = "compare two profiles, and name the lines that changed the memory"
    diff = add_command(commands, "diff", "diff:diff", summary)
    either = "a file from `gradcost run --json`, or a job's id"
    diff.add_argument("base", metavar="BASE", help=f"the profile before the change: {either}")
    diff.add_argument("head", metavar="HEAD", help="the profile after the change, in either form")
    form = diff.add_mutually_exclusive_group()
    add_json(form)
    add_switch(form, "--markdown", "print Markdown in place of the text")
    add_url(diff, f"the service that has the jobs {SERVICE_DEFAULT}")


def _ci(commands: Commands) -> None:
    ci = add_command(
        commands,
        "ci",
        "ci:ci",
        "check whether the working tree needs more memory than a base commit",
        "It measures each spec on both, and exits with 1 on a regression.",
    )
    ci.add_argument(
        "specs",
        nargs="*",
        metavar="SPEC",
        help="spec files or quoted globs (default: `specs` in gradcost.toml or pyproject.toml)",
    )
    ci.add_argument(
        "--base",
        metavar="REF",
        help="the branch or commit to compare with (default: the pull request's base)",
    )
    add_json(ci)
    add_file(ci, "--markdown", "write the pull request comment to this file")
    add_file(ci, "--save", "write the result as JSON, for `gradcost comment` to post later")
    add_switch(ci, "--comment", "post the comment on the pull request, on GitHub or GitLab")
    _add_key(ci)
    add_url(ci, "measure on the workers of the service at this address (default: on this machine)")


def _comment(commands: Commands) -> None:
    summary = "post a saved result of `gradcost ci` on the pull request"
    comment = add_command(commands, "comment", "ci:comment", summary)
    comment.add_argument("file", type=Path, metavar="FILE", help="a file from `gradcost ci --save`")
    _add_key(comment)


def _add_key(command: ArgumentParser) -> None:
    command.add_argument(
        "--comment-key",
        default="",
        metavar="KEY",
        help="any word that keeps this comment apart from those of other CI jobs",
    )
