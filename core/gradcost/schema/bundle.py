"""A commit's files as one zip, named by its SHA-256. The same files give the same bytes."""

import hashlib
import io
import zipfile
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path, PurePosixPath

from gradcost.errors import BundleError, BundleTooLargeError
from gradcost.units import format_bytes

MAX_BUNDLE_BYTES = 64 * 2**20
MAX_UNPACKED_BYTES = 512 * 2**20
MAX_FILES = 100_000

_WAY_OUT = "List the files that the model does not need under `exclude` in gradcost.toml."
_CHUNK_BYTES = 2**20
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError, ValueError)


def digest_of(bundle: bytes) -> str:
    return hashlib.sha256(bundle).hexdigest()


def pack(root: Path, files: Iterable[str]) -> bytes:
    sizes = {name: (root / name).stat().st_size for name in sorted(files)}
    largest = sorted(sizes, key=sizes.__getitem__, reverse=True)[:3]
    hint = ", ".join(f"{name} ({format_bytes(sizes[name])})" for name in largest)
    _check_unpacked(list(sizes.values()), f" Its largest files are {hint}.")
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in sizes:
            archive.writestr(
                zipfile.ZipInfo(name), (root / name).read_bytes(), zipfile.ZIP_DEFLATED
            )
    check_size(buffer.tell(), f" Its largest files are {hint}.")
    return buffer.getvalue()


def check_size(size: int, hint: str = "") -> None:
    if size > MAX_BUNDLE_BYTES:
        limit = format_bytes(MAX_BUNDLE_BYTES)
        raise BundleTooLargeError(
            f"The source bundle is over the limit of {limit}.{hint} {_WAY_OUT}"
        )


def names_in(bundle: bytes) -> list[str]:
    """Raises `BundleError` unless it could be unpacked safely."""
    try:
        with zipfile.ZipFile(io.BytesIO(bundle)) as archive:
            members = [member for member in archive.infolist() if not member.is_dir()]
    except (*_DAMAGE, IndexError, OSError) as error:
        raise BundleError(
            f"The source bundle is no zip file ({error}). Upload a zip of the source tree."
        ) from None
    _check_unpacked([member.file_size for member in members])
    for member in members:
        name = member.filename
        if any(part in ("", ".", "..") for part in name.split("/")):
            raise BundleError(
                f"The source bundle names {name[:200]!r}, which is no path inside it. Use "
                "relative paths without . or .. in them."
            )
        # Only these two stop at the size that a member declares.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise BundleError(
                f"The source bundle's {name[:200]!r} is not stored or deflated. Make the zip with "
                "the default compression and no password."
            )
    return [member.filename for member in members]


def unpack(bundle: bytes, folder: Path, tick: Callable[[], object] = lambda: None) -> list[str]:
    """Into an empty folder. Only plain files are made, so no link can lead out of it."""
    names = names_in(bundle)
    try:
        with zipfile.ZipFile(io.BytesIO(bundle)) as archive:
            for name in names:
                file = folder / PurePosixPath(name)
                file.parent.mkdir(parents=True, exist_ok=True)
                with archive.open(name) as source, file.open("xb") as target:
                    while chunk := source.read(_CHUNK_BYTES):
                        target.write(chunk)
                tick()
    except (*_DAMAGE, OSError) as error:
        raise BundleError(f"The source bundle cannot be unpacked: {error}.") from None
    return names


def _check_unpacked(sizes: list[int], hint: str = "") -> None:
    if len(sizes) > MAX_FILES or sum(sizes) > MAX_UNPACKED_BYTES:
        raise BundleTooLargeError(
            f"The source bundle has {len(sizes):,} files with {format_bytes(sum(sizes))} in all, "
            f"and the limits are {MAX_FILES:,} files and "
            f"{format_bytes(MAX_UNPACKED_BYTES)}.{hint} {_WAY_OUT}"
        )
