"""Declare a command, the flags that many commands have, and the kinds of value that flags take."""

import argparse
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

from gradcost.settings import DEFAULT_URL
from gradcost.units import parse_age, parse_size

# What `add_subparsers` returns, and a parser or a group of its flags. argparse names neither.
Commands: TypeAlias = Any
Flags: TypeAlias = Any

SERVICE_DEFAULT = f"(default: GRADCOST_URL, or {DEFAULT_URL})"


def add_command(
    commands: Commands, name: str, handler: str, summary: str, details: str = ""
) -> argparse.ArgumentParser:
    """`handler` is `module:function` in `gradcost.cli`. `details` shows in the command's help."""
    description = f"{summary[0].upper()}{summary[1:]}. {details}".strip()
    # An abbreviation that works today would break when a flag with the same start is added.
    command = commands.add_parser(name, help=summary, description=description, allow_abbrev=False)
    command.set_defaults(handler=handler)
    return command  # type: ignore[no-any-return]


def add_file(command: Flags, flag: str, text: str) -> None:
    command.add_argument(flag, type=Path, metavar="FILE", help=text)


def add_switch(command: Flags, flag: str, text: str) -> None:
    command.add_argument(flag, action="store_true", help=text)


def add_list(command: Flags, *flags: str, text: str) -> None:
    command.add_argument(*flags, action="extend", nargs="+", default=[], metavar="LIST", help=text)


def add_json(command: Flags) -> None:
    add_switch(command, "--json", "print one JSON document in place of the text")


def add_url(command: Flags, text: str = f"the service's address {SERVICE_DEFAULT}") -> None:
    command.add_argument("--url", help=text)


def _explained(read: Callable[[str], object]) -> Callable[[str], object]:
    """argparse would drop the message of a ValueError."""

    def explained(text: str) -> object:
        try:
            return read(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return explained


size, age = _explained(parse_size), _explained(parse_age)


def port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port. Use 0 to 65535.")
    return int(text)


def count(text: str) -> int:
    if not text.isdecimal() or len(text) > 15:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a count. Write a whole number with digits only, such as 8."
        )
    return int(text)


def device(text: str) -> str:
    return re.sub(r"^gpu\b", "cuda", text.lower())
