"""A database and a key prefix of a test's own, on servers that are shared."""

import os
import secrets
import shutil
import sys
from contextlib import contextmanager

import pytest
import redis
import sqlalchemy as sa

POSTGRES_URL = os.environ.get(
    "GRADCOST_TEST_POSTGRES_URL", "postgresql://postgres@127.0.0.1:5432/postgres"
)
REDIS_URL = os.environ.get("GRADCOST_TEST_REDIS_URL", "redis://127.0.0.1:6379/0")


# For a test in which the database plays no part of its own.
on_sqlite = pytest.mark.parametrize("environment", ["sqlite"], indirect=True)


def program(name, found=None):
    """Its path. Without it the test is skipped, except in CI."""
    _skip_if_unwanted(name)
    if not (path := found or shutil.which(name)):
        _skip_or_fail(f"{name} is not on PATH")
    return path


def _skip_if_unwanted(name):
    if os.environ.get("GRADCOST_TEST_NO_SERVERS"):
        pytest.skip(f"it needs {name}, and GRADCOST_TEST_NO_SERVERS is set")


def _skip_or_fail(reason):
    (pytest.fail if os.environ.get("GRADCOST_TEST_REQUIRE_SERVERS") else pytest.skip)(reason)


def _missing(server, variable, error):
    _skip_or_fail(f"no {server} server ({type(error).__name__}): start one, or set {variable}")


@contextmanager
def postgres_database(encoding="UTF8"):
    _skip_if_unwanted("Postgres")
    url = sa.make_url(POSTGRES_URL).set(drivername="postgresql+psycopg")
    options = {"client_encoding": "utf8"}
    engine = sa.create_engine(
        url, isolation_level="AUTOCOMMIT", poolclass=sa.NullPool, connect_args=options
    )
    name = f"gradcost_test_{secrets.token_hex(6)}"
    try:
        admin = engine.connect()
    except sa.exc.OperationalError as error:
        _missing("Postgres", "GRADCOST_TEST_POSTGRES_URL", error)
    with admin:
        admin.exec_driver_sql(
            f"CREATE DATABASE {name} ENCODING '{encoding}' LOCALE 'C' TEMPLATE template0"
        )
        try:
            yield url.set(drivername="postgresql", database=name).render_as_string(False)
        finally:
            admin.exec_driver_sql(f"DROP DATABASE {name} WITH (FORCE)")


@contextmanager
def redis_prefix():
    _skip_if_unwanted("Redis")
    prefix = f"gradcost-test-{secrets.token_hex(6)}:"
    with redis.Redis.from_url(REDIS_URL) as client:
        try:
            client.ping()
        except redis.ConnectionError as error:
            _missing("Redis", "GRADCOST_TEST_REDIS_URL", error)
        try:
            yield prefix
        finally:
            for key in client.scan_iter(f"{prefix}*"):
                client.delete(key)


@contextmanager
def deployment(pair, folder):
    """The environment of a service on `sqlite` with the embedded broker, or on `postgres`."""
    environment = {"GRADCOST_DATA": str(folder)}
    if pair == "sqlite":
        yield environment
        return
    with postgres_database() as url, redis_prefix() as prefix:
        yield environment | {
            "GRADCOST_DATABASE_URL": url,
            "GRADCOST_BROKER_URL": REDIS_URL,
            "GRADCOST_BROKER_PREFIX": prefix,
        }


if __name__ == "__main__":
    # Exits with an error unless the named server can be used.
    with {"postgres": postgres_database, "redis": redis_prefix}[sys.argv[1]]():
        pass
