"""The clocks of the host, the card and the link, and the time of one kernel, by arithmetic."""

from math import hypot

import pytest
import torch
from pytest import approx

from gradcost.engine.estimate.playback import Launch, launches_of, play
from gradcost.engine.measure.recorder import calls
from gradcost.engine.ops.flops import flops_of
from gradcost.engine.ops.forms import Call, Form, described, leaves, on_meta
from gradcost.engine.ops.gpu_seconds import Constants, kernel_seconds
from gradcost.engine.ops.gpu_work import COLLECTIVE, Kernel, kernel_of
from gradcost.spec.cards import CARDS

aten = torch.ops.aten
# A launch takes the host 2 s, and nothing is lost anywhere else.
IDEAL = Constants(
    bandwidth_share=1,
    plain_intensity=1e30,
    tensor_intensity=1e30,
    tile_terms=0,
    idle_waves=0,
    paces={},
    least_seconds=0,
    cache_bytes_per_second=0,
    call_seconds=1,
    link_share=1,
    hop_seconds=0,
)
A100, T4 = CARDS["a100-80gb"], CARDS["t4"]


def work(seconds, manner="alone", phase="backward", module=None):
    return Launch(Kernel("mm", seconds), 1, manner, phase, module)


def sending(seconds, manner):
    return Launch(Kernel(COLLECTIVE + "allreduce", seconds), 1, manner, "communication")


def played(*launches):
    return play(launches, lambda kernel: kernel.moved_bytes, IDEAL)


def test_the_card_waits_for_the_host_between_short_kernels():
    assert played(*[work(1)] * 10).by_cause == {"launches": 11, "kernels": 10}


def test_a_long_kernel_hides_the_launches_of_the_short_ones_after_it():
    assert played(work(100), *[work(1)] * 10).by_cause == {"launches": 2, "kernels": 110}


def test_the_host_cannot_run_ahead_by_more_than_the_queue_holds():
    assert played(work(10_000), *[work(0)] * 2000).seconds == 2 + 10_000 + 2 * (2001 - 1024)


def test_the_ops_of_a_data_loader_do_not_delay_the_first_kernel():
    def op(name, phase, *kernels):
        return calls.Call("op", name, None, None, phase, 0, None, 0, 0, kernels=kernels)

    loading = [op("aten::select", "data")] * 4096
    step = [op("aten::t", "forward"), op("aten::mm", "forward", Kernel("mm", 1))]
    assert [launch.calls for launch in launches_of(loading + step)] == [2]


def test_a_wait_for_a_launch_counts_to_the_module_and_the_phase_that_it_delays():
    step = played(work(1, phase="forward", module="a"), work(5, module="b"), work(3))
    assert step.by_module == {"a": 2 + 1, "b": 1 + 5}
    assert step.by_phase == {"forward": 3, "backward": 6 + 3}


@pytest.mark.parametrize(
    ("manner", "seconds", "waited"), [("behind", 30, 0), ("behind", 80, 30), ("alone", 30, 30)]
)
def test_backward_hides_the_averaging_of_gradients_and_the_optimizer_waits(manner, seconds, waited):
    step = played(work(50), sending(seconds, manner), work(50), work(10, phase="optimizer"))
    assert step.by_cause.get("communication", 0) == waited
    assert step.seconds == 2 + 110 + waited


@pytest.mark.parametrize(("seconds", "total"), [(30, 2 + 30 + 3 * 50), (80, 2 + 3 * 80 + 50)])
def test_a_blocks_weights_travel_while_the_block_before_computes(seconds, total):
    block = [sending(seconds, "prefetched"), work(0, "unpacking"), work(50)]
    assert played(*block * 3).seconds == total


def kernel(op, *args, **kwargs):
    call = Call.of(op, args, kwargs, False)
    result, args, kwargs = on_meta(call)
    outputs = list(leaves(described(result, args, kwargs), Form))
    return kernel_of(call, outputs, flops_of(op, args, kwargs, result))


def blank(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


@pytest.mark.parametrize(
    ("card", "dtype", "rate"),
    [
        (CARDS["rtx-4090"], torch.float16, 0.95 * 165.2e12),
        (A100, torch.float32, 19.5e12),
        (A100, torch.bfloat16, 312e12),
        (T4, torch.bfloat16, 8.1e12),
    ],
)
def test_a_product_runs_at_the_cards_rate_for_its_dtype(card, dtype, rate):
    square = blank(8192, 8192, dtype=dtype)
    moving = 3 * square.nbytes / card.bandwidth_bytes_per_second
    seconds = kernel_seconds(kernel(aten.mm.default, square, square), card, IDEAL)
    assert seconds == approx(hypot(2 * 8192**3 / rate, moving))


def test_float32_is_tf32_in_convolutions_and_where_the_script_allows_it():
    product = aten.mm.default, blank(64, 64), blank(64, 64)
    options = None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1
    convolution = aten.convolution.default, blank(1, 8, 9, 9), blank(8, 8, 3, 3), *options
    assert (kernel(*product).dtype, kernel(*convolution).dtype) == ("fp32", "tf32")
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        assert kernel(*product).dtype == "tf32"
    finally:
        matmul.fp32_precision = before


def test_a_product_in_place_has_its_flops():
    assert kernel(aten.addmm_.default, blank(3, 5), blank(3, 4), blank(4, 5)).flops == 2 * 3 * 4 * 5


def test_a_product_with_a_wider_result_runs_at_the_rate_of_its_factors():
    half = blank(8, 8, dtype=torch.bfloat16)
    found = kernel(aten.addmm.dtype, blank(8, 8), half, half, torch.float32)
    assert (found.flops, found.dtype) == (2 * 8**3, "bf16")


def test_causal_attention_does_half_the_work():
    heads, op = (
        [blank(2, 4, 128, 64, dtype=torch.bfloat16)] * 3,
        aten._scaled_dot_product_flash_attention,
    )
    assert kernel(op.default, *heads).flops == 2 * 2 * (2 * 4 * 128 * 128 * 64)
    assert kernel(op.default, *heads, 0.0, True).flops == 2 * (2 * 4 * 128 * 128 * 64)


@pytest.mark.parametrize(
    ("op", "args", "numbers"),
    [
        (aten.add.Tensor, (blank(1000), blank(1000)), 3000),
        (aten.add_.Tensor, (blank(1000), blank(1000)), 3000),
        (aten.add.Tensor, (blank(10, 100), blank(100).expand(10, 100)), 2100),
        (aten.copy_.default, (blank(1000), blank(1000)), 2000),
        (aten.zero_.default, (blank(1000),), 1000),
        (aten.embedding.default, (blank(9999, 100), blank(10, dtype=torch.long)), 2000),
    ],
)
def test_a_kernel_moves_only_what_it_reads_and_writes(op, args, numbers):
    assert kernel_seconds(
        kernel(op, *args), A100, IDEAL._replace(elements_per_second=1e30)
    ) == approx(4 * numbers / 2039e9)
