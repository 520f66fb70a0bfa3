"""A worker with made-up GPUs. Its engines use the CPU, but say which they were given."""

from dataclasses import replace

import pytest
import torch

from gradcost.schema.job import Worker
from gradcost.service.store import jobs, results
from gradcost_worker import dispatcher
from tests.support.processes import eventually, waiting_pids
from tests.support.queueing import submit
from tests.support.servers import on_sqlite
from tests.support.specs import factory


@on_sqlite
@pytest.mark.skipif(torch.cuda.is_available(), reason="the engines would take a real GPU")
def test_each_engine_sees_only_the_gpus_that_its_job_holds(
    database, settings_, tmp_path, monkeypatch
):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    cold = dispatcher.ForkServer
    monkeypatch.setattr(dispatcher, "ForkServer", lambda variables, preload: cold(variables, False))
    first = submit(database, model=factory("waits", folder=str(tmp_path)), steps=1)
    split = submit(database, model=factory("tells_its_gpus"), strategy="pipeline")
    last = submit(database, model=factory("tells_its_gpus"))
    worker = Worker(id="w", devices=["cuda:0", "cuda:1"], allow_code=True)
    running = dispatcher.Dispatcher(worker, database, replace(settings_, lease_seconds=300))
    running.start(), running.wake()
    try:
        waiting_pids(tmp_path)
        assert [jobs.get(database, each).status for each in (split, last)] == ["queued"] * 2
        jobs.cancel(database, first)
        eventually(lambda: jobs.get(database, last).finished)
    finally:
        running.close(hand_back=True), running.join()
    assert jobs.get(database, split).finished_at <= jobs.get(database, last).started_at
    assert "GPUs [0,1]" in results.log(database, split)
    assert "GPUs [0]" in results.log(database, last)
