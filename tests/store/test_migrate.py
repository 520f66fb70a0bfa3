from concurrent.futures import ThreadPoolExecutor

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from gradcost.errors import SettingError, StoreError
from gradcost.store.database import Database
from gradcost.store.migrate import migrate, open_database
from gradcost.store.tables import metadata
from tests.support.processes import gradcost


def test_the_migrations_make_the_tables_that_the_code_expects(database):
    with database.transaction() as connection:
        assert compare_metadata(MigrationContext.configure(connection), metadata) == []


def test_several_processes_can_migrate_at_once(environment):
    with ThreadPoolExecutor(4) as pool:
        runs = list(pool.map(lambda _: gradcost("migrate", environment=environment), range(4)))
    assert [(run.returncode, run.stderr) for run in runs] == [(0, "")] * 4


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
