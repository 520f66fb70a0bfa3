"""`gradcost submit` and `gradcost sweep`, which send a spec to the service."""

import sys
from argparse import Namespace

from gradcost.cli.progress import ProgressLine
from gradcost.cli.result import show_result
from gradcost.cli.target import spec_of
from gradcost.client import Client
from gradcost.errors import JobFailedError, SettingError, SpecError
from gradcost.report.listings import sweep_text
from gradcost.schema.answers import Sweep
from gradcost.schema.job import UNFINISHED
from gradcost.spec.reader import read_spec
from gradcost.spec.yaml_text import load_yaml

_NO_FILES = (
    "Note: submit sends none of your files. The worker looks for the code on its own machine, from "
    "the folder where it was started. If the code is only here, measure it with `gradcost run "
    "--json` and send the result with `gradcost upload`."
)


def submit(options: Namespace) -> int:
    spec = spec_of(options)
    with Client(options.url) as client:
        job = client.submit(spec)
        if spec.needs_code and spec.source is None:
            print(_NO_FILES, file=sys.stderr)
        address = f"{client.url}/jobs/{job.id}"
        if not options.wait:
            print(job.state().model_dump_json() if options.json else f"Job {job.id}: {address}")
            return 0
        print(f"Job {job.id}: {address}", file=sys.stderr)
        try:
            with ProgressLine() as line:
                profile = job.wait(progress=lambda state: line.show(state.progress or state.status))
        except JobFailedError as error:
            state = job.state()
            if state.peak_bytes is not None:
                return show_result(job.profile(), state.error, options.json)
            print(error.traceback or "", end="", file=sys.stderr)
            raise
    return show_result(profile, None, options.json)


def sweep(options: Namespace) -> int:
    spec = read_spec(options.spec)
    strategies = [each for text in options.strategy for each in _listed("--strategy", text)]
    sizes = [each for text in options.batch_size for each in _listed("--batch-size", text)]
    if not (strategies or sizes):
        raise SettingError(
            "A sweep needs strategies or batch sizes to compare, as in: "
            "--strategy plain,checkpoint --batch-size 4,8,16"
        )
    with Client(options.url) as client:
        handle = client.sweep(spec, strategies=strategies, batch_sizes=sizes, name=options.name)
        address = f"Sweep {handle.id}: {client.url}/sweeps/{handle.id}"
        if not options.wait:
            print(handle.state().model_dump_json() if options.json else address)
            return 0
        print(address, file=sys.stderr)
        with ProgressLine() as line:
            ended = handle.wait(progress=lambda state: line.show(_progress(state)))
    print(ended.model_dump_json() if options.json else sweep_text(ended))
    # That the largest batches do not fit is what a sweep is there to find.
    answers = ("out_of_memory", "over_budget")
    return int(any(r.status != "succeeded" and r.error_kind not in answers for r in ended.items))


def _listed(flag: str, text: str) -> list[object]:
    try:
        found = load_yaml(f"[{text}]")
    except (SpecError, ValueError) as error:
        raise SettingError(f"{flag} is {text!r}, which is not a list: {error}") from None
    return list(found) if isinstance(found, list) else [text]


def _progress(state: Sweep) -> str:
    left = sorted((r for r in state.items if r.status in UNFINISHED), key=lambda r: r.status)
    return f"{len(state.items) - len(left)} of {len(state.items)} ended; {left[-1].progress or ''}"
