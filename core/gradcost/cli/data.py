"""The database that a command works on, from `--data` or the environment."""

import os
from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING

from gradcost.errors import SettingError
from gradcost.settings import Settings

if TYPE_CHECKING:
    from gradcost.service.store.database import Database


def settings_of(options: Namespace) -> Settings:
    """Puts `--data` in the environment, where the processes that are started later look for it."""
    if options.data and os.environ.get("GRADCOST_DATABASE_URL", "").strip():
        raise SettingError("--data and GRADCOST_DATABASE_URL each name a database. Keep one.")
    if options.data:
        os.environ["GRADCOST_DATA"] = str(options.data.absolute())
    return Settings.from_environment()


@contextmanager
def database_of(options: Namespace, must_exist: bool = False) -> Iterator["Database"]:
    from gradcost.service.store.database import sqlite_file
    from gradcost.service.store.migrate import open_database

    url = settings_of(options).database_url
    if must_exist and (file := sqlite_file(url)) and not file.exists():
        raise SettingError(f"There is no database {file}. Set --data or GRADCOST_DATABASE_URL.")
    with closing(open_database(url)) as database:
        yield database
