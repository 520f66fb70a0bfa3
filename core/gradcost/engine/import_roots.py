"""Where a model's code is imported from. A script needs this before it has imported torch."""

import importlib
import sys
from pathlib import Path

ZOO = "gradcost.engine.models.zoo"
# By the extra that installs each.
LIBRARIES = {"hf": "transformers", "timm": "timm", "torchvision": "torchvision"}


def add_root(root: Path) -> None:
    if str(root) in sys.path:
        sys.path.remove(str(root))
    sys.path.insert(0, str(root))
    importlib.invalidate_caches()
    # A checkout of a preloaded library has to win over the installed one.
    for library in LIBRARIES.values():
        own = root / library / "__init__.py"
        if own.exists() and getattr(sys.modules.get(library), "__file__", str(own)) != str(own):
            for loaded in [name for name in sys.modules if name.partition(".")[0] == library]:
                del sys.modules[loaded]
