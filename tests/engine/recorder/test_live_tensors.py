import gc

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradcost


@pytest.fixture(autouse=True)
def older_objects_ignored():
    """Not here: a user's census meets every object of every library."""
    gc.unfreeze()


@pytest.fixture
def growth():
    before = gradcost.memory_report()

    def since():
        now = gradcost.memory_report()
        return now.elements - before.elements, now.bytes - before.bytes

    return since


def test_a_storage_counts_once_and_whole(growth):
    base = torch.ones(100, dtype=torch.float64)
    views = [base[:10], base.view(10, 10), base.expand(5, 100)]
    assert growth() == (100, 800)
    del base, views[1:]
    assert growth() == (100, 800)
    views.clear()
    assert growth() == (0, 0)


def test_gradients_count(growth):
    model = nn.Linear(10, 10, bias=False)
    model(torch.ones(1, 10)).sum().backward()
    assert growth() == (200, 800)


def test_what_a_graph_keeps_counts_until_its_backward(growth):
    x = torch.ones(100, requires_grad=True)
    loss = x.exp().exp().sum()
    assert growth() == (301, 1204)
    loss.backward()
    assert growth() == (201, 804)


def test_counting_does_not_recompute_a_checkpoint():
    runs = []
    x = torch.ones(4, requires_grad=True)
    output = checkpoint(lambda a: runs.append(1) or a.exp(), x, use_reentrant=False)
    gradcost.memory_report()
    assert len(runs) == 1
    assert output.grad_fn


def test_a_sparse_tensor_counts_its_parts_and_a_meta_tensor_nothing(growth):
    kept = [torch.eye(5).to_sparse(), torch.empty(10**9, device="meta"), nn.LazyLinear(3)]
    assert growth() == (2 * 5 + 5, 2 * 5 * 8 + 5 * 4)
    assert kept


def test_a_device_can_be_chosen():
    kept = torch.ones(10)
    assert gradcost.memory_report("cpu").bytes >= kept.nbytes
    assert gradcost.memory_report("cuda:7").bytes == 0


def test_garbage_that_other_garbage_holds_through_a_graph_does_not_count(growth):
    def cycle(tensor):
        members = [tensor]
        members.append(members)
        return members

    output = torch.ones(1, requires_grad=True).exp()
    output.grad_fn.register_hook(lambda *_, held=cycle(torch.ones(100)): None)  # noqa: B008
    cycle(output.exp())
    del output
    assert growth() == (0, 0)
