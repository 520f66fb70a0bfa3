"""The `GRADCOST_*` environment variables, and their defaults."""

import math
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self, TypeVar
from urllib.parse import quote

from gradcost.errors import SettingError
from gradcost.units import parse_size

DEFAULT_PORT = 8000
DEFAULT_URL = f"http://127.0.0.1:{DEFAULT_PORT}"
DEFAULT_DATA = "~/.local/share/gradcost"
EMBEDDED_BROKER_FILE = "wakeups.db"

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What the API and the workers of one deployment are started with."""

    database_url: str
    broker_url: str
    broker_prefix: str
    lease_seconds: float
    time_limit_seconds: float
    memory_limit_bytes: int | None
    # For each token. None leaves it to the API, and 0 is no limit.
    max_queued: int | None = None
    requests_per_minute: int | None = None
    logs_json: bool = False

    @property
    def sweep_seconds(self) -> float:
        """How often lapsed leases and missed wake-ups are looked for."""
        return self.lease_seconds / 6

    @classmethod
    def from_environment(cls) -> Self:
        data = (_read("DATA", Path) or _default_data()).expanduser().absolute()
        folder = quote(str(data))
        return cls(
            database_url=_read("DATABASE_URL", str) or f"sqlite:///{folder}/gradcost.db",
            broker_url=_read("BROKER_URL", str)
            or f"sqla+sqlite:///{folder}/{EMBEDDED_BROKER_FILE}",
            broker_prefix=_read("BROKER_PREFIX", str) or "gradcost:",
            lease_seconds=_read("LEASE_SECONDS", _seconds) or 30.0,
            time_limit_seconds=_read("TIME_LIMIT_SECONDS", _seconds) or 3600.0,
            memory_limit_bytes=memory_limit_bytes(),
            max_queued=_read("MAX_QUEUED", _count),
            requests_per_minute=_read("REQUESTS_PER_MINUTE", _count),
            logs_json=_read("LOG_FORMAT", _log_format) == "json",
        )


def memory_limit_bytes() -> int | None:
    return _read("MEMORY_LIMIT", parse_size)


def service_url() -> str:
    return _read("URL", str) or DEFAULT_URL


def service_token() -> str | None:
    return _read("TOKEN", str)


def _default_data() -> Path:
    home = os.environ.get("XDG_DATA_HOME")
    return Path(home, "gradcost") if home else Path(DEFAULT_DATA)


def _seconds(text: str) -> float:
    with suppress(ValueError):
        if 0 < (seconds := float(text)) < math.inf:
            return seconds
    raise ValueError("Give a positive number of seconds, without a unit.")


def _count(text: str) -> int:
    if not (text.isascii() and text.isdigit()):
        raise ValueError("Give a whole number, or 0 for no limit.")
    return int(text)


def _log_format(text: str) -> str:
    if text.lower() not in ("text", "json"):
        raise ValueError("Use text or json.")
    return text.lower()


def _read(name: str, parse: Callable[[str], T]) -> T | None:
    text = os.environ.get(f"GRADCOST_{name}", "").strip()
    try:
        return parse(text) if text else None
    except ValueError as error:
        raise SettingError(f"GRADCOST_{name} is {text!r}: {error}") from None
