"""`gradcost migrate`."""

from argparse import Namespace

from gradcost.cli.parts import settings_of
from gradcost.store.migrate import open_database


def migrate(options: Namespace) -> int:
    database = open_database(settings_of(options).database_url)
    database.close()
    print(f"{database.url} has the current schema.")
    return 0
