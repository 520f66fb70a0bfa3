"""Read a file that the user named, which may be anything."""

from pathlib import Path

from gradcost.errors import SettingError

# JSON that is indented, or in UTF-16, is many times as large as what gradcost wrote.
_MAX_MEBIBYTES = 512


def read_limited(file: Path, what: str) -> bytes:
    """`what` says in errors what the file should hold, such as `profile`."""
    most_bytes = _MAX_MEBIBYTES * 2**20
    try:
        with file.open("rb") as opened:
            content = opened.read(most_bytes + 1)
    except OSError as error:
        raise SettingError(f"Cannot read the {what} {file}: {error.strerror}.") from None
    if len(content) > most_bytes:
        raise SettingError(
            f"{file} is too large for a {what}: it has over {_MAX_MEBIBYTES} MiB. Check the path."
        )
    return content
