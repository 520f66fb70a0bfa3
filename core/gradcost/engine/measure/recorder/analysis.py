"""From a stopped profiler to the figures of a recording."""

from dataclasses import dataclass
from functools import partial
from typing import Literal

from torch.autograd.profiler import profile

from gradcost.engine.measure.recorder import private, threads
from gradcost.engine.measure.recorder.calls import Call, include_children, merge_calls
from gradcost.engine.measure.recorder.changes import Changes, Failed
from gradcost.engine.measure.recorder.collectives import free_what_was_sent
from gradcost.engine.measure.recorder.devices import Device
from gradcost.engine.measure.recorder.hooks import Hooks
from gradcost.engine.measure.recorder.ledger import bytes_by_origin, largest_sites
from gradcost.engine.measure.recorder.marks import Marks
from gradcost.engine.measure.recorder.peak import Peak
from gradcost.engine.measure.recorder.walk import Walk
from gradcost.errors import RecordingError
from gradcost.profile import Function, Site

_THREADS = (
    "The code uses Python threads, whose time and allocations torch does not report. "
    "The figures leave them out, and a tensor that such a thread frees can pass for a leak."
)


# The moment that stands as the peak. Where no request failed, `failure` is the peak after all.
Explained = Literal["peak", "failure", "end"]


@dataclass(frozen=True, kw_only=True)
class Analysis:
    calls: list[Call]
    functions: list[Function]
    peak: Peak
    at_peak_sites: list[Site]
    wall_ns: int
    collectives_ns: list[tuple[int, int]]
    failed: Failed | None
    unreported_input_bytes: int
    notes: list[str]


def analyse(
    profiler: profile,
    root_name: str,
    device: Device,
    marks: Marks,
    changes: Changes,
    hooks: Hooks,
    moment: Explained,
) -> Analysis:
    roots = private.event_tree(profiler) if profiler.kineto_results else []
    root = next((event for event in roots if event.name == root_name), None)
    if root is None:
        raise RecordingError(
            "The recorded code ran a profiler of its own, which discarded the recording. "
            "Turn torch.profiler off while gradcost measures."
        )
    strays = list(private.on_host([event for event in roots if event is not root]))
    kernel_ns = device.kernel_ns(profiler)
    forward_threads = partial(threads.forward_threads, profiler)
    walk = Walk(marks, changes, kernel_ns, forward_threads, hooks.owners)
    launched_ns = kernel_ns.total() if kernel_ns else 0
    walk.run(root, strays, threaded=kernel_ns is not None or hooks.saw_autograd_thread)
    if walk.collectives_ns and kernel_ns is None:
        free_what_was_sent(changes, walk.calls, walk.collectives_ns, hooks.owners)
    notes = [_THREADS] if hooks.saw_python_thread or changes.freed_unseen else []
    if kernel_ns is not None and changes.log:
        notes += _kernel_notes(launched_ns, unclaimed_ns=kernel_ns.total())
    if moment != "peak" and changes.failed:
        peak = Peak(changes.resident, changes.log[: changes.failed.position], at_end=True)
        peak.phase = changes.failed.place.phase
    else:
        peak = Peak(changes.resident, changes.log, at_end=moment == "end")
    for block in peak.alive:
        if block.call is not None:
            block.call.self_at_peak_bytes += block.bytes
    include_children(walk.calls, host_time=kernel_ns is None)
    return Analysis(
        calls=walk.calls,
        functions=merge_calls(walk.calls),
        peak=peak,
        at_peak_sites=largest_sites(bytes_by_origin(peak.alive)),
        wall_ns=root.end_time_ns - root.start_time_ns,
        collectives_ns=walk.collectives_ns,
        failed=changes.failed,
        unreported_input_bytes=changes.unreported_input_bytes,
        notes=notes + _device_notes(changes),
    )


def _kernel_notes(launched_ns: int, unclaimed_ns: int) -> list[str]:
    if not launched_ns:
        return [
            "torch's profiler saw no GPU kernel run, so every function's time reads zero. The "
            "bytes are not affected."
        ]
    share = unclaimed_ns / launched_ns
    note = f"{share:.0%} of kernel time was launched outside any op, and is in no function."
    return [note] if share >= 0.01 else []


def _device_notes(changes: Changes) -> list[str]:
    # Work on a GPU always makes a few small tensors on the host.
    others = sorted(str(other) for other in changes.other_devices if other.type != "cpu")
    note = (
        f"The code also allocated on {', '.join(others)}, but the figures cover only "
        f"{changes.device}."
    )
    return [note] if others else []
