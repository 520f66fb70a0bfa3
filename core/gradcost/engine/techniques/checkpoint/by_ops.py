"""Plan op by op: survey the step, search, and hold the prediction against a real run."""

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate

from gradcost.engine.out_of_memory import unless_out_of_memory
from gradcost.engine.techniques.checkpoint.dry_run import DryRun
from gradcost.engine.techniques.checkpoint.obstacles import FOREIGN, bears_a_lean_tape
from gradcost.engine.techniques.checkpoint.plan import CheckpointPlan, Instructions
from gradcost.engine.techniques.checkpoint.planner import policies
from gradcost.engine.techniques.checkpoint.planner.graph import Graph, rank_nodes
from gradcost.engine.techniques.checkpoint.planner.layout import Layout
from gradcost.engine.techniques.checkpoint.planner.search import Search
from gradcost.engine.techniques.checkpoint.planner.simulate import Outcome, pruned
from gradcost.engine.techniques.checkpoint.runtime.tape import OUTSIDE
from gradcost.engine.techniques.checkpoint.timeline import guess_backward, merged
from gradcost.errors import SpecError
from gradcost.profile import ModulePlan

_MOST_TIGHTENINGS = 4
_POLICIES = {"memory": policies.memory, "tarjan": policies.tarjan, "speed": policies.speed}


class OpPlanner:
    def __init__(self, dry_run: DryRun) -> None:
        self._dry_run = dry_run
        # The survey comes first, because it finds what a step writes and must be put back.
        dry = dry_run.largest_forward()
        is_borne = bears_a_lean_tape(dry_run.model, dry_run.forward)
        guess_backward(dry)
        first = _search_on(dry)
        survey = dry_run.full_survey
        full = unless_out_of_memory(lambda: survey(instructions_for(dry, first.frugal).choices()))
        full = full or survey(instructions_for(dry, first.lowest).choices())
        self.graph = merged(dry, full)
        # With the tape off, a module keeps the first ops that the plan has not seen.
        self._is_lean = is_borne and not (dry_run.steps_differ or self.graph.obstacles)
        self.graph.toll_seconds *= self._is_lean
        self._search = _search_on(self.graph)
        # What is saved of a tensor that is not plain escapes the survey.
        is_known = FOREIGN not in self.graph.obstacles
        self.plain_peak_bytes = self._search.plain.peak_bytes if is_known else None

    def by_policy(self, policy: str, keep: Sequence[str]) -> CheckpointPlan:
        layout = self._search.layout
        if policy != "collection":
            return self._measured(_POLICIES[policy](layout))
        named = policies.modules_named(keep, list(self._dry_run.paths.values()))
        for pattern, paths in named.items():
            if not any(path in self.graph.returns for path in paths):
                raise SpecError(
                    f"keep: the module {pattern!r} was not called in the step. "
                    f"For the members of a list, write '{pattern}.*'."
                )
        return self._measured(policies.collection(layout, [p for ps in named.values() for p in ps]))

    def within(self, budget_bytes: int) -> CheckpointPlan:
        """Or else the plan with the lowest peak."""
        target_bytes = budget_bytes
        for attempt in range(_MOST_TIGHTENINGS):
            outcome = self._search.within(target_bytes)
            if outcome is None:
                break
            plan = self._measured(outcome)
            excess_bytes = plan.summary.measured_peak_bytes - budget_bytes
            if excess_bytes <= 0:
                return plan
            target_bytes = outcome.peak_bytes - excess_bytes * 2**attempt
        return self._measured(self._search.lowest)

    def plain(self, measured_bytes: int) -> CheckpointPlan:
        return self._measured(self._search.plain, measured_bytes)

    def _measured(self, outcome: Outcome, known_bytes: int | None = None) -> CheckpointPlan:
        graph, outcome = self.graph, pruned(self._search.layout, outcome)
        return self._dry_run.measured_plan(
            instructions_for(graph, outcome, self._is_lean),
            known_bytes,
            method="ops",
            predicted_peak_bytes=outcome.peak_bytes,
            forward_ops=len(graph.nodes),
            recomputed_ops=len(outcome.runs) - len(graph.nodes),
            extra_forwards=outcome.recompute_seconds / (graph.forward_seconds or 1),
            modules=_by_module(graph, outcome),
            notes=[],
        )


def _search_on(graph: Graph) -> Search:
    rank_nodes(graph)
    return Search(Layout(graph))


def instructions_for(graph: Graph, outcome: Outcome, is_lean: bool = False) -> Instructions:
    if len(outcome.runs) == len(graph.nodes):
        return Instructions()
    dropped = [node for node, drops in zip(graph.nodes, outcome.drops, strict=True) if drops]
    taped = {node.module for node in dropped}
    # Buffers are there to be written, perhaps in later steps only, and in ways that need the tape.
    is_lean = is_lean and not any(node.reads_buffer for node in dropped)
    called = [OUTSIDE, *graph.returns, *(node.module for node in graph.nodes)]
    quiet = dict.fromkeys(path for path in called if is_lean and path not in taped)
    # The tape counts only the ops that it follows.
    counts = list(accumulate(node.module not in quiet for node in graph.nodes))
    ops: dict[str, dict[str, list[tuple[int, int]]]] = {}
    for index, (node, drops) in enumerate(zip(graph.nodes, outcome.drops, strict=True)):
        choice = (drops, counts[node.rank] - counts[index] if drops else 0)
        ops.setdefault(node.module, {}).setdefault(node.op, []).append(choice)
    # Where something writes unseen, only the ops that were surveyed are known to be safe.
    stretch_bytes = None if graph.obstacles else outcome.peak_bytes // 8
    saves = zip(graph.savers, graph.saves, strict=True)
    saving = {path for path, value in saves if path in quiet and outcome.drops[graph.makers[value]]}
    return Instructions(
        ops=ops, stretch_bytes=stretch_bytes, quiet=list(quiet), saving=sorted(saving)
    )


def _by_module(graph: Graph, outcome: Outcome) -> list[ModulePlan]:
    def bytes_by_module(values: set[int]) -> Counter[str]:
        totals: Counter[str] = Counter()
        for value in values:
            totals[graph.nodes[graph.makers[value]].module] += graph.sizes[value]
        return totals

    kept = bytes_by_module(set(outcome.kept))
    dropped = bytes_by_module(
        {v for v in graph.saves if outcome.drops[graph.makers[v]]} - {*outcome.kept}
    )
    again = Counter(graph.nodes[run.node].module for run in outcome.runs[len(graph.nodes) :])
    return [
        ModulePlan(
            module=None if path == OUTSIDE else path,
            kept_bytes=kept[path],
            dropped_bytes=dropped[path],
            recomputed_ops=again[path],
        )
        for path in dict.fromkeys(node.module for node in graph.nodes)
        if kept[path] or dropped[path] or again[path]
    ]
