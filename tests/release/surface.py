"""List what programs can depend on, one fact to a line.

`python -m tests.release.surface` adds today's facts to `surface.txt`. Run it for a release.
A fact that ends in `is required` is a demand on the caller. Every other one is an offer.
"""

import argparse
import dataclasses
import inspect
from importlib import import_module
from pathlib import Path
from typing import Literal, get_args, get_origin, get_type_hints
from unittest.mock import Mock

from pydantic import BaseModel

import gradcost
from gradcost.cli.flags import make_parser
from gradcost_api import dashboard
from gradcost_api.app import create_app

PINNED = Path(__file__).with_name("surface.txt")
# With the names that each has defined or exported.
MODULES = (
    "gradcost",
    "gradcost.client",
    "gradcost.delta",
    "gradcost.errors",
    "gradcost.profile",
    "gradcost.spec",
    "gradcost.spec.reader",
)
REQUIRED = " is required"
# Classes that calls return and that no released path exports, with the name they were pinned by.
PINNED_AS = {"FrontierItem": "Rival"}


def surface():
    app = create_app(Mock())
    return {*python_facts(), *command_facts(make_parser(), "gradcost"), *route_facts(app)}


def python_facts():
    seen = set()
    for path in MODULES:
        module = import_module(path)
        own = [n for n, v in vars(module).items() if callable(v) and v.__module__ == path]
        for name in getattr(module, "__all__", own):
            if not name.startswith("_"):
                yield f"import {path}.{name}"
                yield from _described(getattr(module, name), seen)


def _described(thing, seen):
    """A function or a class of gradcost's, and the classes that it hands out."""
    for part in get_args(thing):
        yield from _described(part, seen)
    is_ours = getattr(thing, "__module__", "").startswith("gradcost")
    if not (is_ours and (inspect.isclass(thing) or inspect.isfunction(thing))) or thing in seen:
        return
    seen.add(thing)
    if inspect.isfunction(thing):
        yield from _call_facts(thing.__name__, thing, seen)
    elif issubclass(thing, BaseModel):
        yield from _field_facts(thing, seen)
    else:
        yield from _class_facts(thing, seen)


def _class_facts(kind, seen):
    name = kind.__name__
    if issubclass(kind, Exception):
        yield f"error {name} has the kind {getattr(kind, 'kind', None)}"
        yield from (f"error {name} is a {base.__name__}" for base in kind.__mro__[1:-2])
    if name in ("Client", "NewtonCG", "Pipeline") or issubclass(kind, Exception):
        yield from _call_facts(name, kind.__init__, seen)
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    yield from (f"attribute {name}.{f.name}" for f in fields if not f.name.startswith("_"))
    for base in (base for base in kind.__mro__ if base.__module__.startswith("gradcost")):
        for key in (key for key in vars(base) if not key.startswith("_")):
            yield f"attribute {name}.{key}"
            yield from _call_facts(f"{name}.{key}", getattr(kind, key), seen)


def _call_facts(name, function, seen):
    if not (inspect.isfunction(function) or inspect.ismethod(function)):
        return
    yield f"call {name}"
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for place, parameter in enumerate(parameters):
        fact = f"call {name}: {parameter.name}"
        yield f"{fact} is at {place}" if parameter.kind < parameter.VAR_POSITIONAL else fact
        if parameter.default is not parameter.empty:
            yield f"{fact} defaults to {parameter.default!r}"
        elif parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            yield fact + REQUIRED
    yield from _described(get_type_hints(inspect.unwrap(function)).get("return"), seen)


def _field_facts(model, seen):
    kind = "spec" if model.__module__.startswith("gradcost.spec") else "value"
    name = f"{kind} {PINNED_AS.get(model.__name__, model.__name__)}"
    yield name
    for key, field in model.model_fields.items():
        fact = f"{name}: {key}"
        yield fact
        if field.is_required():
            yield fact + REQUIRED
        elif not isinstance(field.default, BaseModel):
            yield f"{fact} defaults to {field.default!r}"
        yield from (f"{fact} may be {choice}" for choice in _choices(field.annotation))
        yield from _described(field.annotation, seen)


def _choices(annotation):
    if get_origin(annotation) is Literal:
        return get_args(annotation)
    return [choice for part in get_args(annotation) for choice in _choices(part)]


def command_facts(parser, name):
    yield f"command {name}"
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for word, command in action.choices.items():
                yield from command_facts(command, f"{name} {word}")
            continue
        for flag in action.option_strings or [action.dest]:
            fact = f"command {name}: {flag}"
            yield f"{fact} takes {'nothing' if action.nargs == 0 else 'a value'}"
            yield from (f"{fact} may be {choice}" for choice in action.choices or ())
            yield from [fact + REQUIRED] * action.required


def route_facts(app):
    document = app.openapi()
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            yield (name := f"route {method.upper()} {path}")
            for parameter in operation.get("parameters", ()):
                yield (fact := f"{name}: {parameter['name']} in {parameter['in']}")
                yield from [fact + REQUIRED] * parameter.get("required", False)
            replies = [reply for code, reply in operation["responses"].items() if code < "3"]
            keys = _keys(replies, document["components"]["schemas"])
            yield from (f"{name}: replies with {key}" for key in keys)
    for route in (route for router in dashboard.ROUTERS for route in router.routes):
        yield from (f"page {method} {route.path}" for method in route.methods)


def _keys(node, schemas):
    """Of a reply, with dots. A profile's fields are listed with its class."""
    if isinstance(node, list):
        return [key for item in node for key in _keys(item, schemas)]
    if not isinstance(node, dict) or node.get("title") == "Profile":
        return []
    if "$ref" in node:
        return _keys(schemas[node["$ref"].rpartition("/")[2]], schemas)
    if "properties" not in node:
        return _keys(list(node.values()), schemas)
    fields = node["properties"].items()
    return [*node["properties"], *(f"{a}.{b}" for a, part in fields for b in _keys(part, schemas))]


def pinned():
    return set(PINNED.read_text(encoding="utf-8").splitlines())


if __name__ == "__main__":
    facts = surface() | (pinned() if PINNED.exists() else set())
    PINNED.write_text("".join(f"{fact}\n" for fact in sorted(facts)), encoding="utf-8")
    print(f"{PINNED} has {len(facts)} facts about gradcost {gradcost.__version__}.")
