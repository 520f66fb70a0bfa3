"""`gradcost run`."""

import gzip
import os
import sys
from argparse import Namespace
from pathlib import Path

from gradcost import settings
from gradcost.cli.progress import ProgressLine
from gradcost.cli.result import show_result
from gradcost.errors import SettingError
from gradcost.launch import ForkServer, Launch, supervise
from gradcost.launch.environment import callers_environment
from gradcost.spec.reader import read_spec
from gradcost.units import format_bytes


def run(options: Namespace) -> int:
    spec = read_spec(options.spec)
    if options.tensors and not spec.backward:
        raise SettingError("--tensors saves gradients, but the spec's backward is false.")
    _check_writable("--tensors", options.tensors)
    _check_writable("--trace", options.trace)
    with ForkServer(callers_environment(), preload=False) as server, ProgressLine() as line:
        launch = Launch(
            spec=spec,
            tick=line.show,
            output=line.pass_on,
            memory_limit_bytes=settings.memory_limit_bytes(),
            roots=list(dict.fromkeys([Path.cwd(), options.spec.absolute().parent])),
            tensors_file=options.tensors and options.tensors.absolute(),
        )
        outcome = supervise(server, launch)
    profile = outcome.profile
    if options.trace:
        options.trace.write_bytes(gzip.decompress(outcome.gzipped_trace))
    if status := show_result(profile, outcome.failure, options.json):
        return status
    peak, most = profile.memory.peak_bytes, options.max_peak
    if most is not None and peak > most:
        print(
            f"gradcost: the peak of {peak:,} bytes is {format_bytes(peak - most)} over "
            f"--max-peak, which is {most:,} bytes.",
            file=sys.stderr,
        )
        return 1
    return 0


def _check_writable(flag: str, file: Path | None) -> None:
    """Before the run, whose result would otherwise be lost."""
    if file is not None:
        target = file if file.exists() else file.absolute().parent
        if file.is_dir() or target.is_dir() == file.exists() or not os.access(target, os.W_OK):
            raise SettingError(f"{flag} cannot write {file}. Name a file in a folder that exists.")
