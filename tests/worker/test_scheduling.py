"""Which job a worker starts, and where."""

import pytest

from gradcost.schema.job import Hardware, Worker
from gradcost.service.placement import Demand
from gradcost.service.store import lanes, queue
from gradcost.spec import parse_spec
from gradcost_worker.scheduling import Turns
from tests.support.queueing import claim, submit
from tests.support.servers import on_sqlite
from tests.support.specs import MLP, factory

GB = 10**9
SPLIT = {"kind": "pipeline", "stages": 3}
HF = {"kind": "hf", "id": "owner/name"}


def worker(name="w", gpus=(), cpu=True, **fields):
    hardware = {
        f"cuda:{i}": Hardware(name=f"NVIDIA A{gb}", memory_bytes=gb * GB)
        for i, gb in enumerate(gpus)
    }
    hardware |= {"cpu": Hardware(name="EPYC", memory_bytes=64 * GB)} if cpu else {}
    fields = {"allow_code": False, "libraries": {"torch": "2.13.0+cpu"}} | fields
    return Worker(id=name, devices=list(hardware), hardware=hardware, **fields)


def start(database, turns, free, alive=()):
    """The name of the job that is started, and its devices."""
    if (choice := turns.choose(lanes.heads(database), alive, free)) is None:
        return None
    turns.served(choice)
    lease = queue.claim(database, choice.head.number, "w", choice.devices, 60)
    return lease.spec["name"], choice.devices


def test_priority_goes_first_and_then_owners_take_turns(database):
    for name in ("a1", "a2", "a3", "a4", "b1", "b2", "c1"):
        submit(database, owner=name[0], name=name, device="cpu" if name == "a2" else "auto")
    submit(database, owner="d", name="late", priority=-1)
    submit(database, owner="b", name="urgent", priority=1)
    turns = Turns(worker())
    order = [name for name, _ in iter(lambda: start(database, turns, ["cpu"]), None)]
    assert order == ["urgent", "a1", "c1", "b1", "a2", "b2", "a3", "a4", "late"]


@on_sqlite
def test_a_pipeline_gets_its_gpus_at_once_and_no_later_job_takes_them(database):
    submit(database, name="first"), submit(database, name="split", strategy=SPLIT)
    submit(database, name="small"), submit(database, name="host", device="cpu")
    own = worker(gpus=[40] * 3)
    turns = Turns(own)
    assert start(database, turns, own.devices) == ("first", ["cuda:0"])
    assert start(database, turns, own.devices[1:]) == ("host", ["cpu"])
    assert start(database, turns, ["cuda:1", "cuda:2"]) is None
    # A worker that could never run it is not held up.
    other = worker("other", gpus=[40], cpu=False)
    assert start(database, Turns(other), ["cuda:0"], [own]) == ("small", ["cuda:0"])
    assert start(database, turns, own.devices) == ("split", ["cuda:0", "cuda:1", "cuda:2"])


@on_sqlite
def test_a_job_waits_for_the_gpu_that_suits_it_and_leaves_the_other_free(database):
    (
        submit(database, name="large", device="cuda", needs={"memory": "50GB"}),
        submit(database, name="any"),
    )
    turns = Turns(worker(gpus=[24, 80]))
    assert start(database, turns, ["cuda:0"]) == ("any", ["cuda:0"])
    assert start(database, turns, ["cuda:0", "cuda:1"]) == ("large", ["cuda:1"])


@on_sqlite
def test_a_job_that_two_workers_died_with_has_its_last_try_alone(database):
    submit(database, name="suspect")
    for _ in range(2):
        claim(database, seconds=-1), queue.reap(database)
    submit(database, name="bystander", device="cpu")
    own = worker(gpus=[40, 40])
    assert start(database, Turns(own), ["cuda:0", "cpu"]) is None
    choice = Turns(own).choose(lanes.heads(database), [], own.devices)
    assert (choice.devices, choice.held) == (["cuda:0"], own.devices)


@pytest.mark.parametrize(
    ("fields", "workers", "outcome"),
    [
        ({}, [worker()], ("cpu", 1)),
        ({}, [worker(), worker("g", [24])], ("cuda", 1)),
        ({}, [worker(), worker("g", [24], draining=True)], ("cpu", 1)),
        ({"model": factory("plain")}, [worker(allow_code=True), worker("g", [24])], ("cpu", 1)),
        ({"strategy": SPLIT}, [worker(gpus=[24]), worker("g", [24, 24])], ("cuda", 2)),
        ({"strategy": SPLIT, "device": "cpu"}, [worker(gpus=[24] * 4)], ("cpu", 1)),
        (
            {"needs": {"device_name": "a24", "libraries": {"Torch": "2.13"}}},
            [worker(gpus=[24])],
            ("cuda", 1),
        ),
        ({"model": HF}, [worker(is_sole=True)], ("cpu", 1)),
        ({"model": HF}, [worker()], "with transformers is"),
        ({"needs": {"libraries": {"torch": "2.1"}}}, [worker()], "with torch 2.1 is"),
        ({"needs": {"device_name": "H100"}}, [worker(gpus=[24])], "'H100' in its device's name"),
        (
            {"device": "cuda", "needs": {"memory": "25GB"}},
            [worker(gpus=[24, 24])],
            "25.00 GB on one",
        ),
    ],
)
def test_a_job_has_a_place_or_says_what_is_missing(fields, workers, outcome):
    demand = Demand.of(parse_spec({"model": MLP, **fields}).model_dump(mode="json"))
    if isinstance(outcome, str):
        assert (demand.place(workers), outcome in demand.why_it_waits(workers)) == (None, True)
    else:
        assert demand.place(workers) == outcome
        assert ("GPUs of one worker" in demand.why_it_waits(workers)) == (outcome[1] > 1)
