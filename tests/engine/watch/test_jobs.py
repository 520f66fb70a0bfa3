"""A job finds the same leaks, and a factory may bring its own optimizer or step."""

import sys

import pytest

from gradcost import SpecError
from tests.support import factories
from tests.support.measuring import line_of, profile_of, short
from tests.support.specs import factory

ACTING_BYTES = 4 * (8 * 8 + 8)


@pytest.fixture(autouse=True)
def own_arguments(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["gradcost", "--json"])


@pytest.mark.parametrize("every", [2, 10])
def test_a_leak_in_the_timed_steps_is_measured_and_then_traced_to_its_line(every):
    memory = profile_of(factory("leaks_now_and_then", every=every), steps=100).memory
    (site,) = memory.leak_sites
    assert site.bytes == pytest.approx(4000 / every, rel=0.08)
    assert short(site.source) == line_of(factories.leaks_now_and_then, "torch.ones")
    assert site.holder == "model.kept (a list)"


def test_tensors_in_a_cycle_are_garbage():
    profile = profile_of(factory("makes_cycles"))
    (site,) = profile.memory.garbage_sites
    assert (profile.memory.garbage_bytes_per_step, site.bytes) == (4000, 4000)
    assert short(site.source) == line_of(factories.makes_cycles, "torch.ones")
    assert ["collector" in note for note in profile.notes] == [True]


@pytest.mark.parametrize(
    ("name", "text", "holder"),
    [
        ("chains_a_graph", "+ hidden", "the autograd graph of model.level"),
        ("keeps_arrays", "repeat", "model.kept (a list)"),
    ],
)
def test_growth_on_the_host_has_its_line_and_holder(name, text, holder):
    (site,) = profile_of(factory(name), steps=5).memory.host_leak_sites
    assert (short(site.source), site.holder) == (line_of(getattr(factories, name), text), holder)


@pytest.mark.parametrize("seed", range(3))
def test_late_optimizer_state_is_no_leak_and_steps_that_differ_are_sampled(seed):
    memory = profile_of(factory("random_depth"), optimizer="adamw", seed=seed).memory
    assert (memory.leak_bytes_per_step, memory.host_leak_bytes_per_step) == (0, 0)
    assert len(memory.peak_samples_bytes) > 10 and len(set(memory.peak_samples_bytes)) > 3


def test_a_job_has_the_peak_of_each_phase_and_no_new_phase():
    profile = profile_of(factory("plain"), optimizer="sgd")
    memory = profile.memory
    assert list(memory.peak_by_phase) == ["forward", "backward", "optimizer"]
    assert memory.peak_by_phase["optimizer"] == memory.resident_bytes + ACTING_BYTES
    assert sum(profile.time.wall_seconds.values()) == pytest.approx(profile.time.recorded_seconds)


@pytest.mark.parametrize("fields", [{}, {"accumulate": 2, "clip_norm": 1}, {"estimate": True}])
def test_a_factorys_own_optimizer_is_the_one_that_steps(fields):
    at_peak = profile_of(factory("own_optimizer"), **fields).memory.at_peak
    assert at_peak["optimizer"] == 3 * ACTING_BYTES + 2 * 4


@pytest.mark.parametrize(
    ("args", "fields", "names"),
    [
        ({}, {}, {"generator", "critic"}),
        ({"is_named": True}, {}, {"g", "d"}),
        ({}, {"estimate": True}, {"generator", "critic"}),
    ],
)
def test_a_factorys_own_step_is_measured_whole(args, fields, names):
    profile = profile_of(factory("own_step", **args), **fields)
    at_peak, (leak,) = profile.memory.at_peak, profile.memory.leak_sites
    assert {f.module for f in profile.functions if f.kind == "module"} == names
    assert (at_peak["parameters"], at_peak["inputs"]) == (4 * (8 * 16 + 16 + 17), 4 * 4 * 8)
    assert at_peak["optimizer"] == 2 * 4 * (8 * 16 + 16) + 2 * 4
    assert (leak.bytes, leak.holder) == (4 * 4, "kept (a list)")


@pytest.mark.parametrize(
    ("model", "fields", "words"),
    [
        (factory("own_optimizer"), {"optimizer": "sgd"}, "returns its own"),
        (
            factory("own_optimizer"),
            {"backward": False},
            "backward: cannot be combined with an optimizer",
        ),
        (factory("own_step"), {"precision": "bf16"}, "precision: has no effect"),
        (factory("own_step"), {"strategy": "checkpoint"}, "strategy: has no effect"),
        (factory("own_step", extra={"inputs": 1}), {}, "'inputs' beside step"),
        (factory("own_step", extra={"step": 1}), {}, "its step is a int"),
        (factory("own_step", extra={"models": [1]}), {}, "dict of names"),
    ],
)
def test_what_cannot_go_with_them_is_refused(model, fields, words):
    with pytest.raises(SpecError, match=words):
        profile_of(model, **fields)


def test_a_factory_does_not_see_gradcosts_arguments():
    assert profile_of(factory("parses_arguments")).memory.peak_bytes
