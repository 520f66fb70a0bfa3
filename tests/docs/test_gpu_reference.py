"""The reference pages on cards, fits and fine-tuning list what the code has."""

import re
from typing import get_args

import pytest
import yaml

from gradcost.profile import GpuMemory, Work
from gradcost.report.cards import cards_text
from gradcost.schema.answers import Candidate, Fit, Rung
from gradcost.spec import HfModel, parse_spec
from gradcost.spec.cards import CARDS
from gradcost.spec.fit import RungName
from gradcost.spec.gpu import Figures
from gradcost.spec.models import Task
from gradcost.spec.techniques.lora import Lora
from tests.support.specs import ROOT


def page(name):
    return (ROOT / f"docs/reference/{name}.md").read_text(encoding="utf-8")


def listed(name, heading):
    """The names in the first column of the table that has this heading."""
    rows = re.search(rf"^\| {re.escape(heading)} \|.*\n((?:\|.*\n)+)", page(name), re.MULTILINE)[1]
    return {own for row in rows.splitlines() for own in re.findall("`(.+?)`", row.split("|")[1])}


def card(gpu):
    return parse_spec({"model": {"kind": "zoo", "name": "gpt"}, "gpu": gpu}).card


def test_the_table_of_cards_is_what_the_command_prints():
    shown = re.search(r"```text\n(Card .*?)\n```", page("gpus"), re.DOTALL)[1]
    assert shown == cards_text([*CARDS.values()])


def test_the_keys_of_a_custom_card_set_all_its_figures():
    values = {"name": "A40", "device_name": "A40", "capability": 8.6, "multiprocessors": 84}
    values["flops"] = {"fp32": 1e12}
    figures = Figures.model_validate({key: values.get(key, "1GB") for key in listed("gpus", "Key")})
    assert figures.model_dump().keys() == Figures.model_fields.keys()


def test_a_custom_card_has_the_listed_defaults():
    own = card({"memory": "48GiB"})
    assert (own.name, own.capability) == ("custom", (8, 0))
    assert own.context_bytes == CARDS["a100-80gb"].context_bytes
    assert own.bandwidth_bytes_per_second is None


def test_the_examples_of_custom_cards_are_read():
    blocks = re.findall(r"```yaml\n(.*?)```", page("gpus"), re.DOTALL)
    unknown, known = (card(yaml.safe_load(block)["gpu"]) for block in blocks)
    assert (unknown.name, unknown.bandwidth_bytes_per_second) == ("A40", 696e9)
    assert (known.memory_bytes, known.capability) == (95 * 2**30, (9, 0))


def test_the_fields_of_the_verdict_are_listed():
    shown = {name for name in listed("gpus", "Field of `memory`") if name.startswith("gpu.")}
    assert shown == {f"gpu.{name}" for name in GpuMemory.model_fields}


@pytest.mark.parametrize(
    ("name", "heading", "names"),
    [
        ("estimates", "Field of `work`", Work.model_fields),
        ("fit", "Rung", get_args(RungName)),
        ("fit", "Field of the answer", Fit.model_fields),
        ("fit", "Field of a candidate", Candidate.model_fields),
        ("fit", "Field of a rung", Rung.model_fields),
        ("models", "Field of `model`", HfModel.model_fields.keys() - {"kind"}),
        ("models", "Value of `task`", get_args(Task)),
        ("fine-tuning", "Field of `lora`", Lora.model_fields),
    ],
)
def test_a_table_lists_every_name_of_the_code_and_no_other(name, heading, names):
    assert listed(name, heading) == set(names)
