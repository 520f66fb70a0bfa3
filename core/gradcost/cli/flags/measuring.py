"""The flags of `run`, `fit`, `gpus`, `submit`, `sweep` and `upload`."""

from argparse import ArgumentParser
from pathlib import Path

from gradcost.cli.flags.declare import (
    Commands,
    add_command,
    add_file,
    add_json,
    add_list,
    add_switch,
    add_url,
    count,
    size,
)

_SPEC_FILE = "a spec file in YAML, JSON or TOML"
_MODEL = f"{_SPEC_FILE}, a model's id or URL on the Hugging Face Hub, or its config.json"


def add_commands(commands: Commands) -> None:
    for add in (_run, _fit, _gpus, _submit, _sweep, _upload):
        add(commands)


def _run(commands: Commands) -> None:
    run = add_command(
        commands,
        "run",
        "run:run",
        "measure a training script or a model on this machine",
        "It prints where the memory and the time of a step go, and needs no service. "
        "Put your own command after --, as in: gradcost run -- python train.py",
    )
    _add_target(run)
    run.add_argument(
        "--max-peak",
        type=size,
        metavar="SIZE",
        help="exit with 1 if the peak memory of any step is over this size, such as 2GB",
    )
    add_json(run)
    add_file(run, "--html", "save an interactive report as one HTML file")
    add_file(run, "--trace", "save a trace of the step, to open in Perfetto")
    add_file(run, "--tensors", "save the first step's gradients as safetensors (not for a script)")


def _fit(commands: Commands) -> None:
    fit = add_command(
        commands,
        "fit",
        "fit:fit",
        "find the fastest way to train within a GPU's memory or a budget",
        "It tries gradient checkpointing, gradient accumulation and other techniques, and prints "
        "the code for the best. Give --gpu or --budget.",
    )
    fit.add_argument("spec", type=Path, metavar="SPEC", help=_MODEL)
    _add_changes(fit)
    fit.add_argument(
        "--budget",
        type=size,
        metavar="SIZE",
        help="the highest peak memory to allow on each device, such as 24GB",
    )
    fit.add_argument(
        "--devices",
        type=count,
        default=1,
        metavar="N",
        help="how many devices it may use, for DDP, FSDP or a pipeline (default: %(default)s)",
    )
    fit.add_argument(
        "--rung",
        metavar="NAME",
        help="with --gpu, search only this row of the table, such as lora, and print its code",
    )
    add_switch(fit, "--max-batch", "find the largest batch size that fits instead")
    fit.add_argument(
        "--runs",
        type=count,
        metavar="N",
        help="without --gpu, how many of the best candidates to confirm by running them; "
        "0 only predicts (default: 4)",
    )
    add_file(fit, "--save", "write the best candidate as a YAML spec, which `gradcost run` takes")
    add_json(fit)
    add_url(fit, "search on the workers of the service at this address (default: on this machine)")


def _gpus(commands: Commands) -> None:
    add_json(add_command(commands, "gpus", "gpus:gpus", "list the GPUs that --gpu can name"))


def _submit(commands: Commands) -> None:
    submit = add_command(
        commands,
        "submit",
        "submit:submit",
        "send a training script or a model to the service as a job",
        "A worker measures it, and the service keeps the result. `gradcost up` starts a service.",
    )
    _add_target(submit)
    add_switch(submit, "--wait", "wait for the job to end, and print its report")
    add_json(submit)
    add_url(submit)


def _sweep(commands: Commands) -> None:
    sweep = add_command(
        commands,
        "sweep",
        "submit:sweep",
        "compare strategies and batch sizes on the service",
        "It sends one job for each pair of a strategy and a batch size.",
    )
    sweep.usage = "%(prog)s [flags] SPEC"
    sweep.add_argument("spec", type=Path, nargs="?", metavar="SPEC", help=_SPEC_FILE)
    strategies = "the strategies, such as plain,checkpoint or '{kind: pipeline, stages: 4}'"
    add_list(sweep, "--strategy", "--strategies", text=strategies)
    add_list(sweep, "--batch-size", "--batch-sizes", text="the batch sizes, such as 4,8,16")
    sweep.add_argument("--name", help="the start of each job's name (default: from the spec)")
    add_switch(sweep, "--wait", "wait for all the jobs to end, and print their table")
    add_json(sweep)
    add_url(sweep)


def _upload(commands: Commands) -> None:
    summary = "store a profile that was measured elsewhere on the service"
    upload = add_command(commands, "upload", "upload:upload", summary)
    upload.add_argument(
        "file", type=Path, metavar="PROFILE", help="a file with the output of `gradcost run --json`"
    )
    add_json(upload)
    add_url(upload)


def _add_target(command: ArgumentParser) -> None:
    command.usage = "%(prog)s [flags] SPEC\n       %(prog)s [flags] -- COMMAND..."
    command.add_argument(
        "spec", type=Path, nargs="?", metavar="SPEC", help=f"a .py script, {_MODEL}"
    )
    _add_changes(command)


def _add_changes(command: ArgumentParser) -> None:
    command.set_defaults(command=[])
    command.add_argument(
        "--gpu",
        metavar="NAME",
        help="predict memory and time on this GPU, such as rtx-4090, without having it; "
        "`gradcost gpus` lists the names",
    )
    add_switch(command, "--estimate", "predict the memory without allocating the model")
    counts = {
        "--batch-size": "the number of samples in a whole step, over all slices and devices",
        "--seq-len": "the number of tokens in each sample",
        "--steps": "how many steps to measure (default: 30 of a measured script, or else 5)",
    }
    for flag, text in counts.items():
        command.add_argument(flag, type=count, metavar="N", help=text)
    command.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="FIELD=VALUE",
        help="set any field of the spec, as in optimizer=adamw or lora.rank=8; may be repeated",
    )
