"""Play a step's kernels through on three clocks: the host's, the card's and the link's.

Adding up the kernels is too fast for a small batch, where the card waits for Python. Adding the
host's time too is too slow for a large one, where the host runs ahead. So a kernel starts when the
host has launched it and the card is free.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from gradcost.engine.measure.recorder.calls import Call, ancestry_of
from gradcost.engine.measure.recorder.private import FSDP_PREFIX, UNPACKING_SPAN
from gradcost.engine.ops.gpu_seconds import Constants
from gradcost.engine.ops.gpu_work import COLLECTIVE, Kernel
from gradcost.profile import Cause, Phase

# `joined`: a further tensor of a foreach op. `behind`: the averaging of gradients, which only the
# end of backward waits for. `prefetched`: FSDP's gathering of weights, which `unpacking` waits for.
Manner = Literal["alone", "joined", "behind", "prefetched", "unpacking"]

# The host waits when so many kernels are queued.
_QUEUED_KERNELS = 1024
# On CUDA all that one of these does is one kernel.
_GROUPS = ("aten::_foreach_", UNPACKING_SPAN)
# Of the time of a call, for each further tensor of a foreach op.
_JOINED_SHARE = 0.2


class Launch(NamedTuple):
    kernel: Kernel
    # The calls of ops, modules and autograd nodes since the launch before.
    calls: int = 1
    manner: Manner = "alone"
    phase: Phase = "forward"
    module: str | None = None


@dataclass
class Played:
    by_cause: dict[Cause, float] = field(default_factory=dict)
    by_phase: dict[Phase, float] = field(default_factory=dict)
    by_module: dict[str, float] = field(default_factory=dict)
    seconds: float = 0.0

    def add(self, seconds: float, cause: Cause, launch: Launch | None = None) -> None:
        if seconds > 0:
            self.seconds += seconds
            self.by_cause[cause] = self.by_cause.get(cause, 0) + seconds
            phase = launch.phase if launch and cause != "communication" else "communication"
            self.by_phase[phase] = self.by_phase.get(phase, 0) + seconds
            if launch and launch.module is not None:
                self.by_module[launch.module] = self.by_module.get(launch.module, 0) + seconds


def launches_of(calls: Iterable[Call]) -> Iterator[Launch]:
    count, last_group = 0, None
    for call in calls:
        # A prediction leaves out loading the data, which may take an op for each sample.
        if call.phase != "data":
            count += call.parent is None or not call.parent.name.startswith("aten::")
        for kernel in call.kernels:
            ancestry = list(ancestry_of(call))
            group = next((own for own in ancestry if own.name.startswith(_GROUPS)), None)
            manner: Manner = "alone"
            if kernel.family.startswith(COLLECTIVE):
                manner = _overlap(kernel, ancestry)
            elif group is not None and group is last_group:
                manner = "joined"
            elif group is not None and group.name.startswith(UNPACKING_SPAN):
                manner = "unpacking"
            yield Launch(kernel, count, manner, call.phase, call.module)
            count, last_group = 0, group


def play(
    launches: Iterable[Launch], seconds_of: Callable[[Kernel], float], constants: Constants
) -> Played:
    """The card's clock is the result's `seconds`. It begins idle."""
    played, queue, gathered = Played(), deque[float](maxlen=_QUEUED_KERNELS), deque[float]()
    host = link = averaged = unpacked = 0.0
    for launch in launches:
        seconds, manner = seconds_of(launch.kernel), launch.manner
        if manner == "joined":
            host += _JOINED_SHARE * constants.call_seconds
            played.add(seconds, "kernels", launch)
            continue
        host = max(host, queue[0]) if len(queue) == _QUEUED_KERNELS else host
        host += (launch.calls + 1) * constants.call_seconds
        played.add(host - played.seconds, "launches", launch)
        if launch.phase in ("forward", "optimizer"):
            played.add(averaged - played.seconds, "communication")
        if manner == "unpacking" and gathered:
            played.add(gathered.popleft() - played.seconds, "communication", launch)
            unpacked = played.seconds
        if manner == "prefetched":
            # A block's weights travel while the block before it computes, and no earlier.
            gathered.append(link := max(link, host, unpacked) + seconds)
        elif manner == "behind":
            link = averaged = max(link, played.seconds) + seconds
        elif launch.kernel.family.startswith(COLLECTIVE):
            link = max(link, played.seconds) + seconds
            played.add(link - played.seconds, "communication", launch)
        else:
            played.add(constants.least_seconds + seconds, "kernels", launch)
        queue.append(played.seconds)
    played.add(link - played.seconds, "communication")
    return played


def _overlap(kernel: Kernel, ancestry: list[Call]) -> Manner:
    is_fsdps = any(call.name.startswith(FSDP_PREFIX) for call in ancestry)
    if "gather" in kernel.family:
        return "prefetched" if is_fsdps else "alone"
    is_ddps = any(call.name == "AccumulateGrad" for call in ancestry)
    return "behind" if is_fsdps or is_ddps else "alone"
