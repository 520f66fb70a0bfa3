"""The reference pages name every flag, spec field and setting, and no other, with its default."""

import inspect
import os
import re
from pathlib import Path
from typing import Literal, get_args, get_origin

import pytest

from gradcost import settings
from gradcost.cli.flags import make_parser
from gradcost.engine.models.zoo import FACTORIES
from gradcost.launch import memory
from gradcost.spec import Spec, parse_spec
from gradcost.spec.fit import Question
from gradcost.spec.models import Task
from gradcost.spec.section import Section
from gradcost.spec.spelling_table import RULES
from gradcost.spec.yaml_text import load_yaml
from gradcost_api.middleware import access
from tests.docs import command_tables
from tests.support.specs import MLP, ROOT

# By its heading: the field of each section of a spec, and the least that makes one.
SECTIONS = {
    "optimizer": [("optimizer", "adamw")],
    "lora": [("lora", True)],
    "data_parallel": [("data_parallel", True)],
    "gpu": [("gpu", {"name": "t4"}), ("gpu", {"memory": "8GB"})],
    "needs": [("needs", {})],
    "source": [("source", {"bundle": "0" * 64})],
    "checkpoint": [("strategy", "checkpoint")],
    "pipeline": [("strategy", "pipeline")],
    "hbp": [("strategy", "hbp")],
    "quantities": [("strategy", {"kind": "quantities", "names": "grad"})],
    "hf": [("model", "owner/name"), ("model", {"model_type": "gpt2"})],
    "script": [("model", {"kind": "script", "command": "train.py"})],
    "python": [("model", {"kind": "python", "factory": "model.py:build"})],
    "timm and torchvision": [("model", {"kind": k, "name": "a"}) for k in ("timm", "torchvision")],
    "zoo": [("model", {"kind": "zoo", "name": "gpt"})],
    "layers": [("model", MLP)],
}


def rows_of(page, column):
    """The heading and the cells of each row in the tables whose first column has this title."""
    heading = header = None
    for line in (ROOT / "docs/reference" / page).read_text(encoding="utf-8").splitlines():
        cells = [cell.strip() for cell in line.strip("|").split("|")]
        if line.startswith("#"):
            heading = line.lstrip("# ").replace("`", "")
        if not line.startswith("|"):
            header = None
        elif header is None:
            header = cells
        elif header[: len(column)] == column and cells[0] != "---":
            yield heading, cells


def code_in(cell):
    return re.findall(r"`([^`]*)`", cell)


def least(heading):
    if heading == "Fields":
        return [parse_spec({"model": MLP})]
    return [getattr(parse_spec({"model": MLP, key: own}), key) for key, own in SECTIONS[heading]]


def parts_of(annotation):
    yield annotation
    for part in get_args(annotation):
        yield from parts_of(part)


def sections_in(section):
    yield section
    for field in section.model_fields.values():
        for part in parts_of(field.annotation):
            if inspect.isclass(part) and issubclass(part, Section):
                yield from sections_in(part)


def fields_of(section):
    """A `kind` that has only one value is the heading itself."""
    fields = dict(type(section).model_fields)
    if "kind" in fields and len(get_args(fields["kind"].annotation)) == 1:
        del fields["kind"]
    return fields


FIELD_ROWS = list(rows_of("spec.md", ["Field", "Default"]))


def test_the_flags_on_the_page_are_those_of_the_help():
    page = command_tables.PAGE.read_text(encoding="utf-8")
    assert page == command_tables.page_text(), "Run: python -m tests.docs.command_tables"


def test_every_flag_has_help_that_argparse_can_print():
    for name, command in command_tables.commands():
        assert all(action.help for action in command_tables.flags_of(command)), name
        assert command.format_help().startswith(f"usage: {name} ")
    assert "gradcost run -- python train.py" in make_parser().format_help()


def test_the_help_gives_the_defaults_that_the_spec_fills_in():
    fit = dict(command_tables.commands())["gradcost fit"]
    helps = {action.dest: action.help for action in fit._actions}
    model, script = (parse_spec({"model": own}) for own in (MLP, SECTIONS["script"][0][1]))
    defaults = f"(default: {script.steps} of a measured script, or else {model.steps})"
    assert defaults in helps["steps"]
    assert f"(default: {Question.model_fields['runs'].default})" in helps["runs"]


def test_every_section_of_a_spec_has_a_table():
    headings = {heading for heading, _ in FIELD_ROWS}
    assert headings == {"Fields", *SECTIONS}
    described = {type(section) for heading in headings for section in least(heading)}
    assert {kind.__name__ for kind in set(sections_in(Spec)) - described} == {"Plain"}


@pytest.mark.parametrize("heading", ["Fields", *SECTIONS])
def test_a_table_has_the_fields_of_its_section_with_their_defaults_and_choices(heading):
    rows = [cells for own, cells in FIELD_ROWS if own == heading]
    sections = least(heading)
    for section in sections:
        assert sorted(name.strip("`") for name, *_ in rows) == sorted(fields_of(section))
    for name, default, meaning in rows:
        name = name.strip("`")
        field = fields_of(sections[0])[name]
        assert (default == "Required") == field.is_required(), name
        if not field.is_required():
            # Where one of two fields has to be given, the other example shows the default.
            value = getattr(next(s for s in sections if name not in s.model_fields_set), name)
            value = value.kind if isinstance(value, Section) else value
            said = [load_yaml(code) for code in code_in(default)]
            assert said == ([] if value in (None, [], {}) else [value]), name
        literals = (part for part in parts_of(field.annotation) if get_origin(part) is Literal)
        choices = {choice for own in literals if own is not Task for choice in get_args(own)}
        assert choices <= set(code_in(meaning)) or name == "flops_per_second", name


def test_the_table_of_the_zoo_has_every_model_with_its_defaults():
    rows = rows_of("spec.md", ["Name", "Model"])
    said = {name.strip("`"): load_yaml(own.strip("`")) or {} for _, (name, _, own) in rows}
    assert said == {
        name: {p.name: p.default for p in own.parameters.values() if p.name != "batch_size"}
        for name, own in ((name, inspect.signature(f)) for name, f in FACTORIES.items())
    }


def test_the_page_of_other_libraries_settings_has_every_key():
    cells = [cells[0] for _, cells in rows_of("spellings.md", ["You write"])]
    # After a key and a colon come its values.
    keys = {
        code.partition(":")[0] for cell in cells for code in code_in(cell.partition("`:")[0] + "`")
    }
    assert {key for key in keys if key.isidentifier()} - {"bfloat16"} == set(RULES)


def test_the_table_of_settings_has_every_variable_with_its_default(monkeypatch):
    asked = set()

    class Unset(dict):
        def get(self, name, default=None):
            asked.add(name)
            return default

    with monkeypatch.context() as patch:
        patch.setattr(settings.os, "environ", Unset(os.environ))
        own = settings.Settings.from_environment()
        url, token = settings.service_url(), settings.service_token()
    rows = {
        name.strip("`"): cell
        for _, (name, cell, _) in rows_of("settings.md", ["Variable", "Default"])
    }
    assert set(rows) == asked - {"XDG_DATA_HOME"}
    assert rows.pop("GRADCOST_MEMORY_LIMIT").startswith(f"{memory._SHARE_OF_FREE:.0%} of")
    assert (own.memory_limit_bytes, own.max_queued, own.requests_per_minute) == (None,) * 3
    database = Path(own.database_url.removeprefix("sqlite:///"))
    assert {name: "".join(code_in(cell)) or None for name, cell in rows.items()} == {
        "GRADCOST_URL": url,
        "GRADCOST_TOKEN": token,
        "GRADCOST_DATA": f"~/{database.parent.relative_to(Path.home())}",
        "GRADCOST_DATABASE_URL": database.name,
        "GRADCOST_BROKER_URL": Path(own.broker_url).name,
        "GRADCOST_BROKER_PREFIX": own.broker_prefix,
        "GRADCOST_LEASE_SECONDS": f"{own.lease_seconds:g}",
        "GRADCOST_TIME_LIMIT_SECONDS": f"{own.time_limit_seconds:g}",
        "GRADCOST_MAX_QUEUED": str(access._MAX_QUEUED),
        "GRADCOST_REQUESTS_PER_MINUTE": str(access._REQUESTS_PER_MINUTE),
        "GRADCOST_LOG_FORMAT": "json" if own.logs_json else "text",
    }
