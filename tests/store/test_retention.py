from datetime import UTC, datetime, timedelta

import pytest
import sqlalchemy as sa

from gradcost.errors import ConflictError
from gradcost.service.store import bundles, retention, submitting, sweeps, tables
from gradcost.spec import parse_spec
from tests.support.queueing import saved, submit
from tests.support.specs import MLP


def counts(database):
    with database.statement() as connection:
        every = tables.metadata.sorted_tables
        return {t.name: connection.scalar(sa.select(sa.func.count()).select_from(t)) for t in every}


def backdate(database, table, days, *conditions):
    then = datetime.now(UTC) - timedelta(days)
    times = {name: then for name in ("created_at", "finished_at") if name in table.c}
    with database.transaction() as connection:
        connection.execute(table.update().where(*conditions).values(times))


def test_a_deleted_job_leaves_no_row_behind(database, mlp_profile):
    job_id = saved(database, mlp_profile, labels={"a": "b"})
    sweep = submitting.submit_sweep(
        database, "s", [parse_spec({"model": MLP})], submitting.Sender()
    )
    (waiting,) = sweeps.get(database, sweep).items
    with pytest.raises(ConflictError, match="Cancel it first"):
        retention.delete(database, waiting.job_id)
    sweeps.cancel(database, sweep)
    for each in (job_id, waiting.job_id):
        retention.delete(database, each)
    assert not any(counts(database).values())


def test_jobs_expire_by_age_by_count_and_by_both_and_never_while_they_wait(database, mlp_profile):
    a40, b30, b20, b10 = ids = [saved(database, mlp_profile, name=name) for name in "abbb"]
    for job_id, days in zip([*ids, submit(database)], (40, 30, 20, 10, 99), strict=True):
        backdate(database, tables.jobs, days, tables.jobs.c.id == job_id)
    assert retention.expired(database, timedelta(25), 0) == [a40, b30]
    assert retention.expired(database, None, 1) == [a40, b30, b20]
    assert retention.expired(database, timedelta(15), 3) == [a40]
    assert retention.expired(database, None, 2, per_name=True) == [b30]
    assert retention.delete_all(database, [a40, b10, "gone"]) == 2
    assert (counts(database)["jobs"], counts(database)["profiles"]) == (3, 2)


def test_a_bundle_goes_once_it_is_old_and_no_job_names_it(database):
    used, unused, fresh = (letter * 64 for letter in "abc")
    for digest in (used, unused, fresh):
        bundles.save(database, digest, b"zip")
    backdate(database, tables.bundles, 2, tables.bundles.c.digest != fresh)
    submit(database), submit(database, source={"bundle": used})
    assert retention.delete_unused_bundles(database) == 1
    assert [bundles.size(database, digest) for digest in (used, fresh)] == [3, 3]
