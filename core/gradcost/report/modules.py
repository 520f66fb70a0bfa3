"""A profile as a tree of modules, each with its share of the peak and of the time."""

from collections import Counter, defaultdict

from gradcost.profile import Category, Profile, Work
from gradcost.report.totals import is_wait
from gradcost.schema.answers import ModuleTotal


def module_totals(profile: Profile) -> list[ModuleTotal]:
    """Parents before children. The roots, the model and what is outside it, sum to the whole."""
    classes = {f.module: f.name for f in reversed(profile.functions) if f.kind == "module"}
    own_seconds: dict[str | None, float] = defaultdict(float)
    own_bytes: Counter[str | None] = Counter()
    seconds: dict[str | None, float] = defaultdict(float)
    at_peak: dict[str | None, Counter[Category]] = defaultdict(Counter)
    for function in profile.functions:
        own_seconds[function.module] += 0 if is_wait(function) else function.self_seconds or 0
    for site in profile.memory.at_peak_sites:
        own_bytes[site.module] += site.bytes
        for path in _lineage(site.module):
            at_peak[path][site.category] += site.bytes
    for module in dict.fromkeys([*own_seconds, *own_bytes]):
        for path in _lineage(module):
            seconds[path] += own_seconds[module]
    work = profile.work
    return [
        ModuleTotal(
            module=path,
            parent=path.rpartition(".")[0] if path else None,
            class_name=classes.get(path) if path is not None else None,
            at_peak_bytes=at_peak[path].total(),
            self_at_peak_bytes=own_bytes[path],
            seconds=None if work else total,
            self_seconds=None if work else own_seconds[path],
            self_flops=None if work is None else _own_flops(work, path),
            at_peak=dict(at_peak[path].most_common()),
        )
        for path, total in seconds.items()
    ]


def _own_flops(work: Work, path: str | None) -> int:
    by_module = work.flops_by_module
    return work.flops - sum(by_module.values()) if path is None else by_module.get(path, 0)


def _lineage(module: str | None) -> list[str | None]:
    """From the root down. It includes containers such as a ModuleList, which are never called."""
    if not module:
        return [module]
    parts = module.split(".")
    return list(dict.fromkeys(".".join(parts[:count]) for count in range(len(parts) + 1)))
