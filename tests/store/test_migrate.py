import gzip
import json
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from gradcost import Profile
from gradcost.errors import SettingError, StoreError
from gradcost.service.store import history, jobs, lanes, listing, results, tables, transfer
from gradcost.service.store.database import Database
from gradcost.service.store.migrate import alembic_config, migrate, open_database
from gradcost.service.store.tables import metadata
from gradcost.spec import parse_spec
from tests.support.processes import gradcost
from tests.support.queueing import claim, submit
from tests.support.servers import postgres_database
from tests.support.serving import serving

HERE = Path(__file__).parent


def test_the_migrations_make_the_tables_that_the_code_expects(database):
    with database.transaction() as connection:
        assert compare_metadata(MigrationContext.configure(connection), metadata) == []


def test_several_processes_can_migrate_at_once(environment):
    with ThreadPoolExecutor(4) as pool:
        runs = list(pool.map(lambda _: gradcost("migrate", environment=environment), range(4)))
    assert [(run.returncode, run.stderr) for run in runs] == [(0, "")] * 4


def restored(version, folder):
    with closing(sqlite3.connect(folder / "old.db")) as connection:
        connection.executescript((HERE / f"schema_{version}" / "database.sql").read_text())
    return folder / "old.db"


def test_a_database_of_the_first_schema_opens_whole(tmp_path):
    """`schema_0001/` was written by gradcost 0.1.0, and is never regenerated."""
    stored = HERE / "schema_0001"
    database = open_database(f"sqlite:///{restored('0001', tmp_path)}")
    (job,), _ = listing.page(database, listing.Filter(labels=[("kept", "yes")]), limit=10)
    expected = (stored / "profile.json").read_text()
    assert results.profile(database, job.id) == json.loads(expected)
    assert Profile.model_validate_json(expected).memory.peak_bytes == job.peak_bytes
    assert json.loads(gzip.decompress(results.gzipped_trace(database, job.id)))["traceEvents"]
    assert results.log(database, job.id) == "a line of the log\n"


def test_older_rows_get_the_history_and_the_lanes_that_new_ones_would(settings_, tmp_path):
    source, old = sa.create_engine(f"sqlite:///{restored('0001', tmp_path)}"), sa.MetaData()
    old.reflect(source)
    waiting = parse_spec({"model": {"kind": "hf", "id": "a/b"}, "strategy": "pipeline"})
    database, spec = Database(settings_.database_url), waiting.model_dump(mode="json")
    with source.connect() as reader, database.transaction() as writer:
        command.upgrade(alembic_config(writer), "0001")
        for table in (old.tables["jobs"], old.tables["profiles"]):
            (row,) = reader.execute(table.select()).mappings()
            times = {k: v.replace(tzinfo=UTC) for k, v in row.items() if isinstance(v, datetime)}
            writer.execute(table.insert(), {**row, **times})
            if table.name == "jobs":
                queued = {"number": 9, "id": "a", "idempotency_key": None, "status": "queued"}
                writer.execute(table.insert(), {**row, **times, **queued, "spec": spec})
    migrate(database)
    with closing(database), database.statement() as connection:
        ended, queued = connection.execute(tables.jobs.select().order_by("number"))
        document = connection.scalar(sa.select(tables.profiles.c.document))
        (point,) = connection.execute(tables.history.select()).mappings()
    assert dict(point) == history.row_of(ended, document)
    assert (ended.model, ended.ran_on, ended.peak_bytes) == ("chain", "cpu", point["peak_bytes"])
    assert (queued.model, queued.lane) == ("b", lanes.lane_of(spec, None))


@pytest.mark.parametrize("how", ["in place", "imported"])
def test_a_database_of_the_fourth_schema_gives_the_replies_that_it_gave(
    how, database, settings_, tmp_path
):
    """`schema_0004/` was written by a real service, and is never regenerated."""
    file, replies = (
        restored("0004", tmp_path),
        json.loads((HERE / "schema_0004/replies.json").read_text()),
    )
    if how == "imported":
        transfer.import_from(file, database, print)
    with (
        closing(open_database(f"sqlite:///{file}")) as opened,
        serving(opened if how == "in place" else database, settings_) as api,
    ):
        api.headers["Authorization"] = f"Bearer {replies.pop('token')}"
        for path, expected in replies.items():
            assert holds(api.get(path).raise_for_status().json(), expected), path
        for job in api.get("/v1/jobs").json()["items"]:
            assert api.get(f"/jobs/{job['id']}").status_code == 200
        assert claim(opened).spec["name"] == "waiting"


def holds(found, expected):
    """A later version may add fields."""
    if isinstance(expected, dict):
        return all(key in found and holds(found[key], value) for key, value in expected.items())
    if isinstance(expected, list):
        return len(found) == len(expected) and all(map(holds, found, expected))
    return found == expected


def test_a_postgres_database_without_an_encoding_keeps_text():
    with postgres_database("SQL_ASCII") as url, closing(open_database(url)) as database:
        assert jobs.get(database, submit(database, name="größe")).name == "größe"


def test_a_newer_schema_is_refused(database):
    with database.transaction() as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(StoreError, match="Upgrade gradcost"):
        migrate(database)


def test_a_file_that_is_no_database_is_left_alone(tmp_path):
    file = tmp_path / "notes.db"
    file.write_text("precious " * 100)
    with pytest.raises(StoreError, match="not a database"):
        open_database(f"sqlite:///{file}")
    assert file.read_text() == "precious " * 100


def test_an_unreachable_server_is_named_without_its_password(tmp_path):
    with pytest.raises(StoreError, match="cannot be used") as refusal:
        open_database(f"postgresql://me:hunter2@/name?host={tmp_path}")
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("url", ["mysql://host/name", "sqlite://", "just a name"])
def test_another_kind_of_url_is_refused(url):
    with pytest.raises(SettingError, match="GRADCOST_DATABASE_URL"):
        Database(url)
