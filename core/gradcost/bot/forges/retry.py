"""Decide which failures pass with time, and wait for them within one budget."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from itertools import count
from typing import TypeVar

import httpx

from gradcost.bot.forges.errors import ForgeError

_ATTEMPTS = 5
# GitHub asks for at least a minute when a limit names no time.
_UNNAMED_LIMIT_SECONDS = 60.0

Result = TypeVar("Result")


class TransientError(Exception):
    """A failure that may be gone later. Without `wait_seconds` the pauses double."""

    def __init__(self, cause: str, wait_seconds: float | None = None) -> None:
        super().__init__(cause)
        self.wait_seconds = wait_seconds


class Retries:
    def __init__(self, budget_seconds: float, sleep: Callable[[float], None]) -> None:
        self._left_seconds = budget_seconds
        self._sleep = sleep

    def retry(self, action: Callable[[], Result]) -> Result:
        attempts = count(1)
        while True:
            try:
                return action()
            except TransientError as error:
                self._wait(error, next(attempts))

    def _wait(self, error: TransientError, attempt: int) -> None:
        seconds = error.wait_seconds or 2.0 ** (attempt - 1)
        if attempt == _ATTEMPTS:
            raise ForgeError(f"{error}, {attempt} times over. Run the job again later.") from None
        if seconds > self._left_seconds:
            raise ForgeError(
                f"{error}. The next try would be in {seconds:.0f} s, but gradcost waits only "
                f"{self._left_seconds:.0f} s more. Run the job again later."
            ) from None
        self._left_seconds -= seconds
        self._sleep(seconds)


def limit_seconds(reply: httpx.Response) -> float | None:
    """How long a rate limit lasts, or None if the reply is no rate limit."""
    if reply.status_code not in (403, 429):
        return None
    if (named := retry_after_seconds(reply)) is not None:
        return named
    for prefix in ("x-ratelimit", "ratelimit"):
        # Every reply has a reset time, even a 403 for want of a permission.
        remaining = reply.headers.get(f"{prefix}-remaining")
        if remaining == "0" or (remaining is None and reply.status_code == 429):
            reset = _moment(reply.headers.get(f"{prefix}-reset"))
            if reset is not None:
                return max(reset - _now(reply), 0.0) + 1.0
    spent = reply.headers.get("x-ratelimit-remaining") == "0"
    if spent or reply.status_code == 429 or "rate limit" in reply.text.lower():
        return _UNNAMED_LIMIT_SECONDS
    return None


def retry_after_seconds(reply: httpx.Response) -> float | None:
    value = reply.headers.get("retry-after", "")
    if (seconds := _finite(value)) is not None:
        return max(seconds, 1.0)
    moment = _moment(value)
    return None if moment is None else max(moment - _now(reply), 1.0)


def _now(reply: httpx.Response) -> float:
    # A reset time is on the server's clock, and a runner's may be off.
    return _moment(reply.headers.get("date")) or time.time()


def _moment(value: str | None) -> float | None:
    """Seconds since the epoch, from those or from an HTTP date."""
    with suppress(ValueError):
        return parsedate_to_datetime(value or "").timestamp()
    return _finite(value or "")


def _finite(value: str) -> float | None:
    with suppress(ValueError):
        return float(value) if math.isfinite(float(value)) else None
    return None
