"""Exports hold every row, and large specs make short pages and are refused in large sweeps."""

import csv
import io
import json
import re

import httpx
import pytest

from gradcost.errors import StoreError
from gradcost.service.store import batches, listing, submitting
from gradcost.spec import parse_spec
from tests.support.queueing import saved, submit
from tests.support.servers import on_sqlite
from tests.support.specs import MLP

LAYER = {"type": "Linear", "in_features": 4, "out_features": 4}


def layers(count):
    return {"kind": "layers", "input_shape": [4], "layers": [LAYER] * count}


def queued(database, count):
    """Their ids, newest first."""
    requests = [(parse_spec({"model": MLP}), submitting.Sender())] * count
    return [job.id for job in submitting.submit_each(database, requests)][::-1]


def csv_rows(reply):
    return list(csv.DictReader(io.StringIO(reply.content.decode("utf-8-sig"))))


def test_an_export_has_every_matching_job_once(api, database):
    ids = queued(database, 544)
    submit(database, name="another")
    asked = {"all": True, "name": api.get(f"/v1/jobs/{ids[0]}").json()["name"]}
    whole, first = api.get("/v1/jobs", params=asked).json(), api.get("/v1/jobs?limit=2").json()
    assert ([job["id"] for job in whole["items"]], whole["next"]) == (ids, None)
    assert whole["items"][0] == first["items"][1]
    as_csv = api.get("/v1/jobs", params=asked | {"format": "csv", "sort": "peak_bytes"})
    assert [row["id"] for row in csv_rows(as_csv)] == ids
    assert "link" not in as_csv.headers


@on_sqlite
def test_the_strategy_column_has_the_kind_alone(api, database):
    submit(database, precision="bf16", optimizer="adamw", compile=True)
    submit(database, strategy={"kind": "checkpoint", "step_budget": "50%"}, accumulate=2)
    rows = csv_rows(api.get("/v1/jobs?format=csv"))
    assert [row["strategy"] for row in rows] == ["checkpoint", "plain"]


@on_sqlite
def test_an_empty_export_is_well_formed_and_a_bad_one_is_refused(api):
    assert api.get("/v1/jobs?all=true").json() == {"items": [], "next": None}
    assert api.get("/v1/jobs?all=true&format=csv").content.startswith(b"\xef\xbb\xbfid,name,")
    assert api.get("/v1/jobs?all=true&cursor=x").status_code == 422


@on_sqlite
def test_an_export_that_fails_midway_does_not_pass_for_whole(api, database, monkeypatch):
    queued(database, 201)
    page = listing.page

    def failing(database, wanted, limit, cursor, *more):
        if cursor:
            raise StoreError("The database has gone.")
        return page(database, wanted, limit, cursor, *more)

    monkeypatch.setattr(listing, "page", failing)
    with pytest.raises(httpx.RemoteProtocolError):
        api.get("/v1/jobs?all=true&format=csv")


@on_sqlite
def test_a_files_name_tells_what_it_holds(api, database, mlp_profile):
    ids = [saved(database, mlp_profile, name=name) for name in ('a"\r\n/b', "模型")]

    def name(path, **params):
        return api.get(path, params={"format": "csv", **params}).headers["content-disposition"]

    for job in ids:
        expected = f'attachment; filename="gradcost-jobs-{job}-functions-op.csv"'
        assert name(f"/v1/jobs/{job}/functions", group="op") == expected
        assert job in name(f"/v1/jobs/{job}/modules")
        assert job in api.get(f"/v1/jobs/{job}/profile").headers["content-disposition"]
    assert name("/v1/history", name='a"\r\n/b').endswith('"gradcost-history-a-b.csv"')
    assert name("/v1/history", name="模型").endswith("-history-%E6%A8%A1%E5%9E%8B.csv")


@pytest.mark.parametrize("sort", ["created_at", "peak_bytes", "name"])
def test_large_specs_make_short_pages_that_miss_no_job(api, database, monkeypatch, sort):
    monkeypatch.setattr(batches, "MOST_BYTES", 30_000)
    ids = [submit(database, model=layers(count), name="a") for count in (1, 200, 200, 900, 200, 1)]
    pages, asked = [], {"sort": sort, "order": "asc", "cursor": ""}
    while asked["cursor"] is not None:
        page = api.get("/v1/jobs", params=asked).json()
        pages.append([job["id"] for job in page["items"]])
        asked["cursor"] = page["next"]
    # 200 layers have 12 kB, and a spec that is over the bound by itself still has its page.
    assert pages == [ids[:3], ids[3:4], ids[4:]]
    items = api.get("/v1/frontier", params={"job": ids}).json()["items"]
    assert [item["job_id"] for item in items] == ids


@on_sqlite
def test_a_sweep_of_too_many_bytes_is_refused_with_the_size_that_would_do(api, monkeypatch):
    def sweep(count, jobs):
        grid = {"spec": {"model": layers(count)}, "batch_sizes": [*range(1, jobs + 1)]}
        return api.post("/v1/sweeps", json=grid)

    refused = sweep(10_000, 256)
    assert refused.status_code == 413 and "may store 16 MiB" in refused.text
    assert api.get("/v1/jobs").json()["items"] == []
    monkeypatch.setattr("gradcost.spec.sweep.MOST_BYTES", 30_000)
    most = int(re.search(r"at most (\d+) jobs", sweep(100, 9).text)[1])
    assert [sweep(100, jobs).status_code for jobs in (most + 1, most)] == [413, 202]
    specs = [job["spec"] for job in api.get("/v1/jobs?order=asc").json()["items"]]
    assert [spec["batch_size"] for spec in specs] == [*range(1, most + 1)]
    assert all(json.dumps(spec).count('"Linear"') == 100 for spec in specs)


@pytest.mark.parametrize("order", ["asc", "desc"])
def test_names_sort_in_any_letter_case_across_pages(api, database, order):
    for name in ("b", "A", "C", "a2", "B1"):
        submit(database, name=name)
    names, asked = [], {"sort": "name", "order": order, "limit": 2, "cursor": ""}
    while asked["cursor"] is not None:
        page = api.get("/v1/jobs", params=asked).json()
        names += [job["name"] for job in page["items"]]
        asked["cursor"] = page["next"]
    assert names == ["A", "a2", "b", "B1", "C"][:: 1 if order == "asc" else -1]
