"""The ways to checkpoint by hand, and a plan, each as a function that runs one step."""

from contextlib import contextmanager, nullcontext
from functools import partial

import torch
from torch import nn
from torch.utils.checkpoint import (
    checkpoint,
    checkpoint_sequential,
    create_selective_checkpoint_contexts,
)

import gradcost

aten = torch.ops.aten
PRODUCTS = [aten.mm.default, aten.addmm.default, aten.bmm.default, aten.convolution.default]
PRODUCTS += [
    getattr(aten, f"_scaled_dot_product_{kind}_attention").default
    for kind in ("flash", "efficient", "cudnn")
]

BLOCKS = {
    "gpt2": lambda model: list(model.transformer.h),
    "resnet56": lambda model: list(model),
    "resnet101": lambda model: list(model),
    "unet": lambda model: [*model.down, *model.up],
}


@contextmanager
def replaced_forwards(forwards):
    for module, forward in forwards.items():
        module.forward = forward
    try:
        yield
    finally:
        for module in forwards:
            del module.forward


class Steps:
    def __init__(self, name, workload, autocast=nullcontext):
        self.workload, self.model, self.autocast = workload, workload.model, autocast
        self.blocks = BLOCKS[name](self.model) if name in BLOCKS else []
        self.parameters = list(self.model.parameters())

    def loss(self):
        with self.autocast():
            return self.workload.loss_of(self.workload.forward())

    def under(self, context):
        def step():
            with context():
                loss = self.loss()
            loss.backward()
            for parameter in self.parameters:
                parameter.grad = None

        return step

    def plain(self):
        return self.under(nullcontext)

    def plan(self, **aim):
        return gradcost.plan_checkpoints(self.model, self.loss, **aim)

    def planned(self, **aim):
        plan = self.plan(**aim)
        return self.under(lambda: plan)

    def lowest_peak_bytes(self):
        try:
            self.plan(step_budget=1)
        except gradcost.BudgetError as error:
            return error.lowest_peak_bytes

    def by_block(self, share=1.0, **options):
        chosen = self.blocks[: round(len(self.blocks) * share)]
        wrapped = {
            b: partial(checkpoint, b.forward, use_reentrant=False, **options) for b in chosen
        }
        return self.under(partial(replaced_forwards, wrapped))

    def selective(self):
        return self.by_block(context_fn=partial(create_selective_checkpoint_contexts, PRODUCTS))

    def peers(self):
        peers = {
            "every block": self.by_block(),
            "first half of the blocks": self.by_block(0.5),
            "selective": self.selective(),
        }
        if isinstance(self.model, nn.Sequential):
            forward = partial(checkpoint_sequential, list(self.model), 9, use_reentrant=False)
            peers["9 segments"] = self.under(partial(replaced_forwards, {self.model: forward}))
        return peers
