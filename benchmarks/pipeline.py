"""Pipelines beside torchgpipe and torch's own: python -m benchmarks.pipeline [SECTION]...

    pip install --no-deps torchgpipe

The sections are gradients, speed, balance and memory. The functions that start with `_` run on
each rank.
"""

import statistics
import sys
import time
import warnings
from contextlib import closing
from functools import partial

import torch
from torch import distributed
from torch.distributed import pipelining

import gradcost
from benchmarks import workloads, yardstick
from benchmarks.ranks import Ranks
from gradcost.engine.models import Workload
from gradcost.engine.models.workload import mapped
from gradcost.engine.models.zoo import FACTORIES

SCHEDULES = ("gpipe", "1f1b", "interleaved", "zero-bubble")
HOST = torch.device("cpu")


def built(name, **args):
    if name in FACTORIES:
        return workloads.built(name, **args)
    torch.manual_seed(0)
    import transformers

    sizes = {"num_hidden_layers": 4, "num_attention_heads": 4, "vocab_size": 256}
    sizes |= {"hidden_size": 64, "intermediate_size": 128}
    if name == "llama":
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
    else:
        rates = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        model = transformers.BertForMaskedLM(transformers.BertConfig(**sizes, **rates))
    tokens = torch.randint(256, (8, 32))
    return Workload(model=model, inputs={"input_ids": tokens, "labels": tokens})


def piece(workload, index, count):
    return workload.with_tensors(lambda tensor: tensor.tensor_split(count)[index])


def ours(workload, microbatches, schedule="1f1b", balance="time", **flow):
    parts = distributed.get_world_size() * (2 if schedule == "interleaved" else 1)
    example = piece(workload, 0, microbatches).inputs
    stages = gradcost.split(workload.model, example, parts, balance=balance)
    pipeline = gradcost.Pipeline(
        stages, workload.loss, microbatches=microbatches, schedule=schedule, **flow
    )
    return partial(pipeline.step, workload.inputs, workload.target)


def stock(workload, microbatches, schedule=pipelining.Schedule1F1B):
    """A Sequential, cut into halves by hand."""
    rank, half = distributed.get_rank(), len(workload.model) // 2
    stage = pipelining.PipelineStage(workload.model[rank * half :][:half], rank, 2, HOST)
    step = partial(schedule(stage, microbatches, workload.loss).step, return_outputs=False)
    return partial(step, target=workload.target) if rank else partial(step, workload.inputs)


def _largest_error(name, args, schedule):
    workload, plain = (built(name, **args).placed(HOST, torch.float64) for _ in range(2))
    ours(workload, 4, schedule)()
    for index in range(4):
        own = piece(plain, index, 4)
        (own.loss_of(own.forward()) / 4).backward()
    pairs = zip(workload.model.parameters(), plain.model.parameters(), strict=True)
    return max((float((a.grad - b.grad).abs().max()) for a, b in pairs if not a.is_meta), default=0)


def gradients():
    models = {
        "gpt2": {"batch_size": 8, "layers": 4, "width": 64, "seq_len": 32, "dropout": 0.0},
        "llama": {},
        "bert": {},
        "resnet56": {"batch_size": 8},
        "unet": {"batch_size": 8, "size": 32},
    }
    print("Largest error of a float64 gradient:", *SCHEDULES)
    for count in (2, 4):
        with closing(Ranks(count)) as ranks:
            for name, args in models.items():
                errors = (max(ranks.run(_largest_error, name, args, s)) for s in SCHEDULES)
                print(
                    f"  {name}, {count} stages:", *(f"{error:.1e}" for error in errors), flush=True
                )


def wall_rounds(steps, rounds, models=()):
    """On each rank: the steps take turns, and each lasts until the last rank is done."""
    samples = {title: [] for title in steps}
    for _ in range(rounds + 2):
        for title, step in steps.items():
            for model in models:
                model.zero_grad()
            distributed.barrier()
            start = time.perf_counter()
            step()
            distributed.barrier()
            samples[title].append(time.perf_counter() - start)
    return {title: times[2:] for title, times in samples.items()}


def _speed_rounds():
    from torchgpipe import GPipe

    warnings.simplefilter("ignore")
    plain, *others = workloads = [built("deep_mlp") for _ in range(7)]
    threaded = GPipe(others[0].model, [8, 8], devices=["cpu"] * 2, chunks=8, checkpoint="never")
    last_half = plain.model[8:]
    pieces = [piece(plain, index, 8) for index in range(8)]

    def whole(model, rows=slice(None)):
        plain.loss(model(plain.inputs[rows]), plain.target[rows]).backward()

    def alone(model):
        return partial(whole, model) if distributed.get_rank() == 0 else lambda: None

    def ideal():
        """The last stage's work, and a ninth micro-batch for the bubble, with nothing to send."""
        for own in [*pieces, pieces[0]]:
            own.loss(last_half(own.inputs.detach().requires_grad_()), own.target).backward()

    steps = {
        "plain": alone(plain.model),
        "gradcost 1f1b": ours(others[1], 8),
        "gradcost interleaved": ours(others[4], 8, "interleaved"),
        "gradcost zero-bubble": ours(others[5], 8, "zero-bubble"),
        "stock 1F1B": stock(others[2], 8),
        "stock GPipe": stock(others[3], 8, pipelining.ScheduleGPipe),
        "torchgpipe": alone(threaded),
        "no overhead": ideal,
        "half a batch in each process": partial(whole, plain.model, slice(512)),
    }
    return wall_rounds(steps, 31, [workload.model for workload in workloads])


def speed():
    with closing(Ranks(2)) as ranks:
        samples = ranks.run(_speed_rounds)[0]
    print(f"deep_mlp, plain step {statistics.median(samples['plain']):.3f} s. Median speed-ups:")
    for title, times in samples.items():
        against = (
            statistics.median(a / b for a, b in zip(samples[other], times, strict=True))
            for other in ("plain", "stock 1F1B")
        )
        best = min(samples["plain"]) / min(times)
        print("  {}: {:.2f}x plain, {:.2f}x stock 1F1B; best {:.2f}x".format(title, *against, best))


def stage_steps(workload, stages):
    """For each stage, its forward and backward on what the one before gives it."""
    steps, value = [], workload.inputs

    def step(stage, given):
        output = stage(given)
        outputs = (
            [output.loss]
            if stage is stages[-1]
            else output
            if isinstance(output, tuple)
            else [output]
        )
        roots = [tensor for tensor in outputs if tensor.grad_fn]
        torch.autograd.backward(roots, [torch.ones_like(root) for root in roots])

    for stage in stages:
        steps.append(partial(step, stage, value))
        value = mapped(stage(value), lambda t: t.detach().requires_grad_(t.requires_grad))
    return steps


def balance():
    print("GPT-2 on 4 stages, the slowest over the mean:")
    for vocab in (8192, 50257):
        workload = built("gpt2", batch_size=2, vocab=vocab)
        ways = {"by time": "time", "equal layers": [f"transformer.h.{i}" for i in (2, 4, 6)]}
        for title, way in ways.items():
            stages = gradcost.split(workload.model, workload.inputs, 4, balance=way)
            rounds = zip(
                *yardstick.cpu_rounds(*stage_steps(workload, stages), rounds=11), strict=True
            )
            shares = [[4 * seconds / sum(own) for seconds in own] for own in rounds]
            typical = [statistics.median(own) for own in zip(*shares, strict=True)]
            print(
                f"  vocabulary {vocab}, {title}: {max(typical):.2f}", [round(s, 2) for s in typical]
            )


def _bytes_beyond(contender, microbatches):
    """The making is measured too, as that is when torch's stage takes its buffers."""
    workload = built("deep_mlp", batch_size=128 * microbatches)
    gradient_bytes = sum(p.nbytes for p in workload.model.parameters()) // 2
    make = partial(ours, balance=["8"]) if contender == "gradcost" else stock

    def two_steps():
        step = make(workload, microbatches)
        step()
        workload.model.zero_grad()
        step()

    return yardstick.step_peak_bytes(two_steps) - gradient_bytes


def _on_new_ranks(contender, microbatches):
    """The profiler remembers addresses from its last run, and can report a false free of one."""
    with closing(Ranks(2)) as ranks:
        return ranks.run(_bytes_beyond, contender, microbatches)


def memory():
    print("1f1b on deep_mlp, a stage's MB beyond parameters, gradients and the batch:")
    for contender in ("gradcost", "stock"):
        few, many = (_on_new_ranks(contender, count) for count in (8, 32))
        for stage, (a, b) in enumerate(zip(few, many, strict=True)):
            sizes = f"{a / 1e6:.2f} at 8, {b / 1e6:.2f} at 32"
            print(f"  {contender}, stage {stage}: {sizes}, {b / a:.2f}x")


if __name__ == "__main__":
    from benchmarks import pipeline

    torch.set_num_threads(1)
    for section in sys.argv[1:] or ("gradients", "speed", "balance", "memory"):
        getattr(pipeline, section)()
