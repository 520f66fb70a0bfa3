"""`gradcost.microbatches` beside the usual recipe, which divides each loss by the count of slices.

python -m benchmarks.microbatches
"""

import statistics
import time
from functools import partial

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import gradcost

SLICES, ROUNDS, VOCABULARY = 4, 7, 4096
# Layers, width, and the length of the longest sample.
SIZES = [(8, 512, 256), (32, 32, 32)]


def padded(length):
    tokens = torch.randint(VOCABULARY, (8, length))
    mask = torch.arange(length) < torch.linspace(length, length // 8, 8)[:, None]
    labels = tokens.masked_fill(~mask, -100)
    return {"input_ids": tokens, "attention_mask": mask.long(), "labels": labels}


def by_hand(model, batch):
    for tensors in zip(*(tensor.chunk(SLICES) for tensor in batch.values()), strict=True):
        (model(**dict(zip(batch, tensors, strict=True))).loss / SLICES).backward()


def weighted(model, batch, static_graph):
    for piece in gradcost.microbatches(model, batch, SLICES, static_graph=static_graph):
        piece.loss().backward()


WAYS = {
    "by hand": by_hand,
    "microbatches": partial(weighted, static_graph=False),
    "with static_graph": partial(weighted, static_graph=True),
}


def gradient_of(way, model, batch):
    model.zero_grad()
    way(model, batch)
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def seconds_of(way, model, batch):
    model.zero_grad()
    start = time.process_time()
    way(model, batch)
    return time.process_time() - start


def main():
    torch.set_num_threads(1)
    for layers, width, length in SIZES:
        torch.manual_seed(0)
        sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": 3 * width}
        config = AutoConfig.for_model(
            "llama", **sizes, num_attention_heads=4, vocab_size=VOCABULARY, use_cache=False
        )
        model, batch = AutoModelForCausalLM.from_config(config), padded(length)
        whole = gradient_of(lambda model, batch: model(**batch).loss.backward(), model, batch)
        errors = [(gradient_of(way, model, batch) - whole).norm() for way in WAYS.values()]
        rounds = [[seconds_of(way, model, batch) for way in WAYS.values()] for _ in range(ROUNDS)]
        print(f"Llama, {layers} layers of {width}, 8×{length}: {min(r[0] for r in rounds):.2f} s")
        for index, name in enumerate(WAYS):
            ratio = statistics.median(own[index] / own[0] for own in rounds)
            print(f"  {name}: {ratio:.2f}×, gradients off by {errors[index] / whole.norm():.1e}")


if __name__ == "__main__":
    main()
