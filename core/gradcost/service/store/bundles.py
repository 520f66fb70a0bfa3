"""Keep source bundles, each once, by its digest."""

from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa
from sqlalchemy.exc import IntegrityError

from gradcost.errors import NotFoundError
from gradcost.service.store.database import Database
from gradcost.service.store.tables import bundles


def save(database: Database, digest: str, content: bytes) -> None:
    row = {"digest": digest, "bytes": len(content), "created_at": datetime.now(UTC), "zip": content}
    # Two jobs may well upload the same base at once.
    with suppress(IntegrityError):
        database.write(bundles.insert().values(row))


def size(database: Database, digest: str) -> int:
    return int(_column(database, digest, "bytes"))


def content(database: Database, digest: str) -> bytes:
    return bytes(_column(database, digest, "zip"))


def _column(database: Database, digest: str, name: str) -> Any:
    found = database.scalar(sa.select(bundles.c[name]).where(bundles.c.digest == digest))
    if found is None:
        raise NotFoundError(f"There is no source bundle {digest}. PUT it at /v1/bundles/{digest}.")
    return found
