"""The original implementation's outputs. They are kept outside the repository."""

import json
import os
from pathlib import Path

import pytest
import torch
from torch import nn

import gradcost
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


def built(case):
    layers = [dict(layer) for layer in case["model"]]
    model = nn.Sequential(*(getattr(nn, layer.pop("type"))(**layer) for layer in layers)).double()
    model.load_state_dict(doubles(case["state"]))
    for name in case["frozen"]:
        model.get_parameter(name).requires_grad_(False)
    x = torch.tensor(case["input"], dtype=torch.float64)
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
