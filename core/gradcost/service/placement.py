"""Which worker, and which of its devices, can run a job. The API and the workers both ask."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self

from gradcost.profile import Value
from gradcost.schema.job import Hardware, Worker
from gradcost.spec.techniques import devices_of
from gradcost.units import format_bytes

DeviceKind = Literal["cuda", "cpu"]

_LIBRARY_OF = {"hf": "transformers", "timm": "timm", "torchvision": "torchvision"}
_UNKNOWN = Hardware(name="", memory_bytes=0)


class Place(NamedTuple):
    kind: DeviceKind
    devices: int


class Demand(Value):
    """All of a spec that decides where it can run. Jobs with one demand wait in one lane."""

    device: str
    needs_code: bool = False
    stages: int = 1
    library: str | None = None
    memory_bytes: int = 0
    device_name: str = ""
    versions: dict[str, str] = {}

    @classmethod
    def of(cls, spec: Mapping[str, Any], fit_devices: int | None = None) -> Self:
        """Of a spec as it is stored. An estimate or a fit for a GPU can do without one."""
        needs, kind = spec.get("needs", {}), spec["model"]["kind"]
        device = spec["device"]
        if fit_devices and device == "cuda":
            device = "auto"
        elif spec["estimate"] and device != "auto":
            device = "any"
        return cls(
            device=device,
            needs_code=kind in ("python", "script") or "source" in spec,
            stages=fit_devices or (1 if spec["estimate"] else devices_of(spec)),
            library=_LIBRARY_OF.get(kind),
            memory_bytes=needs.get("memory") or 0,
            device_name=needs.get("device_name") or "",
            versions=dict(sorted(needs.get("libraries", {}).items())),
        )

    def place(self, alive: Sequence[Worker]) -> Place | None:
        """The same for every worker, so that where `auto` runs is no matter of who asks first.

        A pipeline gets a GPU for each stage, or as many as the best-equipped worker has.
        """
        kinds: tuple[DeviceKind, ...] = ("cuda", "cpu")
        for kind in kinds[:: -1 if self.device == "any" else 1]:
            most = max((len(self.devices_of(worker, kind)) for worker in alive), default=0)
            if most and self.device in (kind, "auto", "any"):
                return Place(kind, min(self.stages, most))
        return None

    def devices_of(self, worker: Worker, kind: DeviceKind) -> list[str]:
        """Those that suit, busy or not."""
        if worker.draining or any(self._lacks(worker)):
            return []
        return [
            device
            for device in worker.devices
            if device.startswith(kind) and self._suits(worker.hardware.get(device, _UNKNOWN))
        ]

    def why_it_waits(self, alive: Sequence[Worker]) -> str:
        if place := self.place(alive):
            together = f", and for {place.devices} GPUs of one worker to be free at once"
            return "waiting for its turn" + together * (place.devices > 1)
        needs = [f"a {self.device} device"] * (self.device in ("cpu", "cuda"))
        needs += [f"{self.device_name!r} in its device's name"] * bool(self.device_name)
        needs += [f"{format_bytes(self.memory_bytes)} on one device"] * bool(self.memory_bytes)
        needs += self._lacks(Worker(id="", devices=[], allow_code=False))
        which = f" with {' and '.join(needs)}" if needs else ""
        return f"waiting: no worker{which} is running"

    def _lacks(self, worker: Worker) -> Iterator[str]:
        if self.needs_code and not worker.allow_code:
            yield "--allow-code"
        # The only worker that there will be takes the job, which then fails with the way out.
        if self.library and self.library not in worker.libraries and not worker.is_sole:
            yield self.library
        for library, version in self.versions.items():
            if not re.match(rf"{re.escape(version)}(\D|$)", worker.libraries.get(library, "")):
                yield f"{library} {version}"

    def _suits(self, hardware: Hardware) -> bool:
        is_named = self.device_name.casefold() in hardware.name.casefold()
        return is_named and hardware.memory_bytes >= self.memory_bytes
