"""The flags of the commands that run the service and look after its database."""

from argparse import ArgumentParser
from pathlib import Path

from gradcost.cli.flags.declare import (
    Commands,
    add_command,
    add_json,
    add_list,
    add_switch,
    add_url,
    age,
    count,
    device,
    port,
)
from gradcost.settings import DEFAULT_DATA, DEFAULT_PORT


def add_commands(commands: Commands) -> None:
    for add in (_up, _api, _worker, _health, _token, _migrate, _prune, _transfers):
        add(commands)


def _up(commands: Commands) -> None:
    up = add_command(
        commands,
        "up",
        "up:up",
        "start the service on this machine: the API, the dashboard and a worker",
        "It keeps its results in SQLite, so there is no database server to install.",
    )
    _add_port(up)
    _add_work(up)
    _add_data(up)


def _api(commands: Commands) -> None:
    api = add_command(commands, "api", "parts:api", "start only the API and the dashboard")
    api.add_argument(
        "--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)"
    )
    _add_port(api)
    api.add_argument(
        "--allow-host",
        action="append",
        default=[],
        metavar="NAME",
        help="also accept requests for this host name, such as a proxy's; may be repeated",
    )
    anyone = "listen on a public address without tokens, so that anyone can run jobs"
    add_switch(api, "--allow-anyone", anyone)
    _add_data(api)


def _worker(commands: Commands) -> None:
    summary = "start only a worker, which runs the queued jobs"
    worker = add_command(commands, "worker", "parts:worker", summary)
    _add_work(worker)
    _add_data(worker)


def _health(commands: Commands) -> None:
    summary = "check that the API is ready, and exit with 1 if it is not"
    health = add_command(commands, "health", "health:health", summary)
    add_switch(health, "--worker", "check that a worker on this machine is alive instead")
    add_url(health)


def _token(commands: Commands) -> None:
    token = commands.add_parser("token", help="create, list and revoke the service's access tokens")
    actions = token.add_subparsers(metavar="ACTION", required=True)
    create = add_command(
        actions,
        "create",
        "tokens:create",
        "create an access token, and print it once",
        "From the first token on, the service refuses requests that have none.",
    )
    create.usage = "%(prog)s [flags] NAME"
    create.add_argument(
        "name", nargs="?", metavar="NAME", help="who gets the token; this name owns its jobs"
    )
    scopes = "what the token may do: any of read, submit, code and admin (default: read,submit)"
    add_list(create, "--scope", "--scopes", text=scopes)
    listing = add_command(actions, "list", "tokens:list_all", "list the tokens and their scopes")
    summary = "revoke a token, and sign out its dashboard sessions"
    revoke = add_command(actions, "revoke", "tokens:revoke", summary)
    revoke.add_argument("name", metavar="NAME", help="the token's name or id")
    for command in (create, listing):
        add_json(command)
    for command in (create, listing, revoke):
        _add_data(command)


def _migrate(commands: Commands) -> None:
    summary = "upgrade the database to this version's schema"
    _add_data(add_command(commands, "migrate", "maintenance:migrate", summary))


def _prune(commands: Commands) -> None:
    prune = add_command(
        commands,
        "prune",
        "maintenance:prune",
        "delete old jobs that have ended",
        "With both --older-than and --keep, a job is deleted only if both allow it.",
    )
    prune.add_argument(
        "--older-than",
        type=age,
        metavar="AGE",
        help="delete jobs older than this, such as 30min, 12h, 90d, 8w or 3mo (of 30 days)",
    )
    prune.add_argument("--keep", type=count, metavar="COUNT", help="keep this many newest jobs")
    add_switch(prune, "--per-name", "apply --keep to each job name separately")
    add_switch(prune, "--dry-run", "print how many jobs would be deleted, and delete none")
    _add_data(prune)


def _transfers(commands: Commands) -> None:
    summary = "write all jobs that have ended to a file, with their results"
    export = add_command(commands, "export", "maintenance:export", summary)
    export.add_argument("file", type=Path, metavar="FILE", help="a file that does not exist yet")
    summary = "add the jobs of an exported file to the database"
    import_ = add_command(commands, "import", "maintenance:import_", summary)
    import_.add_argument(
        "file", type=Path, metavar="FILE", help="a file from `gradcost export`, or a gradcost.db"
    )
    for command in (export, import_):
        _add_data(command)


def _add_port(command: ArgumentParser) -> None:
    command.add_argument(
        "--port",
        type=port,
        default=DEFAULT_PORT,
        help="the port to listen on; 0 picks a free port (default: %(default)s)",
    )


def _add_work(command: ArgumentParser) -> None:
    command.add_argument(
        "--device",
        type=device,
        action="append",
        default=[],
        help="run jobs on this device: cpu, cuda or cuda:N; may be repeated "
        "(default: the CPU and every GPU)",
    )
    code = "also run jobs that bring their own code, such as scripts; there is no sandbox"
    add_switch(command, "--allow-code", code)


def _add_data(command: ArgumentParser) -> None:
    command.add_argument(
        "--data",
        type=Path,
        metavar="DIR",
        help=f"the folder of the SQLite database (default: GRADCOST_DATA, or {DEFAULT_DATA})",
    )
