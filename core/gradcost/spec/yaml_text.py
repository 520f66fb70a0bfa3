"""Read YAML so that it means what the same spec means in JSON.

PyYAML follows YAML 1.1, where `1e-3` is text, `010` is eight, `1:30` is ninety and the second of
two equal keys silently wins. It also has no limit on nesting or on what aliases expand to.
"""

import re
from typing import Any

import yaml

from gradcost.errors import SpecError
from gradcost.spec.document import MAX_DEPTH, MAX_SPEC_BYTES, TOO_DEEP, duplicate_key
from gradcost.spec.names import Place, dotted
from gradcost.system.printable import printable

_TAG = "tag:yaml.org,2002:"
_INT = re.compile(r"[-+]?\d[\d_]*$", re.ASCII)
_FLOAT = re.compile(
    r"[-+]?((\d[\d_]*(\.\d*)?|\.\d+)(e[-+]?\d+)?|\.inf|\.nan)$", re.ASCII | re.IGNORECASE
)

_SafeLoader: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class _Loader(_SafeLoader):  # type: ignore[misc]
    def resolve(self, kind: type, value: str, implicit: Any) -> str:
        if kind is not yaml.ScalarNode or not implicit[0]:
            return str(super().resolve(kind, value, implicit))
        if _FLOAT.match(value):
            return _TAG + ("int" if _INT.match(value) else "float")
        tag = str(super().resolve(kind, value, implicit))
        return tag if tag.removeprefix(_TAG) in ("bool", "null", "merge") else _TAG + "str"


_Loader.add_constructor(_TAG + "int", lambda _, node: int(node.value.replace("_", "")))


def load_yaml(text: str) -> object:
    try:
        _check_limits(text)
        roots = [root for root in yaml.compose_all(text, _Loader) if root.tag != _TAG + "null"]
        if len(roots) > 1:
            raise SpecError(
                f"The YAML holds {len(roots)} documents. A spec is one: split the file."
            )
        if not roots:
            return None
        _prepare(roots[0], ())
        return _Loader("").construct_document(roots[0])
    except yaml.MarkedYAMLError as error:
        raise SpecError(_syntax_fault(error, text)) from None
    except (yaml.YAMLError, LookupError, TypeError, AttributeError, ArithmeticError) as error:
        # PyYAML raises the last four for a tag that does not suit its value, as in `!!bool 3`.
        raise SpecError(f"The spec is not valid YAML: {error}") from None


def _syntax_fault(error: yaml.MarkedYAMLError, text: str) -> str:
    # libyaml reads ahead of its events, and so can meet its own, larger limit first.
    if "nesting depth" in str(error.problem):
        return TOO_DEEP
    mark = error.problem_mark
    where = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
    hint = " Indent with spaces, not tabs." if re.search(r"^ *\t", text, re.MULTILINE) else ""
    return f"The spec is not valid YAML{where}: {error.problem}.{hint}"


def _check_limits(text: str) -> None:
    """Measure the expanded document from the parser's events, without building it."""
    sizes: dict[str, int] = {}
    open_collections: list[tuple[str | None, int]] = []
    total = aliased = 0
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, total))
            total += 1
            if len(open_collections) > MAX_DEPTH:
                raise SpecError(TOO_DEEP)
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = open_collections.pop()
            sizes[anchor or ""] = total - start
        elif isinstance(event, yaml.ScalarEvent):
            size = sizes[event.anchor or ""] = len(event.value) + 1
            total += size
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in sizes:
                raise SpecError(f"The alias *{event.anchor} has no finished anchor before it.")
            aliased += sizes[event.anchor]
            total += sizes[event.anchor]
        if aliased and total > MAX_SPEC_BYTES:
            raise SpecError("The spec's YAML aliases expand past the limit of 1 MiB. Use fewer.")


def _prepare(node: yaml.Node, place: Place) -> None:
    """Refuse repeated keys. Keys, names, labels and commands stay as typed: `1.10` is not `1.1`."""
    if len(place) > MAX_DEPTH:
        raise SpecError(TOO_DEEP)
    if isinstance(node, yaml.SequenceNode):
        for index, item in enumerate(node.value):
            if place == ("model", "command"):
                item = node.value[index] = _as_text(item)
            elif index and isinstance(item.value, str) and re.match(r"0\d", item.value):
                _refuse_split_number(node.value[index - 1], item, place)
            _prepare(item, (*place, index))
    elif isinstance(node, yaml.MappingNode):
        seen = set()
        for index, (key, value) in enumerate(node.value):
            line = key.start_mark.line + 1
            if not isinstance(key, yaml.ScalarNode):
                raise SpecError(f"The key at line {line} should be a name.")
            if index and not value.value:
                before_key, before = node.value[index - 1]
                _refuse_split_number(before, key, (*place, before_key.value))
            inner = (*place, key.value)
            if key.value in seen:
                raise duplicate_key(inner, f" at line {line}")
            seen.add(key.value)
            # Merged keys land in the mapping around the `<<`.
            names = [part for part in inner if isinstance(part, str) and part != "<<"]
            if (names in (["name"], ["run_name"]) and value.tag != _TAG + "null") or names[:-1] == [
                "labels"
            ]:
                value = _as_text(value)
            node.value[index] = (key if key.tag == _TAG + "merge" else _as_text(key), value)
            _prepare(value, inner)


def _refuse_split_number(before: yaml.Node, after: yaml.Node, place: Place) -> None:
    """Between brackets a comma ends a value, so `[1,024]` would be 1 and 24."""
    end, start = before.end_mark, after.start_mark
    if (start.line, start.column) != (end.line, end.column + 1):
        return
    if isinstance(before.value, str) and _INT.match(before.value) and after.value[:1].isdigit():
        raise SpecError(
            printable(
                f"{dotted(place)}: the comma in {before.value[:40]},{after.value[:40]} at line "
                f"{start.line + 1} separates two values. Write a number without commas, and with a "
                "point for decimals."
            )
        )


def _as_text(node: yaml.Node) -> yaml.Node:
    if isinstance(node, yaml.ScalarNode) and node.value:
        return yaml.ScalarNode(_TAG + "str", node.value, node.start_mark, node.end_mark)
    return node
