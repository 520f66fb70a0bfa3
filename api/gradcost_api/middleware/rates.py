"""Limit how often someone asks: a minute's worth at once, and from then on at the rate."""

_MOST_REMEMBERED = 10_000


class Buckets:
    def __init__(self) -> None:
        # When each one's bucket will be full again.
        self._full_at: dict[str, float] = {}

    def take(self, who: str, per_minute: int, now: float) -> float:
        """0 if the request may go ahead, or else the seconds until one may."""
        full_at = max(self._full_at.get(who, now), now) + 60 / per_minute
        if (early := full_at - now - 60) > 1e-6:
            return early
        self._full_at.pop(who, None)
        self._full_at[who] = full_at
        if len(self._full_at) > _MOST_REMEMBERED:
            del self._full_at[next(iter(self._full_at))]
        return 0
