"""The flags in docs/reference/commands.md. `python -m tests.docs.command_tables` writes them."""

import argparse
import re
from textwrap import fill

from gradcost.cli.flags import make_parser
from tests.support.specs import ROOT

PAGE = ROOT / "docs/reference/commands.md"
_MARK = f"python -m {__spec__.name} -->\n"
# What the help leaves bare, and a page sets as code.
_CODE = re.compile(r"`[^`]*`|'\{.*\}'|(?<![\w-])--[a-z-]*|GRADCOST_\w+|http://[\d.:]+|~/[\w./]+")


def commands(parser=None, name="gradcost"):
    """Each command that runs something, with its whole name."""
    for action in (parser or make_parser())._actions:
        if isinstance(action, argparse._SubParsersAction):
            for word, command in action.choices.items():
                inner = list(commands(command, f"{name} {word}"))
                yield from inner or [(f"{name} {word}", command)]


def flags_of(command):
    return [action for action in command._actions if action.dest != "help"]


def page_text():
    start, mark, _ = PAGE.read_text(encoding="utf-8").partition(_MARK)
    assert mark, f"{PAGE} has lost the comment after which its tables begin."
    return start + mark + "".join(_section(*command) for command in commands())


def _section(name, command):
    text, _, example = command.description.partition(", as in: ")
    text = _marked(text) + f", as in `{example}`." * bool(example)
    rows = [f"| {_names(action)} | {_meaning(action)} |\n" for action in flags_of(command)]
    prose = fill(text, 120, break_on_hyphens=False)
    return f"\n## `{name}`\n\n{prose}\n\n| Argument | Meaning |\n|---|---|\n{''.join(rows)}"


def _names(action):
    value = "" if action.nargs == 0 else action.metavar or action.dest.upper()
    if not action.option_strings:
        return f"`{value}{'...' * (action.nargs in ('*', '+'))}`"
    return ", ".join(f"`{flag} {value}".strip() + "`" for flag in action.option_strings)


def _meaning(action):
    text = _marked(action.help % vars(action))
    return text[0].upper() + text[1:]


def _marked(text):
    return _CODE.sub(lambda code: f"`{code[0].strip('`')}`", text)


if __name__ == "__main__":
    PAGE.write_text(page_text(), encoding="utf-8")
