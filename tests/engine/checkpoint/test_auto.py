"""`auto_checkpoint` around loops that know nothing of it."""

import copy
import io
import pickle
import warnings
from contextlib import contextmanager, nullcontext
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss

import gradcost
from benchmarks import yardstick
from gradcost.engine.models.zoo import FACTORIES
from tests.support.hard_cases import CASES, WIDTH

pytestmark = pytest.mark.filterwarnings("error::gradcost.BudgetWarning")


def network(case="dropout", blocks=8):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), *(CASES[case]() for _ in range(blocks)))


def batch(*sizes):
    return torch.randn(*sizes, WIDTH, generator=torch.Generator().manual_seed(sum(sizes)))


def one_pass(model, x):
    mse_loss(model(x), x).backward()


def peak_bytes(model, run):
    """Of a second run, since planning cannot share the profiler. With the gradients it finds."""
    found = [p.grad if p.grad is None else p.grad.clone() for p in model.parameters()]
    run()
    torch.optim.SGD(model.parameters(), 0).step()
    for parameter, gradient in zip(model.parameters(), found, strict=True):
        parameter.grad = gradient
    measured = yardstick.step_peak_bytes(run)
    model.zero_grad()
    return measured + sum(gradient.nbytes for gradient in found if gradient is not None)


def plain_bytes(x, run=one_pass, make=network):
    model = make()
    return peak_bytes(model, partial(run, model, x))


def assert_trains_alike(make, train, **aim):
    def outcome(block):
        model = make()
        with block(model) as auto:
            train(model, torch.optim.SGD(model.parameters(), 0.1))
        return auto, [model.state_dict(), torch.get_rng_state()]

    auto, actual = outcome(partial(gradcost.auto_checkpoint, **aim))
    torch.testing.assert_close(actual, outcome(lambda _: nullcontext())[1], rtol=0, atol=0)
    return auto


@contextmanager
def budget_warnings():
    said = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield said
    said += [str(w.message) for w in caught if w.category is gradcost.BudgetWarning]


@pytest.mark.parametrize(("case", "autocast"), [("dropout", True), ("batch norm", False)])
def test_planning_amid_accumulation_and_evaluation_changes_no_bit(case, autocast):
    def train(model, optimizer):
        for index, size in enumerate([256, 330, 128, 256]):
            x = batch(size)
            with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
                loss = mse_loss(model.train()(x), x)
            loss.backward()
            if index % 2:
                optimizer.step()
                optimizer.zero_grad()
                model.eval()(batch(2000))
                with torch.no_grad():
                    model.train()(batch(2000))

    auto = assert_trains_alike(partial(network, case), train, step_budget="90%")
    assert auto.plannings > 1 and auto.plan.summary.recomputed_ops


def test_growing_batches_stay_within_the_budget_and_are_seldom_planned():
    model, budget = network(), plain_bytes(batch(400)) * 3 // 4
    with gradcost.auto_checkpoint(model, step_budget=budget) as auto:
        for size in range(400, 470, 7):
            assert peak_bytes(model, partial(one_pass, model, batch(size))) <= budget
    assert 1 < auto.plannings < 5


def test_a_batch_of_fewer_tokens_that_is_longer_is_planned_again():
    def make():
        return FACTORIES["gpt2"](layers=2, width=16, seq_len=96, vocab=16)["model"]

    def run(model, shape):
        tokens = torch.ones(shape, dtype=torch.long)
        output = model(tokens, labels=tokens)
        output.loss.backward()

    model, budget = make(), plain_bytes((8, 24), run, make)
    assert plain_bytes((2, 80), run, make) > budget
    with gradcost.auto_checkpoint(model, step_budget=budget) as auto:
        for shape in [(8, 24), (2, 80)] * 2:
            assert peak_bytes(model, partial(run, model, shape)) <= budget
    assert auto.plannings == 2


class Scored(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = network()

    def forward(self, x, repeats=1):
        for _ in range(repeats):
            x = self.body(x)
        return x.square().mean()


def test_a_share_is_of_the_first_batchs_plain_step_and_stays():
    model, run = Scored(), lambda model, x: model(x).backward()
    with gradcost.auto_checkpoint(model, step_budget="60%") as auto:
        assert auto.plan is None
        peaks = [peak_bytes(model, partial(run, model, batch(size))) for size in (400, 480)]
    budget = auto.plan.summary.step_budget_bytes
    assert budget == pytest.approx(0.6 * plain_bytes(batch(400), run, Scored), abs=16)
    assert max(peaks) <= budget


def test_gradients_that_are_there_count():
    model, x = network(), batch(64)
    budget = plain_bytes(x)
    with gradcost.auto_checkpoint(model, step_budget=budget):
        one_pass(model, x)
        assert peak_bytes(model, partial(one_pass, model, x)) <= budget


def test_a_budget_out_of_reach_fails_at_first_and_warns_later():
    model = network("batch norm")
    state = copy.deepcopy(model.state_dict())
    with pytest.raises(gradcost.BudgetError) as e, gradcost.auto_checkpoint(model, step_budget=9):
        one_pass(model, batch(256))
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    with gradcost.auto_checkpoint(model, step_budget=e.value.lowest_peak_bytes):
        one_pass(model, batch(256))
        model.zero_grad()
        with pytest.warns(gradcost.BudgetWarning, match="lowest step peak") as caught:
            one_pass(model, batch(512))
        assert caught[0].filename == __file__
        model.zero_grad()
        one_pass(model, batch(200))


def test_a_large_loss_outside_the_model_is_measured_and_then_has_room():
    def run(model, x):
        model(x).repeat(1, 3).sin().sum().backward()

    model, x = network(), batch(400)
    budget = plain_bytes(x, run) * 3 // 4
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with gradcost.auto_checkpoint(model, step_budget=budget):
        run(model, x)
        with pytest.warns(gradcost.BudgetWarning, match="A step took"):
            optimizer.step()
        model.zero_grad()
        assert peak_bytes(model, partial(run, model, x)) <= budget


def test_what_the_loop_allocates_after_backward_is_not_the_steps():
    model = network()
    with gradcost.auto_checkpoint(model, step_budget="60%"):
        one_pass(model, batch(400))
        torch.ones(10**6)


def test_several_passes_before_one_backward_warn_once_and_then_fit():
    def run(model, x):
        sum(model(x).square().mean() for _ in range(5)).backward()

    make, x = partial(network, blocks=6), batch(256)
    model, budget = make(), plain_bytes(x, run, make) * 3 // 5
    with gradcost.auto_checkpoint(model, step_budget=budget):
        with budget_warnings() as said:
            run(model, x)
        model.zero_grad()
        assert peak_bytes(model, partial(run, model, x)) <= budget
    assert len(said) == 1 and "Several forward passes" in said[0]


def test_a_pass_on_the_output_of_a_waiting_one_changes_no_bit():
    def train(model, optimizer):
        for _ in range(2):
            with torch.autocast("cpu", torch.bfloat16):
                loss = model(model(batch(256))).float().square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    with budget_warnings():
        auto = assert_trains_alike(partial(network, "batch norm", 4), train, step_budget="100%")
    assert auto.plannings > 1


def test_more_work_on_the_same_shapes_is_not_silent():
    model = Scored()
    with budget_warnings() as said, gradcost.auto_checkpoint(model, step_budget="60%"):
        for rounds in (1, 1, 3):
            model(batch(400), rounds).backward()
            model.zero_grad()
    assert len(said) == 1 and "computed more" in said[0]


@pytest.mark.parametrize("aim", [{}, {"policy": "blocks"}, {"keep": ["3", "6"]}], ids=str)
def test_a_policy_is_planned_once_and_followed(aim):
    model, x = network(), batch(800)
    with gradcost.auto_checkpoint(model, **aim) as auto:
        one_pass(model, batch(400))
        model.zero_grad()
        assert peak_bytes(model, partial(one_pass, model, x)) < 0.8 * plain_bytes(x)
    assert auto.plannings == 1


@pytest.mark.parametrize("train", [lambda m, x: m.forward(x), lambda m, x: m.eval()(x)])
def test_training_that_goes_round_the_plan_is_not_silent(train):
    model = network()
    with gradcost.auto_checkpoint(model, step_budget="60%"):
        train(model, batch(8)).sum().backward()
        with pytest.warns(gradcost.BudgetWarning, match="without a plan"):
            torch.optim.SGD(model.parameters(), 0.1).step()


def test_copies_and_the_model_afterwards_are_unwrapped_even_if_forward_is_wrapped():
    model, file = FACTORIES["deep_mlp"](layers=12, width=WIDTH)["model"], io.BytesIO()
    names = set(vars(model))
    with gradcost.auto_checkpoint(model, step_budget="60%"):
        one_pass(model, batch(400))
        torch.save(model, file)
        copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
        copies.append(model._replicate_for_data_parallel())
        assert [set(vars(own)) - {"_is_replica"} for own in copies] == [names] * 3
        model.zero_grad()
        model.forward = wrapped = torch.no_grad()(model.forward)
        with pytest.raises(gradcost.CheckpointError, match="already under"):
            gradcost.auto_checkpoint(model).__enter__()
    assert b"gradcost" not in file.getvalue()
    assert set(vars(model)) == names | {"forward"} and model.forward is wrapped


class Lit(nn.Module):
    """As much of a LightningModule as is looked at. The benchmark runs the real one."""

    automatic_optimization = True

    def __init__(self, file=None):
        super().__init__()
        self.body, self.file = network(), file

    def log(self, name, value):
        print(name, file=self.file)

    def training_step(self, x, index):
        loss = mse_loss(self.body(x), x)
        self.log("loss", loss)
        return loss if index else None


def test_a_training_step_that_calls_children_is_planned_and_logs_once():
    def run(model, x):
        model.training_step(x, 1).backward()

    model, x = Lit(io.StringIO()), batch(400)
    budget = plain_bytes(x, run, Lit) * 3 // 5
    with gradcost.auto_checkpoint(model, step_budget=budget):
        assert model.training_step(x, 0) is None
        assert peak_bytes(model, partial(run, model, x)) <= budget
    assert model.file.getvalue() == "loss\n" * 3
    model.automatic_optimization = False
    with pytest.raises(gradcost.CheckpointError, match="optimizes manually"):
        gradcost.auto_checkpoint(model).__enter__()


def test_a_watch_measures_the_planned_steps_and_not_the_planning():
    model = Scored()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    batches = [batch(size) for size in (400, 400, 480, 480, 480)]
    with gradcost.watch() as watch, gradcost.auto_checkpoint(model, step_budget="60%") as auto:
        for x in batches:
            model(x).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert auto.plannings == 2
    assert watch.profile.memory.step_peak_bytes <= auto.plan.summary.step_budget_bytes
    assert "recompute" in watch.profile.memory.peak_by_phase


def test_another_profiler_is_named_as_the_obstacle():
    model = network()
    with gradcost.auto_checkpoint(model, step_budget="60%"):
        with gradcost.record(), pytest.raises(gradcost.RecordingError, match="first training step"):
            one_pass(model, batch(400))
        one_pass(model, batch(400))
        with gradcost.record(), pytest.warns(gradcost.BudgetWarning, match="cannot be planned"):
            one_pass(model, batch(500))
    watched = gradcost.auto_checkpoint(model, step_budget="60%")
    with gradcost.watch(), watched, pytest.warns(gradcost.BudgetWarning, match="cross-entropy"):
        one_pass(model, batch(400))


def test_distributed_data_parallel_works_unless_the_ranks_must_agree(tmp_path):
    def train(model, optimizer, **options):
        wrapper = nn.parallel.DistributedDataParallel(model, **options)
        for size in (400, 480, 400):
            one_pass(wrapper, batch(size))
            optimizer.step()
            optimizer.zero_grad()

    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/group", rank=0, world_size=1)
    try:
        make = partial(network, "batch norm")
        assert assert_trains_alike(make, train, step_budget="70%").plannings == 2
        with pytest.raises(gradcost.CheckpointError, match="static_graph"):
            assert_trains_alike(make, partial(train, static_graph=True))
        model = make()
        model.register_forward_pre_hook(lambda *_: torch.distributed.barrier())
        with pytest.raises(gradcost.CheckpointError, match="c10d"), gradcost.auto_checkpoint(model):
            one_pass(model, batch(8))
    finally:
        torch.distributed.destroy_process_group()


class Wrapping(nn.Module):
    def __init__(self, finish):
        super().__init__()
        self.encoder, self.decoder, self.finish = network(blocks=1), network(), finish

    def forward(self, x):
        return self.finish(code := self.encoder(x), self.decoder(code))


@pytest.mark.parametrize(
    ("finish", "loss_of"),
    [
        (lambda code, y: (code.mean(), y), lambda output: output[0] + output[1].mean()),
        (lambda _, y: torch.distributions.Normal(y, 1, False), lambda output: output.loc.mean()),
    ],
    ids=["a term first in a tuple", "a distribution"],
)
def test_all_outputs_are_planned_for_however_they_are_wrapped(finish, loss_of):
    def run(model, x):
        loss_of(model(x)).backward()

    model, x = Wrapping(finish), batch(512)
    budget_bytes = int(0.7 * plain_bytes(x, run, partial(Wrapping, finish)))
    with gradcost.auto_checkpoint(model, step_budget=budget_bytes):
        assert peak_bytes(model, partial(run, model, x)) <= budget_bytes


@pytest.mark.parametrize("passes", [1, 2])
def test_a_recurrent_state_on_the_module_trains_alike(passes):
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell, self.state = network(), 0

        def forward(self, x):
            self.state = self.cell(x + self.state)
            return self.state

    def train(model, optimizer):
        for _ in range(2):
            sum(model(batch(256)) for _ in range(passes)).mean().backward()
            model.state = model.state.detach()
            optimizer.step()
            optimizer.zero_grad()

    with budget_warnings():
        assert assert_trains_alike(Recurrent, train, step_budget="60%").plan.summary.recomputed_ops


@pytest.mark.parametrize("change", ["create_graph", "retain_graph", "no_grad"])
def test_a_loop_that_changes_its_ways_later_is_warned(change):
    model, x = network(), batch(256)
    optimizer = torch.optim.SGD(model.parameters(), 0)
    with budget_warnings() as said, gradcost.auto_checkpoint(model, step_budget="50%"):
        for step in range(5):
            loss = model(x).mean()
            if step >= 2 and change == "no_grad":
                torch.ones(10**6)
            elif step >= 2:
                torch.autograd.grad(loss, model[0].bias, **{change: True})
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    assert ("A step took" if change == "no_grad" else "has begun to use create_graph") in said[0]
