"""Live bytes along the time of a step: one profile's by category, or two overlaid."""

from collections.abc import Sequence
from itertools import groupby, pairwise
from typing import Any

from gradcost.profile import Category, Memory, Moment
from gradcost.report.html.figure import SERIES_COLOURS, Chart, Unit, byte_unit, label, time_unit
from gradcost.units import format_bytes

# What stays through the step lies below what comes and goes.
STACK: tuple[Category, ...] = (
    "parameters",
    "buffers",
    "optimizer",
    "inputs",
    "other",
    "gradients",
    "activations",
    "temporary",
)


class _Clock:
    """Where an estimate is among them, the moments lie evenly spaced, in their order."""

    def __init__(self, memories: list[Memory]) -> None:
        ends = [memory.timeline[-1].seconds for memory in memories if memory.timeline[1:]]
        self._unit = None if None in ends or not ends else time_unit(filter(None, ends))

    def places(self, memory: Memory) -> list[float]:
        if self._unit is None:
            return [round(100 * i / len(memory.timeline), 2) for i in range(len(memory.timeline))]
        return [self._unit.of(moment.seconds or 0) for moment in memory.timeline]

    def axis(self, **more: Any) -> dict[str, Any]:
        return (self._unit or Unit("%", 1)).axis(**more)


def live_bytes_chart(memory: Memory) -> Chart:
    moments, size, clock = memory.timeline, byte_unit([memory.peak_bytes]), _Clock([memory])
    x = clock.places(memory)
    areas = [
        {
            "type": "scatter",
            "name": category,
            "x": x,
            "y": [size.of(moment.by_category.get(category, 0)) for moment in moments],
            "stackgroup": "live",
            "mode": "lines",
            "line": {"width": 0, "shape": "hv", "color": f"var(--{category})"},
            "fillcolor": f"var(--{category})",
            "hovertemplate": f"%{{y:,.1f}} {size.name}",
        }
        for category in STACK
        if any(moment.by_category.get(category) for moment in moments)
    ]
    layout = {
        "xaxis": clock.axis(range=[0, x[-1]], showgrid=False, hoverformat=".4~r"),
        "yaxis": size.axis(domain=[0, 0.9], range=[0, 1.16 * size.of(memory.peak_bytes)]),
        "yaxis2": {"domain": [0.92, 1], "visible": False, "fixedrange": True},
        "hovermode": "x unified",
        "uniformtext": {"mode": "hide", "minsize": 12},
        "legend": {"traceorder": "normal"},
        "annotations": [_peak_mark(memory, x, size, "peak", "var(--ink)")],
    }
    return {"data": [*areas, _phase_strip(moments, x)], "layout": layout}


def overlaid_chart(sides: dict[str, Memory]) -> Chart:
    clock = _Clock([*sides.values()])
    size = byte_unit(memory.peak_bytes for memory in sides.values())
    end = max(clock.places(memory)[-1] for memory in sides.values()) or 100
    lines, marks = [], []
    for (side, memory), colour in zip(sides.items(), SERIES_COLOURS, strict=False):
        moments, x, dash = memory.timeline, clock.places(memory), "solid"
        at = x
        if not moments[1:]:
            # The one moment of a run out of memory has no place in time, so it is a level.
            moments, x, at, dash = moments * 2, [0, end], [0.75 * end], "dash"
        lines.append(
            {
                "type": "scatter",
                "name": label(side, 60),
                "x": x,
                "y": [size.of(moment.live_bytes) for moment in moments],
                "text": [moment.phase for moment in moments],
                "mode": "lines",
                "line": {"width": 2, "shape": "hv", "color": colour, "dash": dash},
                "hovertemplate": f"%{{y:,.1f}} {size.name} in %{{text}}",
            }
        )
        marks.append(_peak_mark(memory, at, size, "", colour))
    marks[0] |= {"ax": -50}
    marks[-1] |= {"ax": 50}
    top = 1.18 * max(size.of(memory.peak_bytes) for memory in sides.values())
    layout = {"xaxis": clock.axis(), "yaxis": size.axis(range=[0, top]), "annotations": marks}
    return {"data": lines, "layout": layout}


def _peak_mark(
    memory: Memory, x: list[float], size: Unit, word: str, colour: str
) -> dict[str, Any]:
    _, at = max(zip(memory.timeline, x, strict=True), key=lambda pair: pair[0].live_bytes)
    is_late = at > x[-1] / 2
    return {
        "x": at,
        "y": size.of(memory.peak_bytes),
        "text": f"<b>{word} {format_bytes(memory.peak_bytes)}</b>",
        "ax": -64 if is_late else 64,
        "ay": -18,
        "arrowhead": 6,
        "arrowwidth": 1.2,
        "arrowcolor": colour,
        "font": {"color": colour},
    }


def _phase_strip(moments: Sequence[Moment], x: list[float]) -> dict[str, Any]:
    runs = groupby(zip(moments, x, strict=True), key=lambda pair: pair[0].phase)
    firsts, starts = zip(*(next(run) for _, run in runs), strict=True)
    return {
        "type": "bar",
        "orientation": "h",
        "name": "phase",
        "yaxis": "y2",
        "y": [0] * len(firsts),
        "width": 1,
        "base": starts,
        "x": [end - start for start, end in pairwise([*starts, x[-1]])],
        "text": [first.phase for first in firsts],
        "textposition": "inside",
        "insidetextanchor": "middle",
        "textangle": 0,
        "textfont": {"color": "var(--ink)"},
        "marker": {
            "color": [f"var(--phase-{first.phase})" for first in firsts],
            "line": {"width": 0},
        },
        "hoverinfo": "skip",
        "showlegend": False,
    }
