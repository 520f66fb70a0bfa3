"""A CUDA script's estimate, against arithmetic and against the same step as a spec."""

from functools import partial

import pytest
import torch
from torch import distributed, nn
from torch.utils.checkpoint import checkpoint

from gradcost.engine.measure import schedule
from gradcost.engine.models.zoo.gpt import GPT, TokenLoss
from gradcost.errors import EstimateError
from gradcost.schema.job import is_estimate
from gradcost.service.uploads.checks import check_profile
from tests.support.emulating import estimate
from tests.support.measuring import line_of, profile_of, short

WIDTH, ROWS = 4096, 512
WEIGHT_BYTES, SIGNAL_BYTES = 4 * WIDTH * WIDTH, 4 * ROWS * WIDTH
# For the two threads of cuBLAS on this card, and for cuBLASLt.
WORKSPACE_BYTES = 2 * (8 * 2**20 + 128 * 2**10) + 2**20
SHAPE = {"vocab": 4096, "width": 256, "heads": 4, "layers": 1, "seq_len": 128, "dropout": 0.1}


def train(model, batch, optimizer, steps=3, loss_of=lambda model, x: model(x).sum()):
    for _ in range(steps):
        loss_of(model, batch()).backward()
        optimizer.step()
        optimizer.zero_grad()


def linear():
    return nn.Linear(WIDTH, WIDTH, bias=False)


def signal():
    return torch.ones(ROWS, WIDTH, device="cuda")


def test_only_what_is_on_the_card_counts():
    def script():
        data, model, on_host = torch.ones(2 * ROWS, WIDTH), linear().cuda(), linear()
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)

        def batch():
            on_host.load_state_dict(model.state_dict())
            return (data * 2)[:ROWS].to("cuda")

        train(model, batch, optimizer)

    profile = estimate(script)
    check_profile(profile, None)
    memory = profile.memory
    assert is_estimate(profile.spec.model_dump(), memory.peak_bytes, profile.time.step_seconds)
    assert memory.at_peak["parameters"] == memory.at_peak["gradients"] == WEIGHT_BYTES
    assert memory.at_peak["optimizer"] == 2 * WEIGHT_BYTES + 512
    # The batch, the output's gradient as a dense matrix, and a block for each scalar.
    rest = memory.peak_bytes - 4 * WEIGHT_BYTES - WORKSPACE_BYTES
    assert SIGNAL_BYTES <= rest <= 2 * SIGNAL_BYTES + 4 * 512
    assert memory.at_peak["inputs"] == SIGNAL_BYTES
    assert memory.peak_bytes < memory.reserved_peak_bytes < memory.needed_bytes and memory.fits_gpu


@pytest.mark.parametrize(
    ("precision", "dtype", "fused"), [("amp-bf16", torch.bfloat16, None), ("amp-fp16", None, True)]
)
def test_a_script_has_the_bytes_and_the_work_of_its_spec(precision, dtype, fused):
    def script():
        model, loss_fn = GPT(**SHAPE).to("cuda"), TokenLoss()
        optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
        scaler = torch.GradScaler("cuda", enabled=dtype is None)
        x, y = (torch.randint(4096, (8, 128)).cuda() for _ in "xy")
        for _ in range(3):
            with torch.autocast("cuda", dtype):
                loss = loss_fn(model(x), y)
            scaler.scale(loss).backward()
            del loss
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

    optimizer = {"kind": "adamw", "implementation": "fused" if fused else "foreach"}
    fields = {"device": "cuda", "gpu": "rtx-4090", "precision": precision, "optimizer": optimizer}
    spec = profile_of({"kind": "zoo", "name": "gpt", "args": SHAPE}, **fields)
    own = estimate(script)
    assert own.work.flops == spec.work.flops
    # A spec counts the optimizer's step counters, which are on the host unless it is fused.
    counters = 0 if fused else 512 * len([*GPT(**SHAPE).parameters()])
    assert abs(own.memory.peak_bytes + counters - spec.memory.peak_bytes) <= 1024
    for category in ("parameters", "activations"):
        assert own.memory.at_peak[category] == pytest.approx(spec.memory.at_peak[category], abs=512)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_what_is_recomputed_is_on_the_card_and_under_autocast(is_reentrant):
    seen = []

    def block(model, x):
        seen.append((torch.zeros(1, device=x.device).is_cuda, model(x).dtype))
        return model(x).sin().sin().sin()

    def loss_of(model, x):
        with torch.autocast("cuda"):
            return checkpoint(block, model, x.requires_grad_(), use_reentrant=is_reentrant).sum()

    def script():
        model = linear().cuda()
        train(model, signal, torch.optim.SGD(model.parameters()), loss_of=loss_of)

    assert estimate(script).work.flops_by_phase["recompute"] == 2 * 2 * ROWS * WIDTH * WIDTH
    assert seen == [(True, torch.float16)] * 6


def test_activations_that_are_saved_on_the_cpu_leave_the_card():
    def loss_of(model, x):
        with torch.autograd.graph.save_on_cpu(pin_memory=True):
            # `x` is left alone, since whether the caller holds it too depends on the interpreter.
            y = model(x)
            for _ in range(20):
                y = y.sin()
            return y.sum()

    def script():
        model = linear().cuda()
        train(model, signal, torch.optim.SGD(model.parameters()), loss_of=loss_of)

    forward_bytes = estimate(script).memory.peak_by_phase["forward"]
    # The batch, and one sine with its input.
    assert forward_bytes - WEIGHT_BYTES - WORKSPACE_BYTES == 3 * SIGNAL_BYTES


def test_outputs_that_pile_up_leak_on_the_side_where_they_are_kept():
    def script():
        model, on_card, on_host = linear().cuda(), [], []

        def loss_of(model, x):
            on_card.append((output := model(x)).detach())
            on_host.append(output.detach().half().cpu())
            return output.sum()

        train(model, signal, torch.optim.SGD(model.parameters()), 5, loss_of)

    memory = estimate(script).memory
    assert memory.leak_bytes_per_step == SIGNAL_BYTES
    assert memory.host_leak_bytes_per_step == pytest.approx(SIGNAL_BYTES / 2, rel=0.01)


def test_what_is_made_while_no_recording_runs_has_whole_blocks_too(monkeypatch):
    monkeypatch.setattr(schedule, "MOST_IDLE_CALLS", 50)

    def script():
        model = linear().cuda()
        for number in range(200):
            model.register_buffer(f"b{number}", torch.ones(3, device="cuda"))
        train(model, signal, torch.optim.SGD(model.parameters()))

    assert estimate(script).memory.at_peak["buffers"] == 200 * 512


def test_distributed_data_parallel_has_its_bucket_on_the_card():
    def script():
        distributed.init_process_group("nccl", store=distributed.HashStore(), rank=0, world_size=1)
        model = nn.parallel.DistributedDataParallel(linear().to(0), device_ids=[0])
        train(model, signal, torch.optim.SGD(model.parameters()), 4)

    try:
        at_peak = estimate(script).memory.at_peak
    finally:
        distributed.destroy_process_group()
    assert at_peak["parameters"] == at_peak["communication"] == WEIGHT_BYTES


def test_a_branch_on_a_placeholder_is_noted_with_its_line():
    def loss_of(model, x):
        loss = model(x).sum()
        if round(loss.item() / 2, 3) > 100:
            raise AssertionError
        print(f"{loss:.2f}", loss.item())
        return loss

    def script():
        model = torch.compile(linear().cuda())
        train(model, signal, torch.optim.SGD(model.parameters()), loss_of=loss_of)

    notes = estimate(script).notes
    (place,) = [note.split(" at ")[1].split(". ")[0] for note in notes if "branch at" in note]
    assert short(place) == line_of(loss_of, "> 100")
    assert any("torch.compile is left out" in note for note in notes)


def test_a_script_that_stays_on_the_cpu_is_refused():
    def script():
        model = linear()
        train(model, lambda: torch.ones(ROWS, WIDTH), torch.optim.SGD(model.parameters()))

    with pytest.raises(EstimateError, match="trains on the CPU"):
        estimate(script)


def test_the_advice_to_checkpoint_can_be_followed_in_an_estimate():
    def script(call):
        class Stack(nn.Sequential):
            def forward(self, x):
                for block in self:
                    x = call(block, x)
                return x

        model = Stack(*(nn.Sequential(linear(), nn.GELU(), linear()) for _ in range(4))).cuda()
        batch = partial(torch.randn, 64 * ROWS, WIDTH, device="cuda")
        train(model, batch, torch.optim.SGD(model.parameters()))

    before = estimate(script, nn.Module.__call__)
    (advice,) = [own for own in before.advice if "Gradient checkpointing" in own.message]
    assert "torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False)" in advice.message
    after = estimate(script, partial(checkpoint, use_reentrant=False))
    saved_bytes = before.memory.peak_bytes - after.memory.peak_bytes
    assert saved_bytes == pytest.approx(advice.bytes, rel=0.15)
