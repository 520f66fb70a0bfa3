import pytest
import torch
from torch import nn

import gradcost
from gradcost.report.html.standalone import standalone_page
from gradcost.report.modules import module_totals
from gradcost.report.table import table
from gradcost.report.text import profile_text
from gradcost.report.totals import by_line, by_module
from gradcost.spec import parse_spec
from gradcost.spec.techniques import strategy_title


def test_the_totals_by_module_lose_nothing(mlp_profile):
    totals = by_module(mlp_profile.functions, mlp_profile.memory.at_peak_sites)
    assert {title: total.count for title, total in totals.items()} == {
        "(outside the model)": 1,
        "(Sequential)": 1,
        "* (Linear)": 2,
        "1 (Tanh)": 1,
    }
    assert sum(total.at_peak_bytes for total in totals.values()) == mlp_profile.memory.peak_bytes
    seconds = sum(f.seconds for f in mlp_profile.functions if f.depth == 0)
    assert sum(total.seconds for total in totals.values()) == pytest.approx(seconds)


def test_a_pipelines_waits_count_to_no_module_in_the_text_or_on_the_page(mlp_profile):
    functions, sites = mlp_profile.functions, mlp_profile.memory.at_peak_sites
    scope = {"id": len(functions), "kind": "scope", "name": "wait", "module": None, "source": None}
    waiting = [*functions, functions[0].model_copy(update=scope | {"self_seconds": 100.0})]
    totals = module_totals(mlp_profile.model_copy(update={"functions": waiting}))
    (on_the_page,) = (total.self_seconds for total in totals if total.module is None)
    assert by_module(waiting, sites)["(outside the model)"].seconds == pytest.approx(on_the_page)
    assert on_the_page == pytest.approx(by_module(functions, sites)["(outside the model)"].seconds)


def test_an_op_inside_another_counts_to_the_outer_one(mlp_profile):
    totals = by_line(mlp_profile.functions)
    assert totals["aten::linear", "forward", "0"].used_bytes == 8 * 30 * 4
    assert not [line for line in totals if line.name == "aten::addmm"]


def test_the_report_is_short_and_leads_with_the_peak(mlp_profile):
    lines = profile_text(mlp_profile).splitlines()
    assert lines[2].startswith(
        f"Peak  {mlp_profile.memory.peak_bytes / 1000:.1f} kB in the optimizer"
    )
    assert len(lines) < 40


def test_a_users_name_cannot_steer_the_terminal():
    with gradcost.record(nn.Identity()) as r, gradcost.scope("\x1b[2Jwiped\n"):
        torch.ones(1)
    assert "?[2Jwiped?" in str(r)


def test_an_empty_recording_prints():
    with gradcost.record() as r:
        pass
    assert str(r) == "Step peak 0 B; 0 B allocated in 0.000 ms"


@pytest.mark.parametrize("adds_up", [True, False, None])
def test_the_text_and_the_page_say_whether_slices_add_up(mlp_profile, adds_up):
    check = mlp_profile.check.model_copy(update={"adds_up": adds_up})
    profile = mlp_profile.model_copy(update={"check": check})
    text, page = profile_text(profile), standalone_page(profile)
    assert ("Slices add up" in text) == (">Add up<" in page) == (adds_up is True)
    assert ("Slices DO NOT add up" in text) == (">Do not add up<" in page) == (adds_up is False)


@pytest.mark.parametrize(
    ("fields", "title"),
    [
        ({}, "plain"),
        ({"accumulate": 4}, "plain in 4 slices"),
        ({"lora": 16, "accumulate": 4}, "plain, LoRA 16, in 4 slices"),
        ({"chunked_loss": True}, "plain with a chunked loss"),
        ({"accumulate": 4, "clip_norm": 1.5}, "plain in 4 slices, clipped to 1.5"),
    ],
)
def test_a_title_keeps_techniques_apart(fields, title):
    spec = parse_spec({"model": {"kind": "zoo", "name": "gpt"}, "optimizer": "sgd", **fields})
    assert strategy_title(spec.model_dump()) == title


def test_long_paths_that_end_alike_stay_apart_in_a_table():
    end = "block.*.layer.*.DenseReluDense.wi_0.lora_A.default.weights (Linear)"
    paths = [f"base_model.model.{side}.{end}" for side in ("encoder", "decoder")]
    rows = table(("Path",), "<", [(path,) for path in (*paths, f"alone.{end}s")]).splitlines()[1:]
    assert [row.strip().partition("...")[0] for row in rows] == ["encoder", "decoder", ""]
    assert {len(row.strip()) for row in rows} == {60}
