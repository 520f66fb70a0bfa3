"""The flags of `jobs`, `show`, `history`, `cancel` and `delete`."""

from argparse import ArgumentParser

from gradcost.cli.flags.declare import (
    Commands,
    Flags,
    add_command,
    add_file,
    add_json,
    add_switch,
    add_url,
    device,
)


def add_commands(commands: Commands) -> None:
    for add in (_jobs, _show, _history):
        add(commands)
    for name, summary in (
        ("cancel", "cancel jobs that are queued or running"),
        ("delete", "delete jobs that have ended, with their results"),
    ):
        command = add_command(commands, name, f"queries:{name}", summary)
        command.add_argument("jobs", nargs="+", metavar="ID", help="the ids of the jobs")
        add_url(command)


def _jobs(commands: Commands) -> None:
    jobs = add_command(commands, "jobs", "queries:jobs", "list the service's jobs")
    add = jobs.add_argument
    add("--name", help="only jobs with exactly this name")
    add("--search", metavar="TEXT", help="only jobs whose name contains this text")
    add("--text", metavar="WORDS", help="only jobs with these words in their name, labels or spec")
    add("--model", help="only jobs of this model, such as gpt2")
    add("--status", help="only jobs that are queued, running, succeeded, failed or cancelled")
    add("--strategy", help="only jobs with this strategy, such as checkpoint")
    add("--device", type=device, help="only jobs on this device: cpu or cuda")
    add(
        "--label",
        action="append",
        metavar="KEY:VALUE",
        help="only jobs with this label; may be repeated",
    )
    add("--owner", help="only jobs that the token of this name submitted")
    add("--sweep", metavar="ID", help="only the jobs of this sweep")
    add("--sort", help="sort by created_at (the default), name, peak_bytes or step_seconds")
    add("--order", help="the direction of the sort: desc or asc")
    _add_paging(jobs)
    _add_output(jobs)


def _show(commands: Commands) -> None:
    summary = "print a job's report, its functions or its log"
    show = add_command(commands, "show", "queries:show", summary)
    show.add_argument("job", metavar="ID", help="the job's id, as `gradcost jobs` lists it")
    add_file(show, "--html", "save an interactive report as one HTML file")
    add_switch(show, "--log", "print the job's log in place of the report")
    _add_output(show)
    _add_functions(
        show.add_argument_group(
            "functions", "Each of these flags prints a table of functions in place of the report."
        )
    )


def _add_functions(group: Flags) -> None:
    add_switch(group, "--functions", "list the job's functions: its ops and its modules' calls")
    add = group.add_argument
    add("--phase", help="only functions in this phase, such as backward")
    add("--module", help="only functions in this module, or in a module inside it")
    add("--search", metavar="TEXT", help="only functions with this text in name, module or source")
    add("--group", choices=("module", "op", "line"), help="sum the functions by module, op or line")
    add(
        "--sort",
        metavar="FIGURE",
        help="sort the functions by this figure, such as self_seconds "
        "(default: self_at_peak_bytes)",
    )
    add("--limit", type=int, metavar="N", help="the most rows (default: 20, or all as JSON or CSV)")


def _history(commands: Commands) -> None:
    summary = "show how the memory and the time of a job changed from commit to commit"
    history = add_command(commands, "history", "queries:history", summary)
    add = history.add_argument
    add("name", metavar="NAME", help="the name that the jobs share")
    add("--repository", help="only jobs whose label `repository` has this value")
    add("--branch", help="only jobs whose label `branch` has this value")
    add(
        "--default-branch",
        metavar="BRANCH",
        help="the branch that another branch's first job is compared with "
        "(default: main or master)",
    )
    add("--module", help="also show the memory and the time of this module")
    add("--function", help="also show the memory and the time of this function")
    add("--source", metavar="FILE:LINE", help="also show the memory and the time of this line")
    _add_paging(history)
    _add_output(history)


def _add_paging(command: ArgumentParser) -> None:
    command.add_argument(
        "--limit",
        type=int,
        metavar="N",
        help="the most rows, up to 500 (default: 50, or all as CSV)",
    )
    command.add_argument("--cursor", help="continue from the cursor that the last page printed")


def _add_output(command: ArgumentParser) -> None:
    form = command.add_mutually_exclusive_group()
    add_json(form)
    add_switch(form, "--csv", "print the rows as CSV")
    add_url(command)
