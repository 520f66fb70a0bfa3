"""Planning leaves no trace in what the user's function and hooks reach."""

import copy
import threading
from collections import defaultdict
from functools import partial
from itertools import count

import numpy
import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import gradcost
from tests.support.hard_cases import WIDTH, stack
from tests.support.training import Trainee

CALLS = 0


class Meter:
    __slots__ = ("last", "total")


class Trainer:
    """Counts in each of the ways that trainers do."""

    instances = 0

    def __init__(self):
        self.tokens, self.metrics = 5, {"train": defaultdict(list, old=[1.0])}
        self.meter, self.sum, self.bins = Meter(), torch.zeros(()), numpy.zeros(2)
        self.meter.total, self.dice = 1, numpy.random.default_rng(0)

    def compute_loss(self, trainee):
        global CALLS
        CALLS += 1
        Trainer.instances += 1
        loss = trainee.loss()
        self.tokens += 64
        self.metrics["train"]["old"].append(loss.item())
        self.metrics["train"]["new"].append(self.dice.random())
        self.meter.total += 1
        self.meter.last = self.latest = loss.item()
        self.sum += loss.detach()
        self.bins[0] += 1
        return loss

    def counters(self):
        own = (self.tokens, self.metrics, self.sum.item(), self.bins.tolist(), sorted(vars(self)))
        meter = (self.meter.total, hasattr(self.meter, "last"))
        return copy.deepcopy((own, meter, self.dice.bit_generator.state, CALLS, Trainer.instances))


@pytest.mark.parametrize("case", ["dropout", "gradient inside"])
def test_a_trainers_counters_are_as_before(case):
    trainee, trainer = Trainee(partial(stack, case)), Trainer()
    before, old = trainer.counters(), trainer.metrics["train"]["old"]
    gradcost.plan_checkpoints(trainee.model, lambda: trainer.compute_loss(trainee))
    assert trainer.counters() == before
    assert trainer.metrics["train"]["old"] is old


@pytest.mark.parametrize("is_automatic", [False, True])
def test_hooks_have_counted_only_the_real_pass(is_automatic):
    trainee, shapes, gradients, calls = Trainee(partial(stack, "dropout")), [], [], 0

    def count_call(*_):
        nonlocal calls
        calls += 1

    trainee.model[1].register_forward_hook(lambda _, __, output: shapes.append(output.shape))
    trainee.model[0].weight.register_hook(gradients.append)
    with torch.nn.modules.module.register_module_forward_pre_hook(count_call):
        trainee.step()
        calls_per_step = calls
        if is_automatic:
            with gradcost.auto_checkpoint(trainee.model):
                trainee.step()
        else:
            trainee.step(trainee.plan())
    assert (len(shapes), len(gradients), calls) == (2, 2, 2 * calls_per_step)


@pytest.mark.parametrize("error", [KeyboardInterrupt, torch.OutOfMemoryError])
@pytest.mark.parametrize(
    ("where", "first", "policy"),
    [("forward", 0, "memory"), ("forward", 8, "blocks"), ("backward", 1, "memory")],
)
def test_a_failure_at_any_time_leaves_all_as_it_was(error, where, first, policy):
    make = partial(stack, "batch norm", blocks=3)
    trainee, trainer, calls = Trainee(make), Trainer(), count()
    trainee.step()

    def fail(*_):
        if next(calls) >= first:
            raise error("out of memory")

    def condition():
        tensors = [p.grad for p in trainee.model.parameters()] + [*trainee.model.buffers()]
        names = [sorted(vars(module)) for module in trainee.model.modules()]
        return [t.tolist() for t in [*tensors, torch.get_rng_state()]], names, trainer.counters()

    block, before = trainee.model[2], condition()
    hook = block.register_forward_hook if where == "forward" else block.linear.weight.register_hook
    with hook(fail), pytest.raises(error):
        gradcost.plan_checkpoints(
            trainee.model, lambda: trainer.compute_loss(trainee), policy=policy
        )
    assert condition() == before
    twin = Trainee(make)
    twin.step()
    assert trainee.peak_bytes() == twin.peak_bytes()


def test_a_leaf_behind_a_reentrant_checkpoint_keeps_its_gradient():
    trainee, scale = Trainee(partial(stack, "dropout")), torch.ones(WIDTH, requires_grad=True)

    def compute_loss():
        output = trainee.workload.forward()
        return checkpoint(lambda y: (y * scale).sum(), output, use_reentrant=True)

    gradcost.plan_checkpoints(trainee.model, compute_loss)
    assert scale.grad is None


def test_an_iterator_and_what_another_thread_fills_are_not_rewound():
    model, made = stack("dropout")["model"], []
    batches = iter(DataLoader(torch.randn(100, WIDTH)))
    asked, done = threading.Semaphore(0), threading.Semaphore(0)

    def produce():
        asked.acquire()
        made.append(1)
        done.release()

    def compute_loss():
        if not made:
            asked.release()
            done.acquire()
        return model(next(batches)).sum()

    threading.Thread(target=produce).start()
    gradcost.plan_checkpoints(model, compute_loss)
    assert made == [1]
    left = len(list(batches))
    assert 0 < left < 100 and batches._num_yielded == 100
