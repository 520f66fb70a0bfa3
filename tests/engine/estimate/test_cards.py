"""Estimates for a card: the reserved bytes, the verdict, and where they are shown."""

import json
import resource

import pytest

from gradcost import Profile, compare
from gradcost.bot.config import Gate
from gradcost.bot.gate import Measured, judged
from gradcost.bot.text import cells
from gradcost.engine.estimate import addresses, reserved
from gradcost.report.delta_text import delta_text
from gradcost.report.html.standalone import standalone_page
from gradcost.report.text import profile_text
from tests.support.measuring import profile_of
from tests.support.processes import gradcost
from tests.support.specs import factory

MIB = 2**20
# Its weight has 64 MiB, and its input and output 16 MiB each.
LINEAR = {"type": "Linear", "in_features": 4096, "out_features": 4096, "bias": False}
MODEL = {"kind": "layers", "layers": [LINEAR], "input_shape": [4096]}


def forward_on(memory, **fields):
    gpu = {"name": "<b>", "memory": memory, "context": "10MiB", "workspace": "19MiB"}
    return profile_of(MODEL, gpu=gpu, device="cuda", batch_size=1024, backward=False, **fields)


@pytest.fixture(scope="module")
def roomy():
    return forward_on("1GiB")


@pytest.fixture(scope="module")
def small():
    return forward_on("100MiB")


def test_the_reserve_is_the_segments_of_the_weight_the_batch_cublas_and_the_output(roomy):
    memory = roomy.memory
    assert memory.reserved_peak_bytes == (64 + 16 + 20 + 16) * MIB
    assert memory.needed_bytes == memory.reserved_peak_bytes + 10 * MIB + memory.gpu.margin_bytes
    assert 0 < memory.gpu.margin_bytes < 0.06 * memory.peak_bytes
    assert (memory.fits_gpu, memory.gpu.too_close_to_call) == (True, False)
    assert Profile.model_validate_json(roomy.model_dump_json()).memory == memory


@pytest.mark.parametrize(("more_bytes", "fits"), [(0, True), (-1, False)])
def test_the_verdict_turns_at_the_needed_bytes_and_is_too_close_there(roomy, more_bytes, fits):
    profile = forward_on(roomy.memory.needed_bytes + more_bytes)
    assert (profile.memory.fits_gpu, profile.memory.gpu.too_close_to_call) == (fits, True)
    assert "Too close to call" in profile_text(profile)


def test_expandable_segments_come_from_the_spec_or_from_torchs_variable(roomy, monkeypatch):
    asked = forward_on("1GiB", expandable_segments=True).memory
    # The large blocks' 116 MiB, in pages of 20.
    assert asked.reserved_peak_bytes == 120 * MIB
    assert asked.needed_bytes == roomy.memory.gpu.expandable_needed_bytes
    monkeypatch.setenv(
        "PYTORCH_CUDA_ALLOC_CONF", "roundup_power2_divisions:0,expandable_segments:True"
    )
    assert forward_on("1GiB").memory.needed_bytes == asked.needed_bytes


def test_a_model_is_moved_to_the_card_after_it_is_cast():
    assert forward_on("1GiB", precision="bf16").memory.reserved_peak_bytes == (32 + 20 + 20) * MIB


def test_without_a_card_a_profile_has_no_verdict():
    memory = profile_of(MODEL, estimate=True, device="cuda").memory.model_dump()
    assert memory["reserved_peak_bytes"] is None
    assert not {"needed_bytes", "fits_gpu", "gpu"} & memory.keys()


def test_a_rank_counts_nccls_buffers_and_fsdps_streams(monkeypatch):
    traces, replay = [], reserved.replay
    monkeypatch.setattr(reserved, "replay", lambda t, a: traces.append(t) or replay(t, a))
    profile = profile_of(
        MODEL, gpu="h100", device="cuda", data_parallel={"kind": "fsdp", "devices": 4}
    )
    aside = {(size, stream) for _, size, stream in traces[0].requests if stream}
    # The whole weight is gathered on one, and a quarter of its gradient arrives on another.
    assert aside == {(64 * MIB, 1), (16 * MIB, 2)}
    assert profile.ranks[0].memory == profile.memory
    assert profile.memory.gpu.communication_bytes > 0
    assert "for NCCL" in profile_text(profile)


def test_reports_give_the_verdict_and_keep_a_cards_name_as_text(roomy, small):
    assert "GPU   Fits on <b>: it needs" in profile_text(roomy)
    assert "Does not fit on <b>" in profile_text(small)
    page = standalone_page(small)
    assert "On &lt;b&gt;" in page
    assert "Does not fit" in page


def test_a_verdict_on_training_says_so_if_it_counts_no_optimizer(roomy):
    def text(**fields):
        return profile_text(profile_of(MODEL, gpu="t4", device="cuda", **fields))

    assert "No optimizer is counted" in text(optimizer="none")
    assert "No optimizer is counted" not in text(optimizer="sgd") + profile_text(roomy)


@pytest.mark.parametrize(
    ("name", "is_told"), [("plain", True), ("own_optimizer", False), ("own_step", False)]
)
def test_a_factory_is_told_of_a_missing_optimizer_only_if_it_brings_none(name, is_told):
    text = profile_text(profile_of(factory(name), gpu="t4", device="cuda"))
    assert ("No optimizer is counted" in text) == is_told


def test_a_head_that_no_longer_fits_regresses_although_its_peak_is_the_same(roomy, small):
    result = judged("a", "a.yaml", Measured(roomy), Measured(small), Gate())
    assert (result.outcome, result.reasons) == ("regressed", ["gpu"])
    assert cells(result)[0] == "regressed, no longer fits its card"
    assert "The head does not fit on its card" in delta_text(compare(roomy, small))
    assert judged("a", "a.yaml", Measured(small), Measured(small), Gate()).outcome == "unchanged"


def test_ulimit_is_blamed_only_where_it_is_set(monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (resource.RLIM_INFINITY,) * 2)
    assert "ulimit" not in addresses.shortage()
    monkeypatch.setattr(resource, "getrlimit", lambda _: (2**40,) * 2)
    assert "ulimit -v" in addresses.shortage()


def test_a_step_of_nine_tebibytes_is_estimated(tmp_path):
    wide = {"type": "Linear", "in_features": 2**21, "out_features": 9 * 2**16, "bias": False}
    model = {"kind": "layers", "layers": [wide], "input_shape": [2**21]}
    (file := tmp_path / "spec.json").write_text(json.dumps({"model": model, "gpu": "h200"}))
    done = gradcost("run", str(file), "--json")
    memory = json.loads(done.stdout)["memory"]
    assert memory["peak_bytes"] == pytest.approx(9 * 2**40, rel=1e-3)
    assert memory["fits_gpu"] is False
