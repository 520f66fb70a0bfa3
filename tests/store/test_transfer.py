from contextlib import closing

import pytest
import sqlalchemy as sa

from gradcost.errors import SettingError
from gradcost.schema.job import Failure
from gradcost.service.store import bundles, history, listing, submitting, tables, transfer
from gradcost.service.store.migrate import open_database
from gradcost.spec import parse_spec
from tests.support.queueing import claim, saved, submit
from tests.support.servers import on_sqlite
from tests.support.specs import MLP

ASIDE = ("number", "idempotency_key")


def contents(database):
    """Every cell of every table, but for those that belong to one database."""
    with database.statement() as connection:
        return {
            table.name: sorted(map(repr, connection.execute(sa.select(*columns)).all()))
            for table in tables.metadata.sorted_tables
            if (columns := [column for column in table.c if column.name not in ASIDE])
        }


@pytest.fixture
def laptop(tmp_path, mlp_profile):
    with closing(open_database(f"sqlite:///{tmp_path}/laptop.db")) as database:
        bundles.save(database, "a" * 64, b"\0zip")
        saved(database, mlp_profile, name="net", peak_bytes=2**40, labels={"größe": "1"}, log="é\n")
        saved(database, mlp_profile, name="net", source={"bundle": "a" * 64})
        sender = submitting.Sender(owner="me", idempotency_key="key")
        submitting.submit_sweep(database, "grid", [parse_spec({"model": MLP})], sender)
        claim(database).fail(Failure(kind="crash", message="no", traceback="here"), "its log")
        yield database


def test_results_move_whole_there_and_back_and_only_once(laptop, database, tmp_path):
    file, expected = tmp_path / "odd?name%20.db", contents(laptop)
    submit(laptop)
    assert transfer.export_to(laptop, file, print) == transfer.Moved(jobs=3, unfinished=1)
    written = file.read_bytes()
    assert transfer.import_from(file, database, print) == transfer.Moved(jobs=3)
    assert transfer.import_from(file, database, print) == transfer.Moved(present=3)
    assert (contents(database), file.read_bytes()) == (expected, written)
    transfer.export_to(database, tmp_path / "back.db", print)
    with closing(open_database(f"sqlite:///{tmp_path}/back.db")) as back:
        assert contents(back) == expected


def test_a_live_file_joins_other_jobs_in_the_order_of_time(laptop, database, tmp_path, mlp_profile):
    own = saved(database, mlp_profile, name="net")
    transfer.import_from(tmp_path / "laptop.db", database, print)
    theirs = [job.id for job in listing.page(laptop, listing.Filter(), 9)[0]]
    assert [job.id for job in listing.page(database, listing.Filter(), 9)[0]] == [own, *theirs]
    points = history.page(database, "net", history.Query(), 9).items
    assert [point.previous_job_id for point in points] == [*theirs[1:], None]


@on_sqlite
def test_a_file_that_is_no_whole_export_is_refused(laptop, database, tmp_path):
    transfer.export_to(laptop, whole := tmp_path / "whole.db", print)
    for content in (b"", b"{}", whole.read_bytes()[:-9000]):
        (file := tmp_path / "bad.db").write_bytes(content)
        with pytest.raises(SettingError, match="cannot be imported"):
            transfer.import_from(file, database, print)
    with pytest.raises(SettingError, match="No such file"):
        transfer.import_from(tmp_path / "absent", database, print)
    assert not any(contents(database).values())
