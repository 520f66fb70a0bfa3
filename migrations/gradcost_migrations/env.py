"""Alembic's entry point: for `gradcost migrate`, and for `alembic revision --autogenerate`."""

import sqlalchemy as sa
from alembic import context

from gradcost.service.store.database import Database
from gradcost.service.store.tables import metadata
from gradcost.settings import Settings


def run(connection: sa.Connection) -> None:
    # SQLite alters a table by copying it, which is what a batch does.
    context.configure(connection=connection, target_metadata=metadata, render_as_batch=True)
    with context.begin_transaction():
        context.run_migrations()


if (given := context.config.attributes.get("connection")) is not None:
    run(given)
else:
    with Database(Settings.from_environment().database_url).transaction() as own:
        run(own)
