"""Put a profile together from a step's figures."""

from gradcost.engine import provenance
from gradcost.engine.measure.advice import advice_of
from gradcost.engine.measure.environment import describe
from gradcost.engine.measure.figures import Figures
from gradcost.engine.measure.recorder.devices import Device
from gradcost.profile import FORMAT, Check, Function, Profile, Site
from gradcost.schema.checkout import Checkout
from gradcost.spec import Spec
from gradcost.system.redaction import redacted

NO_CHECK = Check(
    passed=None,
    max_error=None,
    note=(
        "Nothing is checked, because this step is plain autograd, which other strategies are "
        "compared with."
    ),
)


def profile_of(
    figures: Figures, spec: Spec, device: Device, checkout: Checkout | None = None
) -> Profile:
    """As of a plain step. A strategy puts its own check and summary in."""
    memory = figures.memory
    places: list[Function | Site] = [*figures.functions, *memory.at_peak_sites, *memory.leak_sites]
    places += [*(memory.garbage_sites or ()), *(memory.host_leak_sites or ())]
    named = {place.source for place in places}
    named.add(memory.failed_request.source if memory.failed_request else None)
    sources = sorted(filter(None, named))
    shown = {source.rpartition(":")[0] for source in sources}
    files = {name: figures.paths[name] for name in shown & figures.paths.keys()}
    files |= provenance.files_of(sources)
    return Profile(
        format=FORMAT,
        spec=spec,
        environment=describe(spec, device),
        estimated=False,
        memory=figures.memory,
        time=figures.time,
        check=NO_CHECK,
        strategy={"kind": "plain"},
        notes=figures.notes,
        advice=advice_of(figures.savings, memory.peak_bytes, spec, figures.is_of_loop),
        functions=figures.functions,
        lines={at: redacted(line) for at, line in provenance.lines_of(sources, files).items()},
        files=provenance.proven(checkout, files) if checkout else {},
    )
