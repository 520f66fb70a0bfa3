"""The flags of the commands that run and look after a service."""

from pathlib import Path
from typing import Any

from gradcost.cli.flags.kinds import add_command, add_json, add_url, age, count, port
from gradcost.settings import DEFAULT_PORT


def add_serving(commands: Any) -> None:
    up = add_command(commands, "up", "up:up", "run the API and a worker, with no server to install")
    api = add_command(commands, "api", "parts:api", "run the API alone")
    worker = add_command(commands, "worker", "parts:worker", "run a worker alone")
    _add_data(up, api, worker)
    for command in (up, api):
        command.add_argument("--port", type=port, default=DEFAULT_PORT, help="0 takes a free one")
    for command in (up, worker):
        command.add_argument(
            "--device", action="append", default=[], help="cpu, cuda or cuda:N (default: all)"
        )
        command.add_argument("--allow-code", action="store_true", help="run python models too")
    api.add_argument("--host", default="127.0.0.1", help="address to listen on")
    api.add_argument(
        "--allow-host", action="append", default=[], metavar="NAME", help="a further Host to accept"
    )
    api.add_argument(
        "--allow-anyone", action="store_true", help="listen beyond loopback without tokens"
    )
    health = add_command(commands, "health", "health:health", "exit with 1 unless the API is ready")
    add_url(health)
    health.add_argument("--worker", action="store_true", help="check this machine's worker instead")


def add_tokens(commands: Any) -> None:
    token = commands.add_parser("token", help="make, list and revoke tokens")
    actions = token.add_subparsers(metavar="ACTION", required=True)
    create = add_command(actions, "create", "tokens:create", "make a token, and print it once")
    create.add_argument("name", metavar="NAME", help="whose it is: the owner of its jobs")
    create.add_argument(
        "--scope",
        "--scopes",
        action="extend",
        nargs="+",
        default=[],
        help="read, submit, code or admin (default: read,submit)",
    )
    listing = add_command(actions, "list", "tokens:list_all", "list the tokens")
    revoke = add_command(actions, "revoke", "tokens:revoke", "revoke a token, and its sessions")
    revoke.add_argument("name", metavar="NAME", help="its name or id")
    for command in (create, listing):
        add_json(command)
    _add_data(create, listing, revoke)


def add_maintenance(commands: Any) -> None:
    migrate = add_command(
        commands, "migrate", "maintenance:migrate", "upgrade the database's schema"
    )
    prune = add_command(
        commands, "prune", "maintenance:prune", "delete finished jobs by age or count"
    )
    prune.add_argument("--older-than", type=age, metavar="AGE", help="such as 90d")
    prune.add_argument("--keep", type=count, metavar="COUNT", help="spare the newest so many")
    prune.add_argument("--per-name", action="store_true", help="count them for each name")
    prune.add_argument("--dry-run", action="store_true", help="only say how many")
    export = add_command(commands, "export", "maintenance:export", "write all results to a file")
    export.add_argument("file", type=Path, metavar="FILE", help="a new file")
    import_ = add_command(commands, "import", "maintenance:import_", "add a file's results")
    import_.add_argument("file", type=Path, metavar="FILE", help="an export, or a gradcost.db")
    _add_data(migrate, prune, export, import_)


def _add_data(*commands: Any) -> None:
    for command in commands:
        command.add_argument(
            "--data", type=Path, metavar="DIR", help="folder for SQLite (default: GRADCOST_DATA)"
        )
