"""The outputs of the original HBP and of BackPACK. They are kept outside the repository."""

import json
import os
from pathlib import Path

import pytest
import torch
from torch import nn

import gradcost
from gradcost.engine.models.extra_layers import EXTRA_LAYERS
from tests.support.dense_curvature import assert_blocks_match
from tests.support.specs import ROOT

FILE = Path(os.environ.get("GRADCOST_TEST_REFERENCE", ROOT / "../shared/curvature-reference.json"))
CASES = json.loads(FILE.read_text())["cases"] if FILE.exists() else []
MODES = {"none": "hessian", "zero": "ggn", "clip": "clip", "abs": "abs"}
LOSSES = {"cross_entropy": nn.CrossEntropyLoss, "mse": nn.MSELoss}


def cases_with(key):
    return [pytest.param(case, id=case["name"]) for case in CASES if key in case["expected"]]


def doubles(values):
    return {name: torch.tensor(value, dtype=torch.float64) for name, value in values.items()}


def module(layer):
    fields = dict(layer)
    name = fields.pop("type")
    children = map(module, fields.pop("layers", fields.pop("branches", [])))
    return (EXTRA_LAYERS.get(name) or getattr(nn, name))(*children, **fields)


def built(case):
    model = nn.Sequential(*map(module, case["model"])).double().eval()
    model.load_state_dict(model.state_dict() | doubles(case["state"]))
    for name in case["frozen"]:
        model.get_parameter(name).requires_grad_(False)
    x = torch.tensor(case["input"], dtype=getattr(torch, case["input_dtype"]))
    y = torch.tensor(case["target"], dtype=torch.float64 if case["loss"] == "mse" else torch.int64)
    return model, LOSSES[case["loss"]](reduction=case["reduction"]), x, y


@pytest.mark.parametrize("case", cases_with("hbp"))
def test_the_recursion_gives_the_originals_blocks(case):
    for entry in case["expected"]["hbp"]:
        flags = {key: value for key, value in entry.items() if key.startswith("average")}
        blocks = gradcost.hbp(*built(case), mode=MODES[entry["mode"]], **flags)
        assert_blocks_match(blocks, doubles(entry["blocks"]))


@pytest.mark.parametrize("case", cases_with("exact_blocks"))
def test_exact_blocks_are_the_originals(case):
    for mode, expected in case["expected"]["exact_blocks"].items():
        blocks = gradcost.hbp(*built(case), mode=MODES[mode], exact=True)
        assert_blocks_match(blocks, doubles(expected))


@pytest.mark.parametrize("case", cases_with("grad"))
def test_quantities_are_backpacks(case):
    expected = {k: v for k, v in case["expected"].items() if k not in ("hbp", "exact_blocks")}
    results = gradcost.quantities(*built(case), list(expected))
    for quantity, values in expected.items():
        assert set(results[quantity]) == set(values), quantity
        for name, value in values.items():
            factors = value if quantity in ("kflr", "kfra") else None
            value = (
                list(doubles(dict(enumerate(factors))).values())
                if factors
                else doubles(values)[name]
            )
            torch.testing.assert_close(results[quantity][name], value, rtol=1e-9, atol=1e-11)
