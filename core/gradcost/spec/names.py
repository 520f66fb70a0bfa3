"""Match a name as it was typed to a valid one, or say which one was probably meant."""

import difflib
import reprlib
from collections.abc import Collection, Iterable, Sequence

Place = tuple[str | int, ...]

_MOST_LISTED = 16

_brief = reprlib.Repr()
_brief.maxstring = 80
_brief.maxlevel = 2
brief = _brief.repr


class RefusalError(ValueError):
    """A fault at `place`, counted from the value that is being validated."""

    def __init__(self, message: str, *place: str | int) -> None:
        super().__init__(message)
        self.place: Place = place


def dotted(place: Place) -> str:
    parts = (f"[{part}]" if isinstance(part, int) else f".{part[:80]}" for part in place)
    return "".join(parts).removeprefix(".") or "spec"


def spelled(typed: object, valid: Collection[str], what: str, *place: str | int) -> str:
    """The valid name that `typed` spells, whatever its letter case, hyphens and underscores."""
    if isinstance(typed, str):
        if typed in valid:
            return typed
        for name in valid:
            if _folded(name) == _folded(typed):
                return name
    raise RefusalError(f"unknown {what} {brief(typed)}. {advice(str(typed), valid)}", *place)


def refuse_unknown_keys(given: Iterable[str], valid: Collection[str], *place: str | int) -> None:
    for key in given:
        if key not in valid:
            raise RefusalError(f"unknown key. {advice(str(key), valid)}", *place, str(key))


def nearest(typed: str, valid: Collection[str], cutoff: float = 0.5) -> str | None:
    folded = {_folded(name): name for name in valid}
    # `fp16` is one letter from `fp64`, but means `amp-fp16`.
    ending = [name for name in valid if name.endswith(f"-{typed.lower()}")]
    if len(ending) == 1:
        return ending[0]
    matches = difflib.get_close_matches(_folded(typed[:200]), folded, n=1, cutoff=cutoff)
    return folded[matches[0]] if matches else None


def advice(typed: str, valid: Collection[str]) -> str:
    if not valid:
        return "None is taken here."
    if len(valid) > _MOST_LISTED:
        return f"The nearest is {nearest(typed, valid, cutoff=0)!r}."
    guess = nearest(typed, valid)
    listing = f"Valid: {', '.join(valid)}."
    return f"Did you mean {guess!r}? {listing}" if guess else listing


def _folded(name: str) -> str:
    return name.casefold().replace("_", "").replace("-", "").replace(" ", "")


def module_names(given: Sequence[object], field: str) -> list[object]:
    for place, name in enumerate(given):
        if isinstance(name, float):
            raise RefusalError(f"was read as the number {name}. Quote it.", field, place)
    # The children of a Sequential have numbers for names.
    return [str(name) if type(name) is int else name for name in given]
