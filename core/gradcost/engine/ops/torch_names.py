"""Say which torch releases work when the installed one lacks a private name.

Catching the AttributeError where a name is used would not do. Many names are used inside torch's
hooks or the user's own code, where an error is wrapped, blamed on the model, or swallowed. So each
`private.py` lists its names, and they are looked up as that file loads. A name in a part of torch
that is slow to import, or that some builds leave out, is looked up when that part is first needed.

This module does not import torch, so that a process without torch can name the releases too.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

from gradcost.errors import UnsupportedTorchError

OLDEST, NEWEST = (2, 11), (2, 14)
RELEASES = "{}.{} to {}.{}".format(*OLDEST, *NEWEST)
REQUIREMENT = "torch>={}.{},<{}.{}".format(*OLDEST, NEWEST[0], NEWEST[1] + 1)


def require(owner: object, names: str) -> None:
    """`owner` is a dotted path, or an object if only instances have the names. Spaces part them."""
    if isinstance(owner, str):
        path, owner = owner, _resolved(owner)
    else:
        path = f"{type(owner).__module__}.{type(owner).__qualname__}"
    for name in names.split():
        if not hasattr(owner, name):
            raise _lacking(f"{path}.{name}")


@contextmanager
def imports_checked() -> Iterator[None]:
    """For `import` statements, which name what they need by themselves."""
    try:
        yield
    except ImportError as error:
        if not (error.name or "").startswith("torch."):
            raise
        member = re.match(r"cannot import name '(\w+)'", str(error))
        raise _lacking(f"{error.name}.{member[1]}" if member else str(error.name)) from None


def _resolved(path: str) -> object:
    parent, _, name = path.rpartition(".")
    if parent and (found := getattr(_resolved(parent), name, None)) is not None:
        return found
    with imports_checked():
        return import_module(path)


def _lacking(name: str) -> UnsupportedTorchError:
    installed = import_module("torch").__version__
    return UnsupportedTorchError(
        f"The installed torch {installed} has no {name}, a private name that gradcost needs. "
        f"gradcost works with the official builds of torch {RELEASES}. To get one, run: "
        f'pip install "{REQUIREMENT}"'
    )
