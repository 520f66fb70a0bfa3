"""Find in a recorded step what each of a few changes would take from its peak."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

import torch

from gradcost.engine.measure.advice.lives import Lives, Span
from gradcost.engine.measure.recorder.analysis import Analysis
from gradcost.engine.measure.recorder.calls import Call, ancestry_of
from gradcost.engine.measure.recorder.ledger import Block
from gradcost.engine.measure.recorder.owners import Owners
from gradcost.engine.ops.estimating import kind_of
from gradcost.spec.techniques.chunked_loss import usual_chunk_rows

Lever = Literal["logits", "outputs", "cache", "gradients", "blocks", "fused", "8-bit"]

_LOSSES = ("aten::cross_entropy_loss",)
_PRODUCTS = ("aten::linear", "aten::matmul")
_PRODUCT_NODES = ("MmBackward0", "AddmmBackward0")
_CACHE_FILE = "transformers/cache_utils.py"
_ADAMS = (torch.optim.Adam, torch.optim.AdamW)
# bitsandbytes leaves smaller states as they are, and keeps a float32 for every 256 bytes.
_FEWEST_QUANTISED, _BYTES_A_STATE = 4096, 1 + 4 / 256


class Saving(NamedTuple):
    lever: Lever
    bytes: int
    # Of the blocks that it is about: how many bytes are alive at the peak, and the largest's line.
    at_peak_bytes: int
    source: str | None


def savings_of(analysis: Analysis, owners: Owners) -> list[Saving]:
    step, alive = _Step(analysis, owners), set(analysis.peak.alive)
    found = []
    for lever, (moved, added) in step.changes():
        if (count := step.lives.saving(moved, added)) > 0:
            at_peak_bytes = sum(block.bytes for block in moved if block in alive)
            largest = max(moved, key=lambda block: block.bytes)
            found.append(Saving(lever, count, at_peak_bytes, largest.source))
    return found


class _Change(NamedTuple):
    moved: dict[Block, list[Span]]
    added: tuple[tuple[Span, int], ...] = ()


class _Step:
    def __init__(self, analysis: Analysis, owners: Owners) -> None:
        self.lives = lives = Lives(analysis.peak)
        self._calls, self._owners = analysis.calls, owners
        self._nodes = [call for call in self._calls if call.kind == "autograd"]
        self._backward = lives.after(self._nodes[0].start_ns) if self._nodes else lives.end
        # When backward last was in each module's own ops.
        self._left = {node.module: lives.after(node.end_ns) for node in self._nodes}
        self._made = [
            b for b, own in lives.spans.items() if own.start and b.category == "activations"
        ]
        self._adams = [own for own in owners.optimizers if type(own) in _ADAMS]
        self._is_on_gpu = any(kind_of(device) == "cuda" for device in owners.devices())

    def changes(self) -> Iterator[tuple[Lever, _Change]]:
        logits = self._logits()
        outputs = self._outputs(logits)
        yield "logits", _Change(logits.moved | self._older(logits.moved), logits.added)
        yield "outputs", outputs
        yield "cache", self._cache(outputs)
        yield "gradients", self._old_gradients()
        yield "blocks", self._blocks()
        if self._adams:
            yield "fused", self._without_temporaries()
        # On a CPU, bitsandbytes unpacks each state, and needs about what it has saved.
        if self._adams and self._is_on_gpu:
            yield "8-bit", self._quantised_state()

    def _logits(self) -> _Change:
        """The tensors of the logits' size, from each loss's head until backward has reached it."""
        lives, moved, added, head = self.lives, dict[Block, list[Span]](), [], None
        for loss in self._calls:
            if loss.name in _PRODUCTS and not (loss.parent and loss.parent.name in _PRODUCTS):
                head = loss
            if loss.name not in _LOSSES or head is None or head.phase != "forward":
                continue
            weight = getattr(self._owners.module_at(head.module), "weight", None)
            # The chunked loss cannot take a head that has an adapter, or that is quantised.
            is_packed = isinstance(weight, torch.Tensor) and not weight.is_floating_point()
            if is_packed or "lora_B" in (head.module or "").split("."):
                continue
            later = (n for n in self._nodes if n.start_ns > loss.end_ns)
            node = next((n for n in later if n.name in _PRODUCT_NODES), None)
            start, stop = (
                lives.after(head.start_ns),
                lives.after(node.start_ns) if node else lives.end,
            )
            inside = [block for block, span in lives.spans.items() if start <= span.start < stop]
            size = max((b.bytes for b in inside if lives.is_made_in(b, loss)), default=0)
            # In 16 bits they have half the bytes, and before a shift a few more.
            alike = [block for block in inside if 0.45 * size <= block.bytes <= 1.1 * size]
            if any(lives.is_made_in(block, head) for block in alike):
                moved |= {block: list[Span]() for block in alike}
                added.append((Span(start, stop), _chunk_bytes(weight, size)))
                # Logits that outlive the update need a copy of the head that made them.
                if isinstance(weight, torch.Tensor) and weight.requires_grad and self._older(alike):
                    added.append((Span(0, lives.end), min(weight.nbytes, size)))
        return _Change(moved, tuple(added))

    def _older(self, blocks: Iterable[Block]) -> dict[Block, list[Span]]:
        """What the last step left of such blocks, until this one replaced it."""
        origins = {_origin(block) for block in blocks}
        return {
            block: []
            for block, span in self.lives.spans.items()
            if not span.start and span.stop < self.lives.end and block.category == "other"
            if _origin(block) in origins
        }

    def _outputs(self, logits: _Change) -> _Change:
        """Released after the loss, each would go when backward no longer needs it."""
        spans, end = self.lives.spans, self.lives.end
        kept = [b for b in self._made if spans[b].stop == end and b.module is not None]
        older = self._older(kept)
        origins, moved = {_origin(block) for block in older}, dict(older)
        for block in (block for block in kept if _origin(block) in origins):
            needed = self._backward if block in logits.moved else self._left.get(block.module, end)
            moved[block] = [Span(spans[block].start, needed)]
        return _Change(moved)

    def _cache(self, outputs: _Change) -> _Change:
        """Where attention saves the cached copy, it would save the original instead."""
        spans = self.lives.spans
        unsaved = {b: list[Span]() for b in self._made if spans[b].stop <= self._backward}
        every = unsaved | outputs.moved
        return _Change({b: own for b, own in every.items() if _CACHE_FILE in (b.source or "")})

    def _old_gradients(self) -> _Change:
        spans = self.lives.spans.items()
        older = (b for b, span in spans if not span.start and span.stop <= self._backward)
        return _Change({block: [] for block in older if block.category == "gradients"})

    def _blocks(self) -> _Change:
        """Each block keeps its output, and makes the rest again when backward comes to it."""
        lives, units = self.lives, _repeated(self._calls)
        if len(units) < 2 or any(call.phase == "recompute" for call in self._calls):
            return _Change({})
        inside: defaultdict[Call, list[Block]] = defaultdict(list)
        for block in self._made:
            unit = next((call for call in ancestry_of(block.call) if call in units), None)
            if unit is not None and lives.spans[block].stop > lives.after(unit.end_ns):
                inside[unit].append(block)
        paths = {unit.module for unit in units}
        reached: defaultdict[str | None, list[int]] = defaultdict(list)
        for node in self._nodes:
            parts = (node.module or "").split(".")
            prefixes = (".".join(parts[:count]) for count in range(1, len(parts) + 1))
            reached[next((own for own in prefixes if own in paths), None)].append(node.start_ns)
        moved = {}
        for unit, blocks in inside.items():
            times = (time for time in reached[unit.module] if time > unit.end_ns)
            again = next(map(lives.after, times), lives.end)
            output = max((b for b in blocks if b.op is blocks[-1].op), key=lambda b: b.bytes)
            for block in (block for block in blocks if block is not output):
                start, stop = lives.spans[block]
                moved[block] = [Span(start, lives.after(unit.end_ns)), Span(again, stop)]
        return _Change(moved)

    def _without_temporaries(self) -> _Change:
        """Those of Adam. Any other optimizer in the loop keeps its own."""
        kinds = {type(own) for own in self._owners.optimizers} - {*_ADAMS}
        others = {f"Optimizer.step#{kind.__name__}.step" for kind in kinds}
        made = (b for b in self.lives.spans if b.call and b.call.phase == "optimizer")
        adams = (b for b in made if not any(call.name in others for call in ancestry_of(b.call)))
        return _Change({block: [] for block in adams if block.category == "temporary"})

    def _quantised_state(self) -> _Change:
        states = (t for adam in self._adams for own in adam.state.values() for t in own.values())
        large = [t for t in states if type(t) is torch.Tensor and t.numel() >= _FEWEST_QUANTISED]
        spared = int(sum(t.nbytes - t.numel() * _BYTES_A_STATE for t in large))
        blocks = {b: [span] for b, span in self.lives.spans.items() if b.category == "optimizer"}
        if not (spared and blocks):
            return _Change({})
        moved = blocks | self._without_temporaries().moved
        return _Change(moved, ((Span(0, self.lives.end), -spared),))


def _chunk_bytes(weight: object, logits_bytes: int) -> int:
    """One chunk's logits, and the head's gradient, which is made early."""
    if not isinstance(weight, torch.Tensor) or weight.dim() != 2:
        return logits_bytes // 4
    classes, width = weight.shape
    rows = usual_chunk_rows(max(1, logits_bytes // (4 * classes)), width)
    return 4 * classes * (rows + width * weight.requires_grad)


def _repeated(calls: list[Call]) -> set[Call]:
    """The calls of the members of the outermost lists of modules, as `engine.blocks` has them.

    That takes the model, and a watched loop's model may be gone when its profile is made.
    """
    children: defaultdict[Call | None, list[Call]] = defaultdict(list)
    for call in calls:
        if call.kind == "module" and call.phase == "forward":
            outer = call.parent
            while outer is not None and outer.kind != "module":
                outer = outer.parent
            children[outer].append(call)

    def units(call: Call, is_listed: bool) -> Iterator[Call]:
        own = children[call]
        is_stage = call.name == "Sequential" and own and all(children[child] for child in own)
        if is_listed and not is_stage:
            yield call
            return
        for child in own:
            yield from units(child, (child.module or "").rpartition(".")[2].isdigit())

    return {unit for root in children[None] for unit in units(root, False)}


def _origin(block: Block) -> tuple[object, ...]:
    return block.module, block.source, block.function
