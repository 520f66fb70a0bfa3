"""The tracker measures a loop that is not a job's."""

import gc

import pytest
import torch
from torch import nn

from gradcost import RecordingError
from gradcost.engine.measure.recorder.devices import Cpu
from gradcost.engine.measure.recorder.owners import Owners
from gradcost.engine.measure.tracker import Tracker
from gradcost.spec import parse_spec
from tests.support.measuring import line_of, short
from tests.support.specs import MLP

SPEC = parse_spec({"model": MLP})


def own_loop(kinds, is_leaking=False):
    kept = []
    with Tracker(Cpu()) as tracker:
        model = nn.Sequential(nn.Linear(20, 30), nn.Tanh(), nn.Linear(30, 5))
        x, y = torch.randn(8, 20), torch.randint(5, (8,))
        optimizer = torch.optim.AdamW(model.parameters())
        tracker.watch(Owners(model, [x, y], [optimizer]))
        for kind in kinds:
            tracker.begin_step(kind)
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
            kept += [torch.zeros(100) for _ in range(is_leaking)]
            tracker.end_step()
            optimizer.zero_grad()
    return tracker.profile(SPEC)


def test_a_loop_by_hand_has_the_bytes_of_the_same_job(mlp_profile):
    profile = own_loop(["warm-up", "recorded", "bare", "timed", "timed"])
    fields = {"peak_bytes", "resident_bytes", "at_peak", "peak_phase", "leak_bytes_per_step"}
    assert profile.memory.model_dump(include=fields) == mlp_profile.memory.model_dump(
        include=fields
    )
    assert (len(profile.time.samples_seconds), profile.notes) == (2, [])


def test_a_leak_in_the_last_step_is_found_with_its_line():
    profile = own_loop(["warm-up", "recorded"], is_leaking=True)
    (site,) = profile.memory.leak_sites
    assert (site.bytes, short(site.source)) == (400, line_of(own_loop, "torch.zeros"))
    assert profile.time.step_seconds is None


def test_a_step_after_a_timed_one_has_the_same_bytes(mlp_profile):
    memory = own_loop(["warm-up", "timed", "timed", "recorded"]).memory
    assert memory.at_peak == mlp_profile.memory.at_peak


def test_a_loop_without_a_recorded_step_is_refused_and_leaves_nothing_running():
    with pytest.raises(RecordingError, match="No step"):
        own_loop([])
    assert gc.isenabled()
    assert own_loop(["recorded"]).memory.peak_bytes > 0
