"""`accumulate`: run the batch in slices, one after another, and add up their gradients."""

from collections.abc import Iterator
from itertools import takewhile
from math import ceil

from gradcost.spec.names import RefusalError
from gradcost.spec.techniques.base import Changes, Fields, Search, Snippet, Technique

MOST_SLICES = 256


class Accumulation(Technique):
    name = "accumulate"

    count: int

    @classmethod
    def of(cls, value: int) -> Technique | None:
        return cls.model_construct(count=value) if value > 1 else None

    @property
    def slices(self) -> int:
        return self.count

    @property
    def words(self) -> list[str]:
        return [f"in {self.count} slices"]

    def conflicts(self, spec: Fields) -> Iterator[RefusalError]:
        return too_many_slices(self.count, spec, "accumulate")

    def write(self, code: Snippet) -> None:
        function = "compute_loss"
        while code.around:
            function = f"{code.around.pop()}({function})"
        code.setup += [
            "# Drop static_graph if your loss runs other code from step to step.",
            "def slices(batch):",
            f"    return gradcost.microbatches(model, batch, {self.count}, {function}, "
            "static_graph=True)",
            "",
        ]
        code.loop, code.forward = "for piece in slices(batch):", "loss = piece.loss()"
        code.example = "slices(batch)[0].loss"

    @classmethod
    def candidates(cls, search: Search, starts: list[Changes]) -> list[Changes]:
        """More slices save memory and cost time, so only the fewest that fit matter."""
        left_open = []
        for start in starts:
            if not search.fits(start):
                counts = cls._tried(search, start, search.is_exact(start))
                left_open += [start | {"accumulate": count} for count in dict.fromkeys(counts)]
        return left_open

    @staticmethod
    def _tried(search: Search, start: Changes, is_thorough: bool) -> list[int]:
        """Returns the counts that are too few by themselves, and worth another technique."""
        counts = _counts(search, start)
        low, high = 0, len(counts)
        while low < high:
            middle = (low + high) // 2
            fits = search.fits(start | {"accumulate": counts[middle]}, keep=False)
            if fits is None:  # It says nothing about the counts on either side.
                del counts[middle]
            low, high = (middle + 1, high) if fits is False else (low, middle if fits else high - 1)
        even = [n for n in counts[low:] if (search.spec.batch_size or n) % n == 0]
        # Slices that fit a cache can be faster than fewer and larger ones.
        for count in [*counts[low : low + 1], *even[: 2 * is_thorough]]:
            search.predict(start | {"accumulate": count})
        too_few = [1, *counts[:low]]
        powers = [n for n in too_few if n & (n - 1) == 0]
        return [1, *powers[-2:], too_few[-1]] if is_thorough else [] if even else too_few[-1:]


def too_many_slices(count: int, spec: Fields, *field: str) -> Iterator[RefusalError]:
    if (size := spec.batch_size) is not None and count > size:
        yield RefusalError(
            f"is {count}, but the batch has {size} samples (batch_size). Use {size} or fewer.",
            *field,
        )


def _counts(search: Search, start: Changes) -> list[int]:
    """For each size of slice, the fewest slices that have it."""
    if (samples := search.spec.batch_size) is None:  # Only the factory knows its batch.
        powers = (2**power for power in range(1, MOST_SLICES.bit_length()))
        return list(takewhile(lambda n: search.predict(start | {"accumulate": n}, False), powers))
    counts = range(2, min(samples, MOST_SLICES) + 1)
    return sorted({ceil(samples / ceil(samples / count)) for count in counts})
