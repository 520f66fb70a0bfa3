"""The commands and their flags."""

import argparse

import gradcost
from gradcost.cli.flags.measuring import add_comparing, add_fitting, add_measuring
from gradcost.cli.flags.querying import add_querying
from gradcost.cli.flags.serving import add_maintenance, add_serving, add_tokens


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="gradcost",
        description="Where every byte and millisecond of a PyTorch training step goes.",
        epilog="Exit status: 0 fine; 1 the job failed or a gate tripped; 2 bad input or usage.",
    )
    parser.add_argument("--version", action="version", version=f"gradcost {gradcost.__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    add_measuring(commands)
    add_fitting(commands)
    add_comparing(commands)
    add_querying(commands)
    add_serving(commands)
    add_tokens(commands)
    add_maintenance(commands)
    return parser
