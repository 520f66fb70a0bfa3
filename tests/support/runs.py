"""Profiles of made-up runs, whose steps differ as those of real models do."""

import random
from dataclasses import dataclass, replace
from pathlib import Path

from gradcost.bot.config import Gate
from gradcost.bot.gate import Measured, judged
from gradcost.profile import Profile, Site

MB = 10**6
# The steps that are recorded where they differ. The others are timed.
SCRIPT = [step for step in range(2, 31) if step < 13 or step % 5 not in (3, 4)]
JOB = [2, 3, *range(9, 21)]


@dataclass(frozen=True, kw_only=True)
class Model:
    """A stack of layers under Adam, in which a layer gets its state when it first runs."""

    layers: int = 12
    keep: float = 1.0
    # From a generator and the step, to a share of the usual length.
    length: object = lambda generator, step: 1
    weight_bytes: int = MB
    activation_bytes: int = 4 * MB
    moments: int = 2
    # The last step's output, which a script's variable still holds.
    output_bytes: int = 0
    leak_bytes: int = 0
    leak_share: float = 1.0
    evaluation_bytes: int = 0
    period: int = 10

    def but(self, **changes):
        return replace(self, **changes)


def run(profile, model, seed, recorded=SCRIPT):
    generator, known = random.Random(seed), set()
    weights, state = model.layers * model.weight_bytes, model.moments * model.weight_bytes
    peaks, states, residents, leaked, output = {}, {}, [weights], [0], 0
    for step in range(1, recorded[-1] + 1):
        ran = {layer for layer in range(model.layers) if generator.random() < model.keep}
        length, is_kept = model.length(generator, step), generator.random() < model.leak_share
        known |= ran
        own = len(ran) * (int(length * model.activation_bytes) + model.weight_bytes)
        if step % model.period == 0:
            own = max(own, model.evaluation_bytes)
        held = weights + len(known) * state
        peaks[step], states[step] = held + leaked[-1] + output + own, sorted(known)
        leaked.append(leaked[-1] + int(length * model.leak_bytes) * is_kept)
        output = int(length * model.output_bytes)
        # A script's step ends before its gradients are cleared.
        gradients = len(ran) * model.weight_bytes * (recorded is not JOB)
        residents.append(held + leaked[-1] + output + gradients)
    top = max(recorded, key=peaks.get)
    sites = [site(state, category="optimizer", module=f"layers.{n}") for n in states[top]]
    return with_memory(
        profile,
        peak_bytes=peaks[top],
        peak_samples_bytes=[peaks[step] for step in recorded],
        resident_samples_bytes=[residents[step] for step in (0, 1, *recorded)],
        at_peak={"parameters": weights, "optimizer": state * len(sites)},
        at_peak_sites=sites,
        leak_bytes_per_step=(leaked[-1] - leaked[1]) // (recorded[-1] - 1),
    )


def site(size, source=None, holder=None, category="activations", module=None):
    return Site(
        category=category, module=module, source=source, function=None, bytes=size, holder=holder
    )


def with_memory(profile, **figures):
    memory = profile.memory.model_copy(update=figures)
    return profile.model_copy(update={"memory": memory, "functions": []})


def result_of(base, head, **gate):
    return judged("net", "net.yaml", Measured(base), Measured(head), Gate(**gate))


def uniform(generator, step):
    return generator.uniform(0.125, 1)


def long_tailed(generator, step):
    return generator.lognormvariate(0, 0.5)


def padded(generator, step):
    """To the longest of eight samples, and cut off at a limit."""
    return min(max(long_tailed(generator, step) for _ in range(8)) / 2, 2)


def bucketed(generator, step):
    return -(-padded(generator, step) // 0.25) / 4


RANDOM = {
    "depth 0.95": Model(keep=0.95),
    "depth 0.8": Model(keep=0.8),
    "depth 0.5": Model(keep=0.5, layers=24),
    "depth 0.5 of four layers": Model(keep=0.5, layers=4),
    "depth, with little but state": Model(keep=0.5, layers=24, activation_bytes=1000),
    "rare layers": Model(keep=0.125, layers=32, activation_bytes=MB),
    "uniform lengths": Model(length=uniform, output_bytes=4 * MB),
    "long-tailed lengths": Model(length=long_tailed),
    "squared lengths": Model(length=lambda generator, step: long_tailed(generator, step) ** 2),
    "padded lengths": Model(length=padded, output_bytes=4 * MB),
    "lengths in buckets": Model(length=bucketed),
    "depth and lengths": Model(keep=0.8, length=padded, output_bytes=4 * MB),
    "depth and an evaluation": Model(keep=0.8, evaluation_bytes=150 * MB),
    "lengths and an evaluation": Model(
        length=uniform, output_bytes=8 * MB, evaluation_bytes=150 * MB
    ),
    "a leak of random size": Model(length=uniform, leak_bytes=MB),
    "a long-tailed leak": Model(length=long_tailed, activation_bytes=0, leak_bytes=MB),
    "a leak in random steps": Model(leak_bytes=MB, leak_share=0.3),
}


def _print_rates(profile, pairs=2000):
    def rate(base, head, outcomes, recorded, count):
        sides = (
            (run(profile, base, 2 * n, recorded), run(profile, head, 2 * n + 1, recorded))
            for n in range(count)
        )
        return f"{sum(result_of(*own).outcome in outcomes for own in sides) / count:.1%}"

    print("Of a script, then of a job: false verdicts, amsgrad caught, a doubled batch caught")
    for name, model in RANDOM.items():
        doubled = model.but(
            activation_bytes=2 * model.activation_bytes, output_bytes=2 * model.output_bytes
        )
        cells = []
        for recorded in (SCRIPT, JOB):
            cells.append(rate(model, model, ("regressed", "improved"), recorded, pairs))
            for worse in (model.but(moments=3), doubled):
                cells.append(rate(model, worse, ("regressed",), recorded, pairs // 10))
        print(f"{name:30}", *(f"{cell:>7}" for cell in cells), flush=True)


if __name__ == "__main__":
    stored = Path(__file__).parents[1] / "store/schema_0001/profile.json"
    _print_rates(Profile.model_validate_json(stored.read_text()))
