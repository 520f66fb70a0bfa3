"""What a script sees of its GPU, of the host, and of values that were never computed."""

import copy
import json
import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from gradcost.errors import EstimateError
from tests.support.emulating import emulation

NAMES = {"torch": torch, "nn": nn, "numpy": numpy, "copy": copy, "math": math}


@pytest.fixture(scope="module")
def emulated():
    with emulation() as found:
        yield found


@pytest.fixture
def value_of(emulated):
    """`lost` is a product that was left out, and `count` an integer that follows from it."""
    card = torch.ones(4, 4, device="cuda")
    lost = card @ card
    names = {"host": torch.ones(4, 4), "card": card, "lost": lost, "count": (lost > 0).sum()}
    return lambda text: eval(text, NAMES | names)


@pytest.mark.parametrize(
    "text",
    [
        "host.cuda()",
        "host.to(0)",
        "host.to(torch.device(0), torch.half, True)",
        "host.to(card)",
        "host.type_as(card)",
        "host.type(torch.cuda.FloatTensor)",
        "host.pin_memory().to('cuda:0', non_blocking=True)",
        "torch.cuda.LongTensor([1])",
        "torch.tensor([1], device='cuda')",
        "torch.as_tensor(numpy.ones(2), device=card.device)",
        "torch.as_tensor(card)",
        "torch.zeros_like(host, device='cuda')",
        "torch.rand(2, generator=torch.Generator('cuda'), device=torch.cuda.current_device())",
        "torch.empty(2, device=torch.accelerator.current_accelerator())",
        "card.new_ones(2)",
        "card.double()[torch.tensor([0])]",
        "torch.tensor(2.0) * card",
        "torch.vmap(lambda row: torch.ones(1, device=row.device) + row)(card)",
        "copy.deepcopy(card)",
        "copy.deepcopy(nn.Linear(300, 300).to(0)).weight",
        "nn.Linear(2, 2, device='cuda').half().bias",
        "nn.init.trunc_normal_(torch.empty(300, 300).cuda(), a=-0.04, b=0.04)",
        "nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).cuda().eval()(card[None])",
        "nn.LazyLinear(2).cuda()(card)",
        "nn.SyncBatchNorm(4).cuda()(card)",
        "card.record_stream(torch.get_device_module().Stream()) or card",
        "nn.DataParallel(nn.Linear(4, 4))(host)",
        "nn.functional.one_hot(lost.argmax(1), 4)",
    ],
)
def test_this_is_on_the_card(value_of, text):
    tensor = value_of(text)
    assert tensor.is_cuda and str(tensor.device) == "cuda:0" and "cuda" in tensor.type()


@pytest.mark.parametrize(
    "text",
    [
        "card.cpu()",
        "card.to(host)",
        "card.type(torch.FloatTensor)",
        "host.copy_(card)",
        "host.view_as(card)",
        "(host.cuda(), torch.as_tensor(host, device='cuda'), host)[2]",
        "torch.tensor([lost.sum(), count])",
        "torch.zeros_like(card, device='cpu')",
        "torch.empty(2, pin_memory=True)",
        "copy.deepcopy(host)",
    ],
)
def test_this_is_on_the_host(value_of, text):
    assert value_of(text).device == torch.device("cpu")


def test_a_default_device_is_followed(emulated):
    with torch.device("cuda"):
        made = [nn.Linear(2, 2).weight, torch.as_tensor([1]), torch.ones(1, device="cpu")]
    for name in ("torch.cuda.FloatTensor", "torch.FloatTensor"):
        torch.set_default_tensor_type(name)
        made.append(torch.ones(1))
    assert [tensor.is_cuda for tensor in made] == [True, True, False, True, False]


def test_the_host_computes_whatever_its_size(emulated):
    tokens = torch.arange(2**22 + 2)
    assert tokens.flip(0).numpy()[0] == 2**22 + 1
    assert (torch.ones(300, 300) @ torch.ones(300, 300)).sum().item() == 300**3
    batch = next(iter(DataLoader(tokens, 3, pin_memory=True)))
    assert (batch.cuda() + 1).tolist() == [1, 2, 3]


def test_the_host_keeps_the_kernels_that_the_card_replaces(emulated):
    x = torch.tensor([[[[3.0, 4, 0, 0, 0, 0, 0, 0]]]])
    assert nn.functional.rms_norm(x, [8])[0, 0, 0, 0].item() == pytest.approx(3 / (25 / 8) ** 0.5)
    assert nn.functional.scaled_dot_product_attention(x, x, x).tolist() == x.tolist()
    assert nn.GRU(8, 2)(x[0])[0].abs().max() < 1
    with pytest.raises(EstimateError, match="recurrent layer"):
        nn.GRU(8, 2).cuda()(x[0].cuda())


def test_autocast_serves_the_card_alone(value_of):
    with torch.autocast("cuda"), torch.autocast("cpu", enabled=False):
        assert torch.is_autocast_enabled()
        found = [
            value_of(text).dtype for text in ("card @ card", "host @ host", "lost.half().exp()")
        ]
    assert found == [torch.float16, torch.float32, torch.float32]


def test_the_card_answers_with_its_own_figures(emulated):
    assert torch.cuda.get_device_capability() == (8, 9) and torch.cuda.device_count() == 1
    before = torch.cuda.memory_allocated()
    kept = torch.empty(2**20, device="cuda")
    assert torch.cuda.memory_allocated() - before == kept.nbytes
    assert 23 < torch.cuda.mem_get_info()[1] / 2**30 < 24


@pytest.mark.parametrize(
    "text",
    [
        "torch.isfinite(lost).all()",
        "not torch.isnan(lost).any()",
        "not torch.isinf(lost.sum())",
        "torch.isnan(lost).sum() == 0",
        "math.isfinite(lost.mean().item())",
        "lost.mean() < 1e9",
        "not lost.mean().cpu() < 0.01",
        "torch.equal(lost, card)",
    ],
)
def test_a_sanity_check_passes(value_of, text):
    assert value_of(text)


def test_a_placeholder_can_be_logged(value_of):
    loss, hits = value_of("lost.mean().item()"), value_of("count.item()")
    assert f"{hits + 1:d} {3 * loss / hits:.1f} {'%d' % hits}" == "2 3.0 1"  # noqa: UP031
    assert json.dumps(pickle.loads(pickle.dumps([loss, hits]))) == "[1.0, 1]"


@pytest.mark.parametrize(
    "text",
    [
        "card[:count]",
        "card[: count.item() // 2]",
        "card[count.item()]",
        "torch.zeros(count)",
        "torch.arange(lost.mean())",
        "torch.arange(count)",
        "torch.arange(count.item())",
        "range(count.tolist())",
        "card[lost > 0]",
        "card.cpu()[lost.cpu() > 0]",
        "torch.tensor([count.item()]).nonzero()",
        "nn.functional.one_hot(lost.argmax(1))",
        "[0 for _ in iter(lambda loss=lost.sum().item(): loss > 0.5, False)]",
    ],
)
def test_a_shape_that_was_never_computed_is_refused_with_its_line(value_of, text):
    with pytest.raises(EstimateError, match=r"cannot be estimated at <string>:1\b"):
        value_of(text)


def test_a_placeholder_that_torch_takes_for_no_size_is_explained(emulated, value_of):
    with pytest.raises(TypeError) as caught:
        value_of("torch.zeros(math.ceil(lost.mean().item()))")
    assert "at <string>:1: a tensor's value" in str(emulated.kernels.explained(caught.value))


def test_what_needs_a_real_gpu_is_refused(value_of):
    with pytest.raises(EstimateError, match="two GPUs in one process"):
        value_of("card.to('cuda:1')")
    with pytest.raises(EstimateError, match="needs a real GPU"):
        torch.cuda.CUDAGraph()
    with pytest.raises(EstimateError, match="second thread"), ThreadPoolExecutor() as pool:
        pool.submit(torch.ones(1).cuda).result()
    with pytest.raises(EstimateError, match="data_parallel"):
        torch.distributed.device_mesh.DeviceMesh("cuda", [0])
