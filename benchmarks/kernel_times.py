"""bfloat16 kernels on a GPU, against their predicted times.

    python -m benchmarks.kernel_times TIMES.json [--gpu NAME]

If TIMES.json does not exist, the kernels are timed on this machine's GPU and saved there.
"""

import argparse
import json
import random
from collections import defaultdict
from math import prod
from pathlib import Path
from statistics import mean, median

import torch
from torch.nn import functional

from gradcost.engine.ops.gpu_seconds import FITTED, kernel_seconds
from gradcost.engine.ops.gpu_work import Kernel
from gradcost.spec.cards import CARDS

# Each with the tensors that it reads and writes.
BY_ELEMENTS = {
    "add": (lambda x, y: x + y, 3),
    "gelu": (lambda x, _: functional.gelu(x), 2),
    "_softmax": (lambda x, _: x.softmax(-1), 2),
    "native_layer_norm": (lambda x, _: functional.layer_norm(x, x.shape[-1:]), 2),
}
_WIDTHS = (256, 512, 768, 1024, 2048, 3072, 4096, 8192, 14336)
_LAUNCHES = 10


def cases():
    chance = random.Random(0)
    for _ in range(100):
        yield "mm", [2 ** chance.randint(8, 15), chance.choice(_WIDTHS), chance.choice(_WIDTHS)]
    for _ in range(20):
        rows, columns = 2 ** chance.randint(10, 13), chance.choice((30522, 50257))
        yield "unaligned mm", [rows, columns, chance.choice(_WIDTHS[1:5])]
    for _ in range(30):
        sizes = [chance.choice(own) for own in ((2, 8), (12, 32), (512, 1024, 4096), (64, 128))]
        yield "attention", sizes
    for name in BY_ELEMENTS:
        for _ in range(20):
            yield name, [2 ** chance.randint(10, 16), chance.choice(_WIDTHS)]


def launcher(name, shape):
    def made(*sizes):
        return torch.randn(sizes, device="cuda", dtype=torch.bfloat16)

    if name.endswith("mm"):
        left, right = made(shape[0], shape[2]), made(shape[1], shape[2])
        return lambda: left @ right.T
    tensors = [made(*shape) for _ in range(3)]
    if name == "attention":
        return lambda: functional.scaled_dot_product_attention(*tensors, is_causal=True)
    return lambda: BY_ELEMENTS[name][0](*tensors[:2])


def seconds_of(launch):
    """In a CUDA graph, so that the host's time to launch a kernel is left out."""
    launch()
    graph, start, end = torch.cuda.CUDAGraph(), *(torch.cuda.Event(True) for _ in range(2))
    with torch.cuda.graph(graph):
        for _ in range(_LAUNCHES):
            launch()
    samples = []
    for _ in range(5):
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        samples.append(start.elapsed_time(end) / 1000 / _LAUNCHES)
    return median(samples)


def kernel_of(name, shape):
    size = prod(shape)
    if name.endswith("mm"):
        moved_bytes = 2 * sum(size // side for side in shape)
        return Kernel("mm", moved_bytes, 0, 2 * size, "bf16", (1, *shape), name != "mm")
    if name == "attention":
        return Kernel(name, 8 * size, size, 2 * size * shape[2], "bf16")
    return Kernel(name, 2 * size * BY_ELEMENTS[name][1], size)


def errors_of(rows, card):
    errors = defaultdict(list)
    for name, shape, seconds in rows:
        predicted = FITTED.least_seconds + kernel_seconds(kernel_of(name, shape), card)
        errors[name].append(predicted / seconds - 1)
    return errors


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("times", type=Path)
    parser.add_argument("--gpu", default="h100-80gb", choices=CARDS)
    options = parser.parse_args()
    if not options.times.exists():
        rows = [[*case, float(f"{seconds_of(launcher(*case)):.4g}")] for case in cases()]
        options.times.write_text(json.dumps(rows))
    print("| Kernel | Shapes | Mean error | Median, with its sign |\n|---|--:|--:|--:|")
    for name, own in errors_of(json.loads(options.times.read_text()), CARDS[options.gpu]).items():
        print(f"| {name} | {len(own)} | {mean(map(abs, own)):.0%} | {median(own):+.0%} |")


if __name__ == "__main__":
    main()
