import pytest

from gradcost import SpecError
from gradcost.schema.job import Hardware, Worker
from gradcost.service.placement import Demand
from gradcost.spec import parse_spec
from tests.support.specs import MLP


def spec_of(parallel, **fields):
    return parse_spec({"model": MLP, "batch_size": 8, "data_parallel": parallel, **fields})


@pytest.mark.parametrize(
    ("given", "meant"),
    [("fsdp", ("fsdp", 2)), (4, ("ddp", 4)), ({"kind": "zero1", "devices": 8}, ("zero1", 8))],
)
def test_a_kind_or_a_count_stands_for_the_section(given, meant):
    section = spec_of(given).data_parallel
    assert (section.kind, section.devices) == meant


def test_a_spec_without_it_is_stored_as_before():
    assert "data_parallel" not in spec_of(None).model_dump(mode="json")


@pytest.mark.parametrize(
    ("parallel", "fields", "words"),
    [
        (16, {}, "data_parallel.devices: is 16"),
        (4, {"accumulate": 3}, "share of the batch has 2 samples"),
        ("ddp", {"strategy": "pipeline"}, "plain or checkpoint"),
        ("ddp", {"backward": False}, "backward"),
        ("ddp", {"optimizer": {"kind": "adamw", "in_backward": True}}, "in_backward"),
        ("fsdp", {"optimizer": "adamw-8bit"}, "Use ddp or zero1"),
        ("zero2", {"optimizer": "adafactor"}, "Use ddp or zero1"),
        ("zero1", {"optimizer": "muon"}, "Use ddp"),
    ],
)
def test_what_cannot_be_combined_is_refused_with_the_way_out(parallel, fields, words):
    with pytest.raises(SpecError, match=words):
        spec_of(parallel, **fields)


def worker(gpus, **fields):
    devices = ["cpu", *(f"cuda:{index}" for index in range(gpus))]
    hardware = dict.fromkeys(devices, Hardware(name="", memory_bytes=1))
    return Worker(id=str(gpus), devices=devices, hardware=hardware, allow_code=False, **fields)


@pytest.mark.parametrize(
    ("fields", "workers", "place"),
    [
        ({"device": "cuda"}, [worker(2), worker(8)], ("cuda", 4)),
        ({"device": "cuda"}, [worker(2), worker(3)], None),
        ({"device": "cuda"}, [worker(1, is_sole=True)], ("cuda", 1)),
        ({}, [worker(3)], ("cpu", 1)),
        ({"device": "cuda", "estimate": True}, [worker(0)], ("cpu", 1)),
    ],
)
def test_each_rank_is_placed_on_a_gpu_of_its_own(fields, workers, place):
    demand = Demand.of(spec_of(4, **fields).model_dump(mode="json"))
    assert demand.place(workers) == place
    assert ("no worker with 4 GPUs" in demand.why_it_waits(workers)) == (place is None)
