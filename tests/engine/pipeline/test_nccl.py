"""The devices that NCCL is given. The GPUs are fake tensors, and the group's calls are noted.

The backends' configurations are torch's own, as on a machine whose accelerator is CUDA.
"""

from types import SimpleNamespace

import pytest
import torch
from torch import distributed, nn
from torch._subclasses import FakeTensorMode
from torch.distributed.distributed_c10d import BackendConfig

import gradcost
from gradcost.engine.techniques.pipeline.runtime import backend
from gradcost.engine.techniques.pipeline.runtime.messages import Message
from gradcost.engine.techniques.pipeline.runtime.transport import Transport
from gradcost.engine.techniques.pipeline.schedule import Action, Transfer
from gradcost.errors import PipelineError
from gradcost.fit.snippet import snippet_of
from gradcost.spec import parse_spec
from tests.support.specs import MLP

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
MIXED = "cpu:gloo,cuda:nccl"


@pytest.fixture
def join(monkeypatch):
    def joined(name, rank=1):
        """Gives the process's state: `gpu` is None until CUDA has started."""
        with monkeypatch.context() as briefly:
            briefly.setattr(torch._C, "_get_accelerator", lambda: torch.device("cuda"))
            # torch 2.14 asks this in its place.
            briefly.setattr(torch.accelerator, "current_accelerator", lambda **_: GPU)
            config = str(BackendConfig(name))
        state = SimpleNamespace(gpu=None, rank=rank)
        for module, function, replacement in [
            (distributed, "is_initialized", lambda: True),
            (distributed, "get_backend", lambda: name),
            (distributed, "get_backend_config", lambda: config),
            (distributed, "get_rank", lambda: state.rank),
            (distributed, "get_world_size", lambda: 2),
            (torch.cuda, "device_count", lambda: 4),
            (torch.cuda, "is_initialized", lambda: state.gpu is not None),
            (torch.cuda, "current_device", lambda: state.gpu or 0),
            (torch.cuda, "set_device", lambda device: setattr(state, "gpu", device.index)),
        ]:
            monkeypatch.setattr(module, function, replacement)
        monkeypatch.setenv("LOCAL_RANK", str(rank))
        return state

    return joined


@pytest.mark.parametrize(("name", "gpu"), [("nccl", 1), ("undefined", 1), ("gloo", None)])
def test_the_cuts_are_broadcast_from_the_ranks_own_gpu(join, monkeypatch, name, gpu):
    state, seen = join(name), []
    monkeypatch.setattr(
        distributed, "broadcast_object_list", lambda *_, src: seen.append(state.gpu)
    )
    gradcost.split(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), torch.ones(2, 4))
    assert seen == [gpu]


@pytest.mark.parametrize(
    ("chosen", "working_on", "expected"),
    [(None, "cuda:2", 2), (0, "cuda:2", 2), (None, "cuda", 1), (3, "cuda:0", 3), (0, "cpu", 0)],
)
def test_a_gpu_that_the_program_chose_is_kept(join, chosen, working_on, expected):
    state = join("nccl")
    state.gpu = chosen
    backend.prepare_for_objects(torch.device(working_on))
    assert state.gpu == expected


@pytest.mark.parametrize("name", ["nccl", "undefined"])
def test_a_pipeline_on_the_cpu_is_refused_where_only_nccl_could_carry_it(join, name):
    join(name)
    with pytest.raises(PipelineError, match="only NCCL"):
        backend.take_device(CPU)
    join(MIXED)
    assert backend.take_device(CPU) == CPU


@pytest.mark.parametrize(
    ("name", "carrier"), [("nccl", GPU), ("undefined", GPU), (MIXED, GPU), ("gloo", CPU)]
)
def test_tensors_cross_on_the_backends_device_and_arrive_where_they_were(
    join, monkeypatch, name, carrier
):
    state, headers, carried = join(name, rank=0), [], []

    def carry(tensor, *_, **__):
        carried.append(tensor.device)
        return SimpleNamespace(wait=lambda: None)

    def send(objects, _, device):
        headers.extend(objects)
        carried.append(device)

    for function, replacement in {
        "isend": carry,
        "irecv": carry,
        "P2POp": lambda call, tensor, peer: call(tensor),
        "batch_isend_irecv": list,
        "send_object_list": send,
        "recv_object_list": lambda box, *_, **__: box.__setitem__(0, headers[0]),
    }.items():
        monkeypatch.setattr(distributed, function, replacement)
    # The method would switch to the GPU even for a fake tensor, and the op does not.
    monkeypatch.setattr(torch.Tensor, "copy_", lambda *pair: torch.ops.aten.copy_(*pair))
    transfer = Transfer(*(Action(part=part, work="forward", microbatch=0) for part in (0, 1)))
    with FakeTensorMode():
        hidden, lengths = torch.empty(2, 3, device=GPU), torch.ones(2, dtype=torch.int64)
        made = {1: Message.of([hidden, lengths], GPU)}
        Transport(GPU, {}, is_first=True).after_work([transfer], made, worked=True)
        state.rank = 1
        (receiver := Transport(GPU, {}, is_first=True)).after_work([transfer], {}, worked=False)
        arrived = receiver.take(transfer.taker)[0].tensors
    # The header, and both tensors at both ends.
    assert carried == [carrier] * 5
    assert [(t.device, t.shape) for t in arrived] == [(GPU, (2, 3)), (CPU, (2,))]


def test_a_snippet_takes_its_gpu_before_it_joins_the_group():
    lines = snippet_of(parse_spec({"model": MLP, "strategy": "pipeline"}), "cuda")
    assert 0 < lines.index("torch.cuda.set_device(device)") < lines.index("init_process_group")


@pytest.mark.parametrize(("balance", "code"), [("size", '"size"'), (["2"], '["2"]')])
def test_a_snippet_passes_the_balance_on(balance, code):
    strategy = {"kind": "pipeline", "stages": 2, "balance": balance}
    assert f"balance={code}," in snippet_of(parse_spec({"model": MLP, "strategy": strategy}), "cpu")
