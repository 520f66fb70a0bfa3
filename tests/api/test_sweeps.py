import pytest

from gradcost import Client, ServiceError
from gradcost.schema.job import Failure
from gradcost.service.store import listing
from tests.support.queueing import TRACE, changed, claim
from tests.support.specs import MLP


def test_a_sweep_is_one_job_for_each_cell_and_one_table(api, database, mlp_profile):
    client, strategies = Client(api.url), ["plain", {"kind": "checkpoint", "step_budget": "50%"}]
    grid = {"strategies": [*strategies, "PLAIN"], "batch_sizes": [2, 8], "idempotency_key": "k"}
    sweep = client.sweep({"model": MLP, "labels": {"a": "b"}}, **grid)
    assert client.sweep({"model": MLP, "labels": {"a": "b"}}, **grid).id == sweep.id
    with pytest.raises(ServiceError, match="another grid"):
        client.sweep({"model": MLP}, **grid)
    assert [job.name for job in client.jobs(labels={"a": "b"})][::-1] == [
        *("layers: plain, batch 2", "layers: plain, batch 8"),
        *("layers: checkpoint 50%, batch 2", "layers: checkpoint 50%, batch 8"),
    ]
    claim(database).succeed(changed(mlp_profile, 100, 1.0), TRACE, "")
    claim(database).fail(Failure(kind="out_of_memory", message=""), "")
    claim(database).succeed(changed(mlp_profile, 50, 4.0), TRACE, "")
    with pytest.raises(TimeoutError):
        sweep.wait(timeout=0)
    claim(database).succeed(changed(mlp_profile, 90, 8.0), TRACE, "")
    rows = [(r.samples_per_second, r.on_frontier, r.error_kind) for r in sweep.wait().items]
    assert rows == [
        (2, True, None),
        (None, False, "out_of_memory"),
        (0.5, True, None),
        (1, True, None),
    ]
    assert len(api.get("/v1/jobs", params={"sweep": sweep.id}).json()["items"]) == 4
    assert api.get(f"/v1/sweeps/{sweep.id}?format=csv").text.count("\r\n") == 5


def test_a_grid_with_one_bad_cell_queues_nothing(api, database):
    for grid, reason in [
        ({"strategies": ["pipeline"], "batch_sizes": [8, 2]}, "batch 2: strategy.microbatches"),
        ({"strategies": ["chekpoint"]}, "strategies[0]: unknown kind"),
        ({"batch_size": [4]}, "mean 'batch_sizes'"),
        ({"strategies": ["plain", "checkpoint"], "batch_sizes": [*range(1, 130)]}, "256 jobs"),
    ]:
        reply = api.post("/v1/sweeps", json={"spec": {"model": MLP}, **grid})
        assert (reply.status_code, reason in reply.json()["error"]["message"]) == (422, True), (
            reply.text
        )
    assert not any(listing.count_by_status(database).values())
    steps = [{"kind": "hbp", "newton": True, "lr": lr} for lr in (0.1, 0.2)]
    alike = Client(api.url).sweep({"model": MLP, "device": "cuda"}, strategies=steps).state().items
    assert (len({row.name for row in alike}), "no worker with a cuda" in alike[0].progress) == (
        2,
        True,
    )
    cancelled = Client(api.url).sweep({"model": MLP, "name": "mine"}, batch_sizes=[1, 2]).cancel()
    assert (cancelled.name, cancelled.finished, len(cancelled.items)) == ("mine", True, 2)
