"""Which worker, and which of its devices, can run a job. The API and the workers both ask."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self

from gradcost.profile import Value
from gradcost.schema.job import Hardware, Worker
from gradcost.spec.needs import EXTRAS
from gradcost.spec.techniques import devices_of, extras_of
from gradcost.units import format_bytes

DeviceKind = Literal["cuda", "cpu"]

_UNKNOWN = Hardware(name="", memory_bytes=0)


class Place(NamedTuple):
    kind: DeviceKind
    devices: int


class Demand(Value):
    """All of a spec that decides where it can run. Jobs with one demand wait in one lane."""

    device: str
    needs_code: bool = False
    stages: int = 1
    # Data-parallel ranks cannot share a GPU, as stages can.
    least_gpus: int = 1
    library: str | None = None
    # Those of its techniques.
    further_libraries: list[str] = []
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
        is_run = not (fit_devices or spec["estimate"])
        return cls(
            device=device,
            least_gpus=devices_of(spec) if is_run and "data_parallel" in spec else 1,
            needs_code=kind in ("python", "script") or "source" in spec,
            stages=fit_devices or (1 if spec["estimate"] else devices_of(spec)),
            library=EXTRAS.get(kind),
            further_libraries=[EXTRAS[extra] for extra in extras_of(spec)],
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
        return [] if kind == "cuda" and self._lacks_gpus(worker) else self._fitting(worker, kind)

    def why_it_waits(self, alive: Sequence[Worker]) -> str:
        if place := self.place(alive):
            together = f", and for {place.devices} GPUs of one worker to be free at once"
            return "waiting for its turn" + together * (place.devices > 1)
        if self.place([worker.model_copy(update={"draining": False}) for worker in alive]):
            return "waiting: every worker that could run it is shutting down"
        needs = self._unmet_by_all(alive)
        which = f" with {' and '.join(needs)}" if needs else ""
        return f"waiting: no worker{which} is running"

    def _fitting(self, worker: Worker, kind: DeviceKind) -> list[str]:
        return [
            device
            for device in worker.devices
            if device.startswith(kind)
            if not any(self._misfits(worker.hardware.get(device, _UNKNOWN)))
        ]

    def _lacks_gpus(self, worker: Worker) -> bool:
        is_short = len(self._fitting(worker, "cuda")) < self.least_gpus > 1
        return is_short and not (worker.is_sole and self.device == "cuda")

    def _unmet_by_all(self, alive: Sequence[Worker]) -> Sequence[str]:
        """The needs that no device meets, or else a set that none meets together."""
        unmet = [{*self._unmet(worker, device)} for worker in alive for device in worker.devices]
        needs = [*self._unmet(Worker(id="", devices=[], allow_code=False), "")]
        if nowhere := [need for need in needs if all(need in own for own in unmet)]:
            return nowhere
        for need in reversed(needs[:]):
            if all(own & ({*needs} - {need}) for own in unmet):
                needs.remove(need)
        return needs

    def _unmet(self, worker: Worker, device: str) -> Iterator[str]:
        if self.device in ("cpu", "cuda") and not device.startswith(self.device):
            yield f"a {self.device} device"
        if self.device == "cuda" and self._lacks_gpus(worker):
            yield f"{self.least_gpus} GPUs"
        yield from self._misfits(worker.hardware.get(device, _UNKNOWN))
        yield from self._lacks(worker)

    def _lacks(self, worker: Worker) -> Iterator[str]:
        if self.needs_code and not worker.allow_code:
            yield "--allow-code"
        # The only worker that there will be takes the job, which then fails with the way out.
        for library in filter(None, (self.library, *self.further_libraries)):
            if library not in worker.libraries and not worker.is_sole:
                yield library
        for library, version in self.versions.items():
            if not re.match(rf"{re.escape(version)}(\D|$)", worker.libraries.get(library, "")):
                yield f"{library} {version}"

    def _misfits(self, hardware: Hardware) -> Iterator[str]:
        if self.device_name.casefold() not in hardware.name.casefold():
            yield f"{self.device_name!r} in its device's name"
        if hardware.memory_bytes < self.memory_bytes:
            yield f"{format_bytes(self.memory_bytes)} on one device"
