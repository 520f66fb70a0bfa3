"""The reference of the profile and of the Python API names what the code has, and no more."""

import inspect
import re
from typing import get_args

import pytest

import gradcost
from gradcost import profile
from gradcost.client.handles import JobHandle
from tests.support.specs import ROOT

PROFILE, PYTHON, SCRIPTS = (
    (ROOT / f"docs/reference/{name}.md").read_text(encoding="utf-8")
    for name in ("profile", "python", "scripts")
)
OWNERS = {"client": gradcost.Client, "job": JobHandle, "": gradcost}


def names_under(heading, page):
    """The names in the first column of the section's tables."""
    section = re.search(rf"^#+ {re.escape(heading)}\n(.*?)(?=^#|\Z)", page, re.M | re.S)[1]
    cells = " ".join(re.findall(r"^\| (.*?) \|", section, re.M))
    return sorted(re.findall(r"`([\w.]+)[^`]*`", cells))


def public(owner):
    return {name for name in vars(owner) if not name.startswith("_")}


@pytest.mark.parametrize(
    ("heading", "names"),
    [
        ("Top level", profile.Profile.model_fields),
        ("`memory`", profile.Memory.model_fields),
        ("Categories", get_args(profile.Category)),
        ("Phases", get_args(profile.Phase)),
        ("Sites", profile.Site.model_fields),
        ("The timeline", profile.Moment.model_fields),
        ("The failed request", profile.FailedRequest.model_fields),
        ("`time`", profile.Time.model_fields),
        ("The parts of the wall time", get_args(profile.Activity)),
        ("The prediction", profile.TimePrediction.model_fields),
        ("`functions[]`", profile.Function.model_fields),
        ("`environment`", profile.Environment.model_fields),
        ("`check`", profile.Check.model_fields),
        ("`ranks[]`", profile.Rank.model_fields),
        ("`advice[]`", profile.Advice.model_fields),
    ],
)
def test_a_table_of_the_profile_has_each_field_once(heading, names):
    assert names_under(heading, PROFILE) == sorted(names)


def test_every_export_is_listed_once():
    listed = names_under("All names", PYTHON) + names_under("Errors and warnings", PYTHON)
    assert sorted(listed) == sorted(gradcost.__all__)


@pytest.mark.parametrize(
    ("heading", "variable", "owner", "internal"),
    [
        ("`record`", "r", "Recording", {"analysis"}),
        ("Gradient checkpointing", "auto", "AutoCheckpoint", set()),
        ("`Client`", "client", "Client", set()),
    ],
)
def test_every_member_is_listed(heading, variable, owner, internal):
    listed = {name for name in names_under(heading, PYTHON) if name.startswith(f"{variable}.")}
    assert listed == {f"{variable}.{name}" for name in public(getattr(gradcost, owner)) - internal}


def signature_of(function):
    parameters = inspect.signature(function).parameters.values()
    plain = [own.replace(annotation=own.empty) for own in parameters if own.name != "self"]
    return str(inspect.Signature(plain))


def test_the_signatures_are_those_of_the_code():
    # A signature opens its paragraph, or stands in the table of the client's calls.
    pattern = r"(?:^`|`(client|job)\.)(\w+)(\([^`]+\))`"
    shown = [found for page in (PYTHON, SCRIPTS) for found in re.findall(pattern, page, re.M)]
    shown = [(owner, name, own) for owner, name, own in shown if owner or name in gradcost.__all__]
    assert {"watch", "record", "quantize", "Client", "fit", "wait"} <= {own[1] for own in shown}
    assert shown == [(o, name, signature_of(getattr(OWNERS[o], name))) for o, name, _ in shown]
