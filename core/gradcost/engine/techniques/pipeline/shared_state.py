"""Give a stage some of a model's parameters and buffers, under the names that they have there.

The stage looks into the model's own dicts, so `to` and `load_state_dict` on either reach both.
"""

from collections.abc import Iterable, Iterator, MutableMapping
from typing import Any

from torch import nn

from gradcost.engine.techniques.pipeline import private
from gradcost.engine.techniques.pipeline.state import State


class _Subset(MutableMapping[str, Any]):
    def __init__(self, whole: dict[str, Any]) -> None:
        self.whole = whole
        self.shown: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        if key not in self.shown:
            raise KeyError(key)
        return self.whole[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self.whole[key] = value
        self.shown.add(key)

    def __delitem__(self, key: str) -> None:
        self.shown.remove(key)

    def __iter__(self) -> Iterator[str]:
        return iter([key for key in self.whole if key in self.shown])

    def __len__(self) -> int:
        return len(self.shown)


def share_state(root: nn.Module, state: State, names: Iterable[str]) -> None:
    wanted = set(names)
    for name, slots in state.slots.items():
        for path, holder, key in slots if name in wanted else ():
            original = state.model.get_submodule(path)
            for kind in private.TABLES:
                if holder is vars(original)[kind]:
                    own = vars(_submodule(root, path))
                    own[kind] = own[kind] if isinstance(own[kind], _Subset) else _Subset(holder)
                    own[kind].shown.add(key)
                    own[private.UNSAVED_BUFFERS] = vars(original)[private.UNSAVED_BUFFERS]


def _submodule(root: nn.Module, path: str) -> nn.Module:
    """Empty modules are added on the way to it."""
    module = root
    for name in filter(None, path.split(".")):
        child = private.children_of(module).get(name) or nn.Module()
        private.children_of(module)[name] = child
        module = child
    return module
