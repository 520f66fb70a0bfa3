"""Bring a database to the current schema. Several processes may try at once."""

import time
from contextlib import suppress
from functools import cache

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from alembic.util import CommandError

from gradcost.errors import StoreError
from gradcost.service.store.database import Database

# Any number that other users of the database are unlikely to lock: "gradcost" in ASCII.
_LOCK = 0x67726164636F7374


def open_database(url: str) -> Database:
    database = Database(url)
    migrate(database)
    return database


def migrate(database: Database) -> None:
    if database.is_sqlite:
        _use_write_ahead_log(database)
    with database.transaction() as connection:
        if database.is_sqlite:
            connection.exec_driver_sql("BEGIN IMMEDIATE")
        else:
            # A migration may compute for longer than the limit that is meant for frozen workers.
            connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = 0")
            connection.execute(sa.select(sa.func.pg_advisory_xact_lock(sa.cast(_LOCK, sa.BIGINT))))
        try:
            command.upgrade(alembic_config(connection), "head")
        except CommandError as error:
            raise StoreError(
                f"The database {database} has a schema that this gradcost does not know "
                f"({error}). It was left as it is. Upgrade gradcost, or use another database."
            ) from None


def schema_versions(database: Database) -> tuple[str | None, str | None]:
    """The database's, and the one that this code is written for."""
    with database.statement() as connection:
        found = MigrationContext.configure(connection).get_current_revision()
    return found, _head()


@cache
def _head() -> str | None:
    return ScriptDirectory.from_config(alembic_config(None)).get_current_head()


def alembic_config(connection: sa.Connection | None) -> Config:
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", "gradcost_migrations:.")
    return config


def _use_write_ahead_log(database: Database) -> None:
    """Lets readers run beside a writer. The switch ignores the busy timeout, so it is retried."""
    for _ in range(20):
        with suppress(StoreError), database.transaction() as connection:
            connection.exec_driver_sql("PRAGMA journal_mode = WAL")
            return
        time.sleep(0.05)
