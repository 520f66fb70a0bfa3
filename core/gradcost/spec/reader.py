"""Turn a file, or the bytes of a request, into a spec."""

import json
import os
import re
import tomllib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from gradcost.errors import SpecError, SpecTooLargeError
from gradcost.spec.document import MAX_DEPTH, MAX_SPEC_BYTES, TOO_DEEP, Pairs, duplicate_key
from gradcost.spec.names import Place
from gradcost.spec.root import Spec, parse_spec
from gradcost.spec.yaml_text import load_yaml

T = TypeVar("T")

_SUFFIXES = {".json": "json", ".yaml": "yaml", ".yml": "yaml", ".toml": "toml"}
# What copying from a web page or from Python brings along, and a parser's message does not name.
_PASTED = {
    "\u00a0": "a no-break space. Retype it as an ordinary one.",
    "[\u201c\u201d]": "a curly quote. Retype it as a straight one.",
    r"[:=] *\(\d+ *,": "a tuple. Write a list, in square brackets.",
    "^```": "a Markdown fence. Remove it.",
}
_TOML_TABLE = re.compile(r"^(\[\[?) *([\w.\"-]+) *\]\]? *(?:#.*)?$", re.MULTILINE)
_TOML_DEEP_KEY = re.compile(
    rf"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){{{MAX_DEPTH}}}"""
)
_TOML_KEY = re.compile(r"^[\w.\"-]+\s*=", re.MULTILINE)


def read_spec(path: str | os.PathLike[str]) -> Spec:
    """Read a JSON, YAML or TOML file. Without one of their suffixes, the content decides."""
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_SPEC_BYTES + 1)
    except OSError as error:
        raise SpecError(f"Cannot read the spec {os.fspath(path)}: {error.strerror}.") from None
    suffix = Path(path).suffix.lower()
    try:
        return load_spec(content, _SUFFIXES.get(suffix))
    except SpecError:
        if suffix != ".py":
            raise
        name = Path(path).name
        raise SpecError(
            f"{name} is a Python script, but a spec is needed here. Write a YAML file that names "
            f"the script, and give that file: model: {{kind: script, command: [python, {name}]}}"
        ) from None


def load_spec(content: bytes, syntax: str | None = None) -> Spec:
    return load(content, syntax, parse_spec)


def load(content: bytes, syntax: str | None, parse: Callable[[object], T]) -> T:
    """For any document that is written as specs are."""
    if len(content) > MAX_SPEC_BYTES:
        raise SpecTooLargeError(
            "The spec is larger than the limit of 1 MiB. Build such a model with a python factory."
        )
    text = decoded(content)
    try:
        return parse(_document(text, syntax or _guess_syntax(text)))
    except SpecError as error:
        raise SpecError("\n".join([str(error), *pasting_faults(text)])) from None


def pasting_faults(text: str) -> Iterator[str]:
    for pattern, fault in _PASTED.items():
        if match := re.search(pattern, text, re.MULTILINE):
            line = text.count("\n", 0, match.start()) + 1
            yield f"Line {line} has {fault}"


def _document(text: str, syntax: str) -> object:
    try:
        document = _LOADERS[syntax](text) if text.strip() else None
    except SpecError:
        raise
    except RecursionError:
        raise SpecError(TOO_DEEP) from None
    except ValueError as error:
        raise SpecError(f"The spec is not valid {syntax.upper()}: {error}.") from None
    if document is None:
        raise SpecError("The spec is empty. The least it needs is model: {kind: zoo, name: gpt}.")
    return document


def decoded(content: bytes, what: str = "the spec") -> str:
    # Knows UTF-8, UTF-16 and UTF-32, with a byte-order mark and without.
    encoding = json.detect_encoding(content)
    try:
        return content.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise SpecError(f"Line {line} of {what} is not {encoding}. Save it as UTF-8.") from None


def _guess_syntax(text: str) -> str:
    if re.match(r'\s*\{\s*"', text):
        return "json"
    return "toml" if _TOML_KEY.search(text) else "yaml"


def _load_json(text: str) -> object:
    return json.loads(text, object_pairs_hook=Pairs)


def _load_toml(text: str) -> object:
    # tomllib takes memory by the square of a dotted key's length.
    if _TOML_DEEP_KEY.search(text):
        raise SpecError(TOO_DEEP)
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        if not str(error).startswith("Cannot overwrite a value"):
            raise
        # tomllib names the line, or the end of the document, but not the key.
        position = re.search(r"line (\d+)", str(error))
        lines = text.split("\n")[: int(position[1]) if position else None]
        raise duplicate_key(_toml_place(lines), f" at line {len(lines)}") from None


def _toml_place(lines: list[str]) -> Place:
    """The path of the last key in these lines."""
    text = "\n".join(line.strip() for line in lines)
    tables = _TOML_TABLE.findall(text)
    place: list[str | int] = [name for _, name in tables[-1:]]
    if tables and tables[-1][0] == "[[":
        place.append(tables.count(tables[-1]) - 1)
    if not _TOML_TABLE.match(lines[-1].strip()):
        place += [key.rstrip("= ") for key in _TOML_KEY.findall(text)[-1:]]
    return tuple(place)


_LOADERS: dict[str, Callable[[str], object]] = {
    "json": _load_json,
    "yaml": load_yaml,
    "toml": _load_toml,
}
