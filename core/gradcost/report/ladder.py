"""A fit for a card, in the words that the terminal and the dashboard share."""

from collections import defaultdict
from typing import NamedTuple

from gradcost.report.listings import bytes_cell, seconds_cell
from gradcost.report.table import inert, inert_lines, shortened, table
from gradcost.schema.answers import Candidate, Fit, Rung
from gradcost.units import format_bytes

LEGEND = (
    "Nothing ran: bytes and times are predicted. The column “needs” adds up torch's reserved "
    "memory, the CUDA context and a margin."
)
RULED_OUT = "too large even without activations"


class Line(NamedTuple):
    rung: Rung
    verdict: str
    needs: str
    step: str
    speed: str
    how: str


def ladder_headline(fit: Fit) -> str:
    place = f"{fit.gpu} within {format_bytes(fit.budget_bytes)}"
    if (first := fit.first_rung) is None or first.way is None:
        is_open = any(rung.fits is None and not _is_refused(rung, fit) for rung in fit.ladder or ())
        known = " that could be estimated" * is_open
        known = " that was tried within the time limit" if fit.timed_out else known
        return f"Nothing{known} fits on {place}."
    place = f"{first.way.devices} × {place}" if first.way.devices > 1 else place
    close = ", but it is too close to call" * bool(first.way.too_close_to_call)
    if first.name == "exact":
        return f"It fits on {place}, with the same numerics{close}."
    if len(fit.ladder or ()) == 1:
        return f"{first.title} fits on {place}{close}."
    return f"The first rung that fits on {place} is “{first.title}”{close}."


def _is_refused(rung: Rung, fit: Fit) -> bool:
    """What the model does not allow is not among the ways that were tried."""
    return rung.way not in (*fit.candidates, *fit.alternatives)


def cards_needed(fit: Fit) -> str | None:
    if (full := fit.full_training) is None or (way := full.way) is None:
        return None
    if way.needed_bytes is None:
        return f"{full.title} could not be estimated on several cards. {way.error}"
    needs = format_bytes(way.needed_bytes)
    if not full.fits:
        return (
            f"{full.title} does not fit on {way.devices} of these cards either: under FSDP each "
            f"would need {needs}."
        )
    if way.devices == 1:
        return f"{full.title} needs one of these cards."
    precision = way.spec["precision"]
    close = ", which is too close to call" * bool(way.too_close_to_call)
    return (
        f"{full.title} needs {way.devices} of these cards in {precision}, with {needs} on each"
        f"{close}. "
        f"{full.changes_numerics or ''}"
    ).strip()


def lines_of(fit: Fit) -> list[Line]:
    """The rungs, and below them full training on more cards."""
    rungs, full = [*(fit.ladder or ())], fit.full_training
    if full and full.fits and full.way and full.way != rungs[0].way:
        cards = f"{full.way.devices} card{'s' * (full.way.devices > 1)}"
        rungs.append(full.model_copy(update={"name": "", "title": f"{full.title} on {cards}"}))
    return [*map(_line, rungs)]


def _line(rung: Rung) -> Line:
    way = rung.way
    if way and way.needed_bytes is not None:
        verdict = "unknown" if rung.fits is None else verdict_of(way)
        return Line(rung, verdict, *figures_of(way), way.title)
    if rung.least_bytes is not None:
        return Line(rung, "no", f"over {format_bytes(rung.least_bytes)}", "-", "-", RULED_OUT)
    how = shortened(way.error or "", 300) if way else "not estimated"
    return Line(rung, "unknown", "-", "-", "-", how)


def verdict_of(way: Candidate) -> str:
    if way.needed_bytes is None:
        return "unknown"
    return "too close to call" if way.too_close_to_call else "yes" if way.fits else "no"


def figures_of(way: Candidate) -> tuple[str, str, str]:
    """What it needs, its step's time, and its samples a second."""
    seconds, samples = way.predicted_step_seconds, way.spec.get("batch_size")
    rate = samples / seconds if seconds and samples else None
    speed = "-" if rate is None else f"~{rate:,.0f}" if rate >= 100 else f"~{rate:.3g}"
    return bytes_cell(way.needed_bytes, True), seconds_cell(seconds, True), speed


def _named(rungs: list[Rung]) -> str:
    """The row of full training on more cards has no name for --rung."""
    names = ", ".join(rung.name for rung in rungs if rung.name)
    titles = [f"“{rung.title}”" for rung in rungs if not rung.name]
    return " and ".join([f"--rung {names}"] * bool(names) + titles)


def ladder_text(fit: Fit) -> str:
    lines, first = lines_of(fit), fit.first_rung
    cells = [(own.rung.title, own.rung.name, *own[1:5], shortened(own.how, 110)) for own in lines]
    header = ("Ladder", "--rung", "fits", "needs", "step", "samples/s", "how")
    rungs = defaultdict(list)
    for own in lines:
        for note in own.rung.notes:
            rungs[note].append(own.rung)
    remarks = [f"Note for {_named(own)}: {note}" for note, own in rungs.items()]
    parts = [
        "\n".join(map(inert, filter(None, [ladder_headline(fit), cards_needed(fit)]))),
        table(header, "<<<>>><", cells, 110),
        "\n".join(map(inert, [LEGEND, *fit.notes, *remarks])),
    ]
    if first:
        others = " For another row, add --rung NAME." * (len(fit.ladder or ()) > 1)
        parts += [
            inert(f"{first.title}. {first.changes_numerics or ''}".strip())
            + f"\nThe code follows, and --save FILE writes the spec.{others}",
            inert_lines(first.snippet or "").rstrip(),
            (first.accelerate_config or "").rstrip(),
        ]
    return "\n\n".join(filter(None, parts))
