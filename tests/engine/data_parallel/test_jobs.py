"""Jobs on real gloo ranks, held against plain autograd, arithmetic and their estimates."""

from itertools import count
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.fsdp import FSDPModule

from benchmarks import data_parallel as benchmark
from gradcost import JobFailedError, SpecError, compare
from gradcost.engine.ranks import group
from gradcost.engine.ranks.group import RankGroup
from gradcost.engine.run import run
from gradcost.report.text import profile_text
from tests.support import parallel_cases as cases
from tests.support.measuring import line_of
from tests.support.processes import is_gone

KINDS = benchmark.KINDS
WEIGHT_BYTES = sum(p.nbytes for p in cases.Language().parameters())


@pytest.fixture(scope="module")
def pair(fork_server):
    with RankGroup(2) as group:
        yield group


def case(name="language", **args):
    factory = f"tests.support.parallel_cases:{name}"
    return {"model": {"kind": "python", "factory": factory, "args": args}}


def result_of(fields, kind, group=None, devices=2, **more):
    return run(benchmark.request_of(fields, kind, devices, **more), ranks=group)


def estimate_of(fields, kind, devices=2):
    return result_of(fields | {"estimate": True}, kind, devices=devices).profile


@pytest.mark.parametrize("kind", KINDS)
def test_uneven_shares_and_labels_with_tied_and_unused_weights_give_the_whole_gradient(kind, pair):
    fields = case(has_spare=True) | {"batch_size": 5, "accumulate": 2, "optimizer": "sgd"}
    assert benchmark.gradient_error(fields, kind, 2, pair) < 1e-12


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_a_weight_that_only_one_rank_uses_gets_that_ranks_gradient(kind, pair, tmp_path):
    fields, file = case(has_rare=True) | {"precision": "fp64"}, tmp_path / "tensors"
    if kind == "fsdp" and not hasattr(FSDPModule, "set_reduce_scatter_unused_params"):
        # On ranks of its own, since a group is out of step after a failure.
        with pytest.raises(JobFailedError, match=r"Use ddp, or torch 2\.13 or newer"):
            result_of(fields, kind)
        return
    profile = result_of(fields, kind, pair, tensors_file=file).profile
    work = benchmark.build_workload(benchmark.request_of(fields))
    model, (tokens, labels) = work.model.double(), work.tensors()
    logits = torch.cat([model(tokens[:3]), model(tokens[3:])])
    cases.loss_of(logits, labels).backward()
    expected = {f"grad/{name}": p.grad for name, p in model.named_parameters()}
    torch.testing.assert_close(load_file(file), expected, rtol=0, atol=1e-12)
    assert (profile.check.passed, profile.check.adds_up) == (True, False)


def test_three_ranks_shard_a_library_model(fork_server):
    with RankGroup(3) as group:
        fields = benchmark.MODELS["GPT-2"] | {"batch_size": 6}
        assert benchmark.gradient_error(fields, "fsdp", 3, group) < 1e-6


@pytest.mark.parametrize("kind", KINDS)
def test_each_rank_holds_what_its_kind_leaves_it_and_the_estimate_agrees(kind, pair):
    fields = case() | {"batch_size": 4, "optimizer": {"kind": "sgd", "momentum": 0.9}}
    profile, guess = result_of(fields, kind, pair).profile, estimate_of(fields, kind)
    peaks = [rank.memory.at_peak for rank in profile.ranks]
    weights, state = (sum(own[name] for own in peaks) for name in ("parameters", "optimizer"))
    assert weights == WEIGHT_BYTES * (2 if kind in ("ddp", "zero1") else 1)
    assert state == WEIGHT_BYTES * (2 if kind == "ddp" else 1)
    assert [own["inputs"] for own in peaks] == [2 * 2 * 16 * 8] * 2
    if kind in ("ddp", "zero1"):
        assert [own["communication"] for own in peaks] == [WEIGHT_BYTES] * 2
    assert profile.time.wall_seconds["communication"] > 0
    assert profile.memory.at_peak["other"] < 100 and not profile.memory.leak_bytes_per_step
    assert guess.memory.peak_bytes == pytest.approx(profile.memory.peak_bytes, abs=512)
    assert guess.memory.at_peak == pytest.approx(profile.memory.at_peak, abs=512)
    assert "the fullest of 2" in (text := profile_text(profile)) and "Check passed" in text


@pytest.mark.parametrize(
    ("kind", "more"),
    [
        ("ddp", {"accumulate": 2, "strategy": {"kind": "checkpoint", "step_budget": "90%"}}),
        ("zero1", {"lora": 2, "precision": "amp-bf16", "clip_norm": 1}),
        ("zero2", {"accumulate": 2}),
        ("fsdp", benchmark.BLOCKS | {"chunked_loss": True, "clip_norm": 1}),
        ("fsdp", {"strategy": {"kind": "checkpoint", "step_budget": "92%"}, "lora": 2}),
    ],
    ids=str,
)
def test_it_combines_with_other_techniques_which_really_take_effect(kind, more, pair):
    plain = benchmark.llama(16, 2, 64) | {"batch_size": 4, "optimizer": "adamw"}
    result, guess = result_of(plain | more, kind, pair), estimate_of(plain | more, kind)
    assert result.failure is None and result.profile.check.passed
    peak_bytes = result.profile.memory.peak_bytes
    assert guess.memory.peak_bytes == pytest.approx(peak_bytes, rel=0.01)
    assert peak_bytes < 0.95 * estimate_of(plain, kind).memory.peak_bytes


def test_a_16_bit_head_beside_float32_adapters_is_sharded_or_refused_with_the_way_out(pair):
    fields = benchmark.llama(16, 2, 64) | {"batch_size": 2, "optimizer": "adamw", "lora": 2}
    fields["precision"], model = "bf16", fields["model"] | {"task": "token-classification"}
    assert result_of(fields | {"model": model}, "fsdp", pair).profile.check.passed
    with pytest.raises(SpecError, match="trains bfloat16 and float32"):
        estimate_of(fields | {"model": model}, "zero1")


@pytest.mark.parametrize(("kind", "precision"), [("ddp", "fp32"), ("fsdp", "amp-bf16")])
def test_lazy_layers_and_batch_norm_give_the_gradients_of_the_same_shares(kind, precision, pair):
    check = result_of(case("lazy_with_norm") | {"precision": precision}, kind, pair).profile.check
    assert (check.passed, check.adds_up) == (True, False)


def test_batch_norm_on_one_sample_a_rank_is_refused_with_the_way_out(pair):
    with pytest.raises(SpecError, match=r"one sample at a time.*larger batch_size"):
        result_of(case("lazy_with_norm") | {"batch_size": 3}, "ddp", pair)


def test_the_peak_does_not_depend_on_which_thread_frees_a_buffer(pair, tmp_path):
    usual = result_of(case(length=1), "fsdp", pair).profile
    late = result_of(case("with_late_frees", length=1, folder=str(tmp_path)), "fsdp").profile
    assert (tmp_path / "hidden").exists()
    assert late.memory.peak_by_phase == pytest.approx(usual.memory.peak_by_phase, abs=512)
    # The smallest buffer has 6,400 bytes.
    assert abs(compare(usual, late).peak_bytes.change) < 512
    assert not late.memory.leak_bytes_per_step


@pytest.mark.parametrize(
    ("kind", "rounds"), [("ddp", 2), ("zero1", 3), ("zero2", 2), ("fsdp", None)]
)
def test_an_estimate_counts_what_a_ring_sends(kind, rounds):
    root_bytes = 4 * cases.VOCABULARY * cases.WIDTH
    # The root's own weights stay gathered from forward to backward.
    whole_bytes = rounds * WEIGHT_BYTES if rounds else 3 * WEIGHT_BYTES - root_bytes
    (rank,) = estimate_of(case() | {"optimizer": "adamw"}, kind).ranks
    assert rank.sent_bytes == whole_bytes // 2


def test_one_process_estimates_more_ranks_than_a_job_may_start():
    model = {"kind": "zoo", "name": "deep_mlp", "args": {"width": 512, "layers": 2}}
    fields = {"model": model, "batch_size": 512}
    whole = result_of(fields | {"estimate": True}, None).profile.memory.at_peak["parameters"]
    own = estimate_of(fields, "fsdp", 256).memory.at_peak["parameters"]
    assert own == whole // 256
    with pytest.raises(SpecError, match="estimate: true"):
        result_of(fields, "fsdp", devices=256)


@pytest.mark.parametrize(
    ("how", "kind", "words"),
    [
        ("dies", "crash", "Rank 1 of 2: its process .*SIGKILL"),
        ("fills", "out_of_memory", "Rank 1 of 2: "),
        ("hangs", "timeout", f"Rank 1 is at {line_of(cases.misbehaving, '.hung')}"),
    ],
)
def test_a_rank_that_fails_ends_the_job_with_its_cause(
    how, kind, words, tmp_path, fork_server, monkeypatch
):
    # The clock stands still until a rank hangs, and then each look at it takes an hour.
    hours, hung = count(3600, 3600), Path(f"{tmp_path}.hung")
    monkeypatch.setattr(group, "monotonic", lambda: next(hours) if hung.exists() else 0)
    fields = case("misbehaving", how=how, folder=str(tmp_path))
    fields["data_parallel"] = {"devices": 2, "timeout_seconds": 200}
    with pytest.raises(JobFailedError, match=words) as raised:
        result_of(fields, None)
    pids = [int(file.name) for file in tmp_path.iterdir()]
    assert raised.value.kind == kind and pids and all(map(is_gone, pids))


def test_the_check_fails_where_a_rank_computes_something_else(pair, tmp_path):
    result = result_of(case("misbehaving", how="errs", folder=str(tmp_path)), "ddp", pair)
    assert (result.profile.check.passed, result.failure.kind) == (False, "check_failed")


def test_a_memory_limit_is_held_against_each_rank(pair):
    model = {"kind": "zoo", "name": "deep_mlp", "args": {"width": 3000, "layers": 1}}
    result = result_of({"model": model, "batch_size": 2, "memory_limit": "100MB"}, "ddp", pair)
    assert result.failure.kind == "out_of_memory" and "fsdp" in result.failure.message
