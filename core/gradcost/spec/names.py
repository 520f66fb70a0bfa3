"""Match a name as it was typed to a valid one, or say which one was probably meant."""

import difflib
import reprlib
from collections.abc import Collection, Iterable, Sequence

Place = tuple[str | int, ...]

_MOST_LISTED = 40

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
            if folded(name) == folded(typed):
                return name
    raise RefusalError(f"unknown {what} {brief(typed)}. {advice(str(typed), valid)}", *place)


def refuse_unknown_keys(given: Iterable[str], valid: Collection[str], *place: str | int) -> None:
    for key in given:
        if key not in valid:
            raise RefusalError(f"unknown key. {advice(str(key), valid)}", *place, str(key))


def nearest(typed: str, valid: Collection[str], cutoff: float = 0.5) -> str | None:
    """The name of which `typed` is a slip, or the end. Merely looking alike is not enough."""
    ends = tuple(f"{joint}{typed.lower()}" for joint in "-_.")
    if len(ending := [name for name in valid if name.endswith(ends)]) == 1:
        return ending[0]
    word = folded(typed[:200])
    slips = {folded(name): name for name in valid if _is_slip(word, folded(name))}
    matches = difflib.get_close_matches(word, slips, n=1, cutoff=cutoff)
    return slips[matches[0]] if matches else None


def _is_slip(typed: str, name: str) -> bool:
    """`gpu`, `radam` and `resnet50` are each a letter from a name, and mean something else."""
    if abs(len(typed) - len(name)) > 2 or _digits(typed) != _digits(name):
        return False
    if len(name) >= 8:
        return difflib.SequenceMatcher(None, typed, name).ratio() >= 0.85
    if len(name) > 4 and typed == name[1:]:
        return True
    start = max(count for count in range(len(name) + 1) if typed[:count] == name[:count])
    rest, other = typed[start:], name[start:]
    is_swap = rest[1::-1] + rest[2:] == other
    is_wrong_letter = rest[1:] == other[1:] and len(name) > 3
    return is_swap or (start > 0 and (rest[1:] == other or rest == other[1:] or is_wrong_letter))


def _digits(name: str) -> list[str]:
    return sorted(filter(str.isdigit, name))


def advice(typed: str, valid: Collection[str]) -> str:
    if not valid:
        return "Nothing can be set here. Remove it."
    guess = nearest(typed, valid)
    if len(valid) <= _MOST_LISTED:
        return f"Did you mean {guess!r}? " * bool(guess) + f"Valid: {', '.join(valid)}."
    if guess:
        return f"The nearest is {guess!r}."
    some = difflib.get_close_matches(typed[:200], valid, n=5, cutoff=0)
    return f"Among the {len(valid):,} valid names are {', '.join(some)}."


def folded(name: str) -> str:
    return name.casefold().replace("_", "").replace("-", "").replace(" ", "")


def module_names(given: Sequence[object], field: str) -> list[object]:
    for place, name in enumerate(given):
        if isinstance(name, float):
            raise RefusalError(f"was read as the number {name}. Quote it.", field, place)
    # The children of a Sequential have numbers for names.
    return [str(name) if type(name) is int else name for name in given]
