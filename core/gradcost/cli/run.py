"""`gradcost run`."""

import gzip
import sys
from argparse import Namespace

from gradcost import settings
from gradcost.cli.files import check_writable
from gradcost.cli.progress import ProgressLine
from gradcost.cli.result import show_result
from gradcost.cli.target import factory_roots, spec_of
from gradcost.errors import SettingError
from gradcost.launch import ForkServer, Launch
from gradcost.launch.engine import BoundedLog
from gradcost.launch.environment import callers_environment
from gradcost.launch.variants import measure_or_estimate
from gradcost.units import format_bytes


def run(options: Namespace) -> int:
    spec = spec_of(options)
    if spec.source is not None:
        raise SettingError("The spec's source is a bundle on a service. Remove it, or use submit.")
    if options.tensors and spec.model.kind == "script":
        raise SettingError(
            "--tensors is for a step that gradcost runs itself, and not for a script."
        )
    if options.tensors and not spec.backward:
        raise SettingError("--tensors saves gradients, but the spec's backward is false.")
    if spec.estimate and (options.tensors or options.trace):
        raise SettingError("An estimate has no tensors and no trace. Leave out the flag.")
    check_writable("--tensors", options.tensors)
    check_writable("--trace", options.trace)
    check_writable("--html", options.html)
    log = BoundedLog()
    with ForkServer(callers_environment(), preload=False) as server, ProgressLine() as line:

        def output(chunk: bytes) -> None:
            log.add(chunk)
            line.pass_on(chunk)

        launch = Launch(
            spec=spec,
            tick=line.show,
            output=output,
            memory_limit_bytes=settings.memory_limit_bytes(),
            roots=factory_roots(options),
            tensors_file=options.tensors and options.tensors.absolute(),
        )
        outcome = measure_or_estimate(server, launch)
    profile = outcome.profile
    if options.trace and not profile.estimated:
        options.trace.write_bytes(gzip.decompress(outcome.gzipped_trace))
    if options.html:
        from gradcost.report.html.standalone import standalone_page

        page = standalone_page(profile, outcome.failure, log.text())
        options.html.write_text(page, encoding="utf-8", errors="replace")
    if status := show_result(profile, outcome.failure, options.json):
        return status
    peak, most = profile.memory.highest_bytes, options.max_peak
    if most is not None and peak > most:
        print(
            f"gradcost: the peak of {peak:,} bytes is {format_bytes(peak - most)} over "
            f"--max-peak, which is {most:,} bytes.",
            file=sys.stderr,
        )
        return 1
    return 0
