"""Find the models, optimizers and inputs of a step that gradcost did not write, and name them."""

import re
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from weakref import WeakKeyDictionary, ref

import torch
from torch import nn

from gradcost.engine.measure.collector import instances_of
from gradcost.engine.measure.leaks.reach import Reach
from gradcost.engine.measure.leaks.roots import Named, module_variables
from gradcost.engine.measure.recorder import private
from gradcost.engine.measure.recorder.owners import Claim, Owners
from gradcost.engine.measure.recorder.storages import storages_of
from gradcost.engine.models.workload import tensors_in
from gradcost.system.printable import printable

# A wrapper and the model inside it have one path, so that wrapping renames nothing.
_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)


class LoopOwners(Owners):
    """Each path begins with its model's name. If one model is used, profiles leave that out."""

    is_of_loop = communicates = True

    def __init__(
        self,
        variables: Callable[[], list[Named]],
        given: Mapping[str, nn.Module] | None = None,
        only_used: bool = False,
    ) -> None:
        """With `only_used`, a model that is neither called nor trained owns nothing."""
        super().__init__()
        self.has_model = True
        self._variables, self._only_used = variables, only_used
        self._given = dict(given or {})
        # By id: the modules that the loop called, and those whose parameters it trained.
        self._used: dict[int, ref[nn.Module]] = {}
        self._sole_name: str | None = None
        self._inner: WeakKeyDictionary[torch.optim.Optimizer, bool] = WeakKeyDictionary()
        self._has_trainer: bool | None = None

    def variables(self) -> list[Named]:
        return [*self._given.items(), *self._variables()]

    def add_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        if optimizer not in self.optimizers:
            self.optimizers.add(optimizer)
            owned = {id(parameter) for parameter, _ in self._owned(private.parameters_of)}
            # An inner loop may make a new optimizer in every step.
            if not (self._has_trainer or _parameters_of(optimizer).keys() <= owned):
                self.find_models()
            self._choose_sole()

    def meet(self, module: nn.Module, frame: FrameType, device: torch.device) -> dict[int, Claim]:
        with private.without_torch_function():
            known = self._used.get(id(module))
            if (known is None or known() is not module) and _has_weights(module):
                self._used[id(module)] = ref(module)
                if not self.knows(module):
                    self.find_models()
                self._choose_sole()
            given = tensors_in(private.arguments_of_module(frame))
            if not self.input_bytes and id(module) in self._used and torch.is_grad_enabled():
                self.input_bytes = sum(t.numel() * t.element_size() for t in given)
            return {
                storage.address: ("inputs", None, storage.bytes)
                for tensor in given
                if not tensor.requires_grad
                for storage in storages_of(tensor)
                if storage.device == device
            }

    def is_inner(self, optimizer: torch.optim.Optimizer) -> bool:
        """Whether it optimizes an input or the like, while another trains the model."""
        if optimizer not in self._inner:
            owned = {id(parameter) for parameter, _ in self._owned(private.parameters_of)}
            is_loose = owned.isdisjoint(_parameters_of(optimizer))
            if is_loose and self._has_trainer is None:
                others = instances_of(torch.optim.Optimizer)
                self._has_trainer = any(owned & _parameters_of(o).keys() for o in others)
            self._inner[optimizer] = is_loose and bool(self._has_trainer)
        return self._inner[optimizer]

    def idle_optimizers(self) -> list[str]:
        """The classes of those with parameters that no update has touched."""
        trained = self._trained().keys()
        every = instances_of(torch.optim.Optimizer)
        return [type(o).__name__ for o in every if _parameters_of(o).keys() - trained]

    def shown(self, path: str | None) -> str | None:
        name, _, inner = (path or "").partition(".")
        return inner if name == self._sole_name else path

    def find_models(self) -> None:
        with private.without_torch_function():
            reached = Reach([*self.variables(), *module_variables([])]).modules
            # The compiler's graphs refer to a model's weights too.
            alive = [m for m in instances_of(nn.Module) if not isinstance(m, torch.fx.GraphModule)]
            used = [module for known in self._used.values() if (module := known()) is not None]
            modules = {
                id(m): m
                for m in (*self._given.values(), *used, *(m for m, _ in reached.values()), *alive)
            }
            inner = {id(c) for m in modules.values() for c in private.children_of(m).values()}
            inner -= set(map(id, self._given.values()))
            roots = [module for key, module in modules.items() if key not in inner]
            trained = self._trained()
            ranked = [
                (not self._is_used(root, trained), root) for root in roots if _has_weights(root)
            ]
            earlier = {
                id(m): path
                for _, root in ranked
                for m in _unwrapped(root)
                if (path := self.path(m))
            }
            self._modules, names = {}, set[str]()
            for is_unused, root in sorted(ranked, key=lambda pair: pair[0]):
                if not (is_unused and self._only_used):
                    self._add_model(root, self._name(root, reached, names, earlier))
            self._choose_sole()

    def _name(
        self,
        root: nn.Module,
        reached: Mapping[int, tuple[nn.Module, str]],
        taken: set[str],
        earlier: Mapping[int, str],
    ) -> str:
        given = next((name for name, module in self._given.items() if module is root), None)
        *_, inner = _unwrapped(root)
        path = next((reached[id(m)][1] for m in _unwrapped(root) if id(m) in reached), "")
        # Its variable may be gone, as when the script has ended.
        path = next(
            (
                earlier[id(m)]
                for m in _unwrapped(root)
                if id(m) in earlier and "." not in earlier[id(m)]
            ),
            path,
        )
        last = re.findall(r"[^\W\d]\w*", path)[-1:]
        stem = printable(given or (last or [type(inner).__name__])[0]).replace(".", "_")
        names = (stem if number == 1 else f"{stem}_{number}" for number in range(1, len(taken) + 2))
        taken.add(name := next(name for name in names if name not in taken))
        return name

    def _add_model(self, module: nn.Module, path: str) -> None:
        if not self.knows(module):
            self._modules[id(module)] = ref(module), path
            for name, child in private.children_of(module).items():
                if child is not None:
                    self._add_model(
                        child, path if _wraps(module, name) else f"{path}.{printable(name)}"
                    )

    def _choose_sole(self) -> None:
        trained = self._trained()
        paths = [
            self.path(module) for known in self._used.values() if (module := known()) is not None
        ]
        paths += [path for p, path in self._owned(private.parameters_of) if id(p) in trained]
        names = {path.partition(".")[0] for path in paths if path}
        self._sole_name = names.pop() if len(names) == 1 and not self._given else None

    def _is_used(self, root: nn.Module, trained: Mapping[int, torch.Tensor]) -> bool:
        return any(
            id(module) in self._used
            or not trained.keys().isdisjoint(map(id, private.parameters_of(module).values()))
            for module in root.modules()
        )

    def _trained(self) -> dict[int, torch.Tensor]:
        return {key: p for own in self.optimizers for key, p in _parameters_of(own).items()}

    def _parameters(self) -> Iterator[tuple[torch.Tensor, str | None]]:
        """An optimizer may train a tensor that is in no module."""
        yield from super()._parameters()
        yield from ((parameter, None) for parameter in self._trained().values())


def _parameters_of(optimizer: torch.optim.Optimizer) -> dict[int, torch.Tensor]:
    """By id. A wrapper that never set itself up as an optimizer has none."""
    groups = vars(optimizer).get("param_groups", ())
    return {id(parameter): parameter for group in groups for parameter in group["params"]}


def _wraps(module: nn.Module, name: str) -> bool:
    return name in private.WRAPPED or (name == "module" and isinstance(module, _PARALLEL))


def _unwrapped(module: nn.Module) -> Iterator[nn.Module]:
    """It, and each that it wraps."""
    yield module
    for name, child in private.children_of(module).items():
        if child is not None and _wraps(module, name):
            yield from _unwrapped(child)


def _has_weights(module: nn.Module) -> bool:
    return private.is_initialised(module) and any(not p.is_meta for p in module.parameters())
