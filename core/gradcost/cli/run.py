"""`gradcost run`."""

import gzip
import sys
from argparse import Namespace

from gradcost import settings
from gradcost.cli.files import check_writable
from gradcost.cli.progress import ProgressLine
from gradcost.cli.result import show_result
from gradcost.cli.target import factory_roots, refuse_bundle, spec_of
from gradcost.errors import SettingError
from gradcost.launch import ForkServer, Launch
from gradcost.launch.engine import BoundedLog
from gradcost.launch.environment import callers_environment
from gradcost.launch.variants import measure_or_estimate
from gradcost.spec import Spec
from gradcost.units import format_bytes


def run(options: Namespace) -> int:
    spec = spec_of(options)
    refuse_bundle(spec, "use gradcost submit")
    _check_outputs(spec, options)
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


def _check_outputs(spec: Spec, options: Namespace) -> None:
    if options.tensors and spec.model.kind == "script":
        raise SettingError(
            "--tensors cannot save the gradients of a script. Leave it out, and save them in the "
            "script."
        )
    if options.tensors and not spec.backward:
        raise SettingError(
            "--tensors saves gradients, but the spec's backward is false. Remove one of the two."
        )
    for flag in ("tensors", "trace", "html"):
        file = getattr(options, flag)
        if file and spec.estimate and flag != "html":
            raise SettingError(
                f"--{flag} needs a step that really runs, but this job is an estimate. "
                f"Leave out --{flag}."
            )
        check_writable(f"--{flag}", file)
