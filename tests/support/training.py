"""Train two copies of a model side by side, with no code of the checkpoint engine's own check."""

import random
from contextlib import nullcontext

import torch

import gradcost
from benchmarks import yardstick
from gradcost.engine.models.workload import Workload
from gradcost.engine.techniques.checkpoint.dry_run import DryRun
from gradcost.engine.techniques.checkpoint.plan import Instructions
from gradcost.engine.techniques.checkpoint.planning import plan_step
from gradcost.spec.techniques.checkpoint import Checkpoint


class Trainee:
    def __init__(self, make, device="cpu"):
        torch.manual_seed(0)
        random.seed(0)
        self.workload = Workload(**make()).placed(torch.device(device), None)
        self.model = self.workload.model

    def loss(self):
        return self.workload.loss_of(self.workload.forward())

    def plan(self, **aim):
        return gradcost.plan_checkpoints(self.model, self.loss, **aim)

    def dry_run(self):
        return DryRun(self.model, [self.loss], next(self.model.parameters()).device)

    def lowest_peak_bytes(self):
        try:
            self.plan(step_budget=1)
        except gradcost.BudgetError as error:
            return error.lowest_peak_bytes
        raise AssertionError("a budget of one byte was met")

    def step(self, plan=None):
        with plan or nullcontext():
            loss = self.loss()
        loss.backward()
        return loss.detach().as_subclass(torch.Tensor)

    def peak_bytes(self, plan=None):
        self.step(plan)
        self.model.zero_grad()
        peak = yardstick.step_peak_bytes(lambda: self.step(plan))
        self.model.zero_grad()
        return peak

    def op_counts(self, plan=None):
        with yardstick.OpCounts() as ops:
            self.step(plan)
        self.model.zero_grad()
        return ops.counts

    def history(self, plan=None, steps=3):
        """All that each step of training leaves behind."""
        seen = []
        for _ in range(steps):
            state = {"loss": self.step(plan), "torch": torch.get_rng_state()}
            state["python"] = torch.tensor(random.getstate()[1])
            if torch.cuda.is_initialized():
                state["cuda"] = torch.cuda.get_rng_state()
            state |= {name: buffer.clone() for name, buffer in self.model.named_buffers()}
            for name, parameter in self.model.named_parameters():
                state[name], parameter.grad = parameter.grad, None
                if state[name] is not None:
                    with torch.no_grad():
                        parameter -= 0.1 * state[name]
            seen.append(state)
        return seen


def assert_trains_alike(make, make_plan, device="cpu", steps=3):
    """`make_plan` takes the trainee. Whatever planning left behind would show too."""
    expected = Trainee(make, device).history(steps=steps)
    trainee = Trainee(make, device)
    plan = make_plan(trainee)
    torch.testing.assert_close(trainee.history(plan, steps), expected, rtol=0, atol=0)
    return plan


def lowest_plan(trainee):
    return plan_step(trainee.dry_run(), Checkpoint(step_budget=1))


def plan_of(instructions, trainee):
    return gradcost.CheckpointPlan(instructions, None, trainee.model)


def arbitrary_plan(make, seed, trainee, is_lean=False):
    """Each op is dropped up to three times, and put off, at random."""
    dice, states = random.Random(seed), (torch.get_rng_state(), random.getstate())
    twin = Trainee(make)
    with yardstick.OpCounts() as ops:
        twin.loss()
    torch.set_rng_state(states[0]), random.setstate(states[1])

    def choices():
        return [(dice.choice([0, 1, 1, 1, 2, 3]), dice.choice([0, 0, 2, 9])) for _ in range(30)]

    paths = [".", *dict(trainee.model.named_modules())]
    table = {path: {name: choices() for name in sorted(ops.names)} for path in paths}
    quiet = [path for path in paths if is_lean and dice.random() < 0.5]
    saving = [path for path in quiet if dice.random() < 0.5]
    return plan_of(Instructions(ops=table, quiet=quiet, saving=saving), trainee)
