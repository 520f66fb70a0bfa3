"""`gradcost migrate`, `prune`, `export` and `import`, which work on the database itself."""

from argparse import Namespace

from gradcost.cli.data import database_of
from gradcost.cli.files import check_writable
from gradcost.cli.progress import ProgressLine
from gradcost.errors import SettingError
from gradcost.service.store import retention, transfer


def migrate(options: Namespace) -> None:
    with database_of(options) as database:
        print(f"{database} has the current schema.")


def prune(options: Namespace) -> None:
    if options.keep is None and (options.older_than is None or options.per_name):
        raise SettingError("Say what to delete: --older-than 90d, --keep 1000, or both.")
    with database_of(options, must_exist=True) as database:
        found = retention.expired(database, options.older_than, options.keep or 0, options.per_name)
        if options.dry_run:
            print(
                f"This would delete {_count(len(found), 'job')} from {database}, and the "
                "uploaded source bundles that no remaining job uses."
            )
            return
        jobs = _count(retention.delete_all(database, found), "job")
        bundles = _count(retention.delete_unused_bundles(database), "unused source bundle")
        print(f"Deleted {jobs} and {bundles} from {database}.")


def export(options: Namespace) -> None:
    check_writable("export", options.file)
    if options.file.exists():
        raise SettingError(f"{options.file} exists already. Name a new file.")
    with database_of(options, must_exist=True) as database, ProgressLine() as line:
        moved = transfer.export_to(database, options.file.absolute(), line.show)
    print(f"Exported {_count(moved.jobs, 'job')} from {database}.{_left(moved)}")


def import_(options: Namespace) -> None:
    with database_of(options) as database, ProgressLine() as line:
        moved = transfer.import_from(options.file, database, line.show)
    print(f"Imported {_count(moved.jobs, 'job')} into {database}.{_left(moved)}")


def _left(moved: transfer.Moved) -> str:
    present = f" It had {moved.present:,} already." * bool(moved.present)
    unfinished = f" Skipped {_count(moved.unfinished, 'job')} that had not ended."
    return present + unfinished * bool(moved.unfinished)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + "s" * (number != 1)
