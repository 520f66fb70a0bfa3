"""The commands and their flags. docs/reference/commands.md is generated from their help."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path

import gradcost
from gradcost.cli.flags import comparing, measuring, operating, querying

SPEC_SUFFIXES = (".json", ".yaml", ".yml", ".toml")

_EPILOG = """\
To begin, measure your training script: gradcost run -- python train.py
For the flags of a command: gradcost COMMAND --help

The exit status is 0 on success, 1 if the job failed or a limit was exceeded,
and 2 for bad input or usage."""


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="gradcost",
        description="Measure or predict the memory and the time of a PyTorch training step.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"gradcost {gradcost.__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for group in (measuring, comparing, querying, operating):
        group.add_commands(commands)
    return parser


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    """What follows `--` is a command to measure, and flags that are not ours are a script's."""
    parser, ours, command = make_parser(), list(arguments), []
    if ours[:1] not in (["run"], ["submit"]):
        options = parser.parse_args(ours)
        if options.handler == "submit:sweep" and options.spec is None:
            options.spec = _swallowed_spec(options) or parser.error(
                "sweep needs a spec file, as in: gradcost sweep spec.yaml --batch-size 4,8"
            )
        return options
    if "--" in ours:
        cut = ours.index("--")
        # `--` may also stand before a spec's file whose name begins with a dash.
        if not (len(ours) == cut + 2 and ours[-1].lower().endswith(SPEC_SUFFIXES)):
            ours, command = ours[:cut], ours[cut + 1 :]
    options, unknown = parser.parse_known_args(ours)
    if unknown and not (options.spec and options.spec.suffix == ".py"):
        parser.error(
            f"unrecognized arguments: {' '.join(unknown)}. To measure a command, put it after --, "
            f"as in: gradcost {ours[0]} -- python train.py"
        )
    options.command = unknown + command
    return options


def _swallowed_spec(options: argparse.Namespace) -> Path | None:
    """A flag that takes several words also takes the spec's file after them."""
    for words in (options.strategy, options.batch_size):
        for word in words[1:]:
            if word.lower().endswith(SPEC_SUFFIXES) or os.path.isfile(word):
                words.remove(word)
                return Path(word)
    return None
