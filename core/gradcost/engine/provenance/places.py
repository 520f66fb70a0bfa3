"""Tell whose a file or a module is."""

import sys
from pathlib import Path

from gradcost.engine.import_roots import ZOO
from gradcost.schema.checkout import Checkout


def is_zoo(name: str) -> bool:
    return f"{name}.".startswith(f"{ZOO}.")


def is_engine(name: str) -> bool:
    """The zoo is model code. The rest of gradcost measures, and is the same for both sides."""
    own = ("gradcost", "__main__", "__mp_main__", "sitecustomize")
    return name.partition(".")[0] in own and not is_zoo(name)


def within(root: Path | None, path: Path) -> Path | None:
    """The path from the root. A virtual environment inside a checkout is no part of it."""
    path = path.resolve()
    if root is None or not path.is_relative_to(root):
        return None
    inner = path.relative_to(root)
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(inner.parts)
    is_python = any(
        Path(prefix).resolve() in path.parents[: len(inner.parts) - 1]
        for prefix in (sys.prefix, sys.base_prefix)
    )
    return None if is_installed or is_python else inner


def counterpart(checkout: Checkout, path: Path) -> Path | None:
    """For a path in the other checkout, the same one in this."""
    inner = within(checkout.other, path)
    return None if inner is None or within(checkout.root, path) else checkout.root / inner
