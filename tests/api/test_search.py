"""A search finds the text that is on the screen."""

import re

from tests.api.test_queries import every
from tests.support.queueing import saved, submit
from tests.support.searching import FINDS, searchable


def test_functions_are_found_by_what_the_pages_print(api, database, mlp_profile):
    route = f"/v1/jobs/{saved(database, searchable(mlp_profile))}/functions"
    for field, text, expected in FINDS:
        assert [row["id"] for row in every(api, route, **{field: text})] == expected, text
        if field == "module":
            (row,) = every(api, "/v1/functions", module=text)
            assert (row["calls"] or 0) == sum(index + 1 for index in expected), text


def test_jobs_are_found_by_what_their_rows_and_chips_print(api, database):
    def zoo(width):
        return {"kind": "zoo", "name": "deep_mlp", "args": {"width": width}}

    labels = {"team": "c", "commit": "3f9c2a71d04be856", "note": "a long note"}
    a = submit(database, name="alpha", model=zoo(12), labels=labels, optimizer="adamw")
    b = submit(database, name="beta", model=zoo(128), labels={"team": " c"}, batch_size=12, lora=4)
    piped = submit(database, strategy={"kind": "pipeline", "stages": 2, "microbatches": 4})
    sliced = submit(database, strategy={"kind": "checkpoint", "step_budget": 7489600}, accumulate=4)
    sharded = submit(database, data_parallel={"kind": "fsdp", "devices": 4})
    for field, text, expected in [
        ("text", "plain, fsdp on 4", {sharded}),
        ("text", "pipeline 2×4 1f1b", {piped}),
        ("text", "pipeline 4×2", set()),
        ("text", "checkpoint 7.5 MB in 4 slices", {sliced}),
        ("text", "in 2 slices", set()),
        ("text", "plain, LoRA 4", {b}),
        ("search", "alpha ", {a}),
        ("search", "deep_mlp", set()),
        ("label", "team:c", {a}),
        ("label", " team: c ", {a}),
        ("label", "team: c", {a, b}),
        ("label", "commit: 3f9c2a7", {a}),
        ("label", "commit: 3f9", set()),
        ("label", "note: a lon…", {a}),
        ("label", "note: a lon", set()),
        ("text", "deep_mlp, batch 8, width 12 · team:c", {a}),
        ("text", "width 128", {b}),
        ("text", "batch 12", {b}),
        ("text", "AdamW", {a}),
        ("text", "lora", {b}),
        ("text", "lora rank 4", {b}),
        ("text", b[:12], {b}),
        ("text", "commit:3f9c2a7", {a}),
        ("text", "batch 9", set()),
        ("text", "seed", set()),
        ("text", "%", set()),
    ]:
        assert {job["id"] for job in every(api, "/v1/jobs", **{field: text})} == expected, text
    box = re.search(r'type="search" name="(\w+)"', api.get("/").text)[1]
    assert re.findall(r'id="row-(\w+)', api.get("/", params={box: "team: c adamw "}).text) == [a]
