"""Leaks as they really happen are found with their line and holder, and look-alikes are not."""

import random
import runpy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import gradcost
from benchmarks.leak_cases import HEALTHY, LEAKY
from gradcost.engine.measure.leaks import trend

FIELDS = ("leak", "garbage", "host_leak")


def watched(case, folder, steps=30):
    (file := folder / "train.py").write_text(case.script(steps))
    with gradcost.watch(steps) as w:
        runpy.run_path(str(file))
    return w.profile


@pytest.mark.parametrize("name", LEAKY)
def test_a_leak_is_found_with_its_size_line_and_holder(name, tmp_path):
    case = LEAKY[name]
    profile = watched(case, tmp_path)
    size, sites = (
        getattr(profile.memory, f"{case.field}_{e}") for e in ("bytes_per_step", "sites")
    )
    assert size == sum(site.bytes for site in sites) > 0
    assert size == pytest.approx(case.bytes or size, rel=0.05)
    site = next(site for site in sites if site.source == f"train.py:{case.guilty_line}")
    assert site.holder == case.holder
    assert "guilty" in profile.lines[site.source]


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_loop_raises_no_alarm(name, tmp_path):
    profile = watched(HEALTHY[name], tmp_path)
    assert [getattr(profile.memory, f"{field}_bytes_per_step") for field in FIELDS] == [0, 0, 0]
    assert not [note for note in profile.notes if "leak" in note]


@pytest.mark.parametrize(
    "name", ["outputs in a list", "every tenth step", "logits as NumPy arrays"]
)
def test_a_long_watch_counts_the_steps_that_it_did_not_record(name, tmp_path):
    case = LEAKY[name]
    memory = watched(case, tmp_path, steps=200).memory
    (site,) = getattr(memory, f"{case.field}_sites")
    assert site.bytes == pytest.approx(case.bytes, rel=0.05)
    assert (site.source, len(memory.peak_samples_bytes) < 40) == (
        f"train.py:{case.guilty_line}",
        True,
    )


def test_a_queue_that_fills_during_the_unrecorded_steps_is_no_leak(tmp_path):
    case = HEALTHY["nothing added"]._replace(
        setup="recent = []", after="recent = [*recent[-59:], logits.detach().clone()]"
    )
    assert watched(case, tmp_path, steps=200).memory.leak_sites == []


def test_what_was_kept_once_and_late_gets_a_note_and_no_verdict(tmp_path):
    case = HEALTHY["nothing added"]._replace(
        setup="kept = []", after="if step == 8:\n    kept.append(torch.ones(100_000))"
    )
    profile = watched(case, tmp_path, steps=12)
    assert profile.memory.leak_bytes_per_step == 0
    assert any("400.0 kB more are kept in kept (a list)" in note for note in profile.notes)


def levels_of(gains):
    return {step: sum(gains[:step]) for step in range(len(gains) + 1)}


@given(st.integers(1, 12), st.integers(0, 11), st.integers(0, 40))
def test_any_period_that_shows_twice_is_a_leak(period, phase, more):
    gains = [int(step % period == phase % period) for step in range(2 * period + 1 + more)]
    assert trend.keeps_growing(levels_of(gains))


@given(st.integers(1, 20), st.integers(1, 40), st.integers(1, 1000))
def test_a_level_that_has_stopped_rising_is_no_leak(rising, flat, gain):
    assert not trend.keeps_growing(levels_of([gain] * (rising + 1) + [0] * flat))


def test_a_level_that_only_varies_is_rarely_taken_for_a_leak():
    draw = random.Random(0)
    series = ({step: draw.randrange(100) for step in range(31)} for _ in range(2000))
    assert sum(map(trend.keeps_growing, series)) <= 2


def test_leaked_graph_nodes_are_not_blamed_on_the_line_that_made_the_weights():
    model = torch.nn.GRU(8, 8)
    optimizer, x, kept = torch.optim.SGD(model.parameters()), torch.ones(30, 2, 8), []
    with gradcost.watch(12) as w:
        for _ in range(12):
            optimizer.zero_grad()
            model(x)[0].sum().backward()
            optimizer.step()
            kept.append(model(x)[0].sum())
    lines = {w.profile.lines[site.source] for site in w.profile.memory.host_leak_sites}
    assert lines == {"kept.append(model(x)[0].sum())"}
