"""`compile_model` in a loop of the user's own, alone and under a checkpoint plan."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradcost
from benchmarks import yardstick
from tests.support.compiling import DEPTH, SIGNAL_BYTES, stack

pytestmark = pytest.mark.usefixtures("graphs")


class Loop:
    def __init__(self, blocks=None, **args):
        self.model, self.x, self.y, self.loss_fn = stack(**args).values()
        if blocks is not None:
            gradcost.compile_model(self.model, blocks=blocks)

    def loss(self):
        return self.loss_fn(self.model(self.x), self.y)

    def plan(self, **aim):
        return gradcost.plan_checkpoints(self.model, self.loss, **aim)

    def gradients(self, plan=None):
        torch.manual_seed(1)
        with plan or torch.enable_grad():
            loss = self.loss()
        loss.backward()
        gradients = [parameter.grad for parameter in self.model.parameters()]
        self.model.zero_grad()
        return gradients

    def peak_bytes(self, plan=None):
        self.gradients(plan)
        return yardstick.step_peak_bytes(lambda: self.gradients(plan))


@pytest.mark.parametrize(("blocks", "count"), [(False, 1), (True, 2)])
def test_a_sequential_is_one_graph_and_equal_blocks_share_theirs(graphs, blocks, count):
    # The first block differs, since its input needs no gradient.
    torch.testing.assert_close(Loop(blocks).gradients(), Loop().gradients())
    Loop(blocks).gradients()
    assert len(graphs) == count


def test_names_stay_and_copies_run_on_their_own_weights():
    loop = Loop(blocks=True)
    loop.gradients()
    assert list(loop.model.state_dict()) == list(Loop().model.state_dict())
    for other in (copy.deepcopy(loop.model), pickle.loads(pickle.dumps(loop.model))):
        other(loop.x).sum().backward()
        assert other[0].up.weight.grad is not None
        assert loop.model[0].up.weight.grad is None


def test_recording_compiles_nothing_and_gives_each_block_its_bytes(graphs):
    loop = Loop(blocks=True)
    peak_bytes, count = loop.peak_bytes(), len(graphs)
    with gradcost.record(loop.model) as recording:
        loop.gradients()
    assert len(graphs) == count
    assert recording.step_peak_bytes == peak_bytes
    regions = [f.module for f in recording.functions if f.name == "Torch-Compiled Region"]
    assert regions == [str(index) for index in range(DEPTH)]


@pytest.mark.parametrize("blocks", [False, True])
def test_a_budget_is_kept_and_the_lowest_peak_can_be_asked_for(blocks):
    loop = Loop(blocks, dropout=0.5)
    plain_bytes, expected = loop.peak_bytes(), loop.gradients()
    with pytest.raises(gradcost.BudgetError) as refusal:
        loop.plan(step_budget=1)
    lowest_bytes = refusal.value.lowest_peak_bytes
    assert lowest_bytes < 0.8 * plain_bytes
    peaks = []
    for budget_bytes in (lowest_bytes, (lowest_bytes + plain_bytes) // 2, plain_bytes):
        plan = loop.plan(step_budget=budget_bytes)
        peaks.append(loop.peak_bytes(plan))
        assert peaks[-1] == plan.summary.measured_peak_bytes <= budget_bytes
        torch.testing.assert_close(loop.gradients(plan), expected)
    assert peaks[0] < peaks[1] < peaks[2] == plain_bytes == loop.peak_bytes()


@pytest.mark.parametrize("blocks", [False, True])
def test_under_the_policy_blocks_a_further_block_costs_its_input_and_gradients(blocks):
    plans = [Loop(blocks, depth=depth).plan(policy="blocks") for depth in (3, 4)]
    more_bytes = plans[1].summary.measured_peak_bytes - plans[0].summary.measured_peak_bytes
    assert SIGNAL_BYTES <= more_bytes <= SIGNAL_BYTES + 4 * 2 * 16 * 65 + 4 * 64
    assert "4 compiled blocks" in str(plans[1])


def test_a_buffer_that_forward_overwrites_is_not_read_again_in_backward():
    class Drifting(nn.Linear):
        def __init__(self):
            super().__init__(16, 16)
            self.register_buffer("shift", torch.ones(16))

        def forward(self, x):
            y = super().forward(x + self.shift).sin().sin()
            self.shift.add_(1)
            return y

    loops = Loop(), Loop()
    for loop in loops:
        torch.manual_seed(0)
        loop.model = nn.Sequential(Drifting(), Drifting())
    gradcost.compile_model(loops[0].model, blocks=True)
    torch.testing.assert_close(
        loops[0].gradients(loops[0].plan(policy="blocks")), loops[1].gradients()
    )
    assert loops[0].model[0].shift.tolist() == [2] * 16


@pytest.mark.parametrize("blocks", [False, True])
def test_a_block_that_the_model_checkpoints_is_left_to_that(blocks):
    class Frugal(nn.Sequential):
        def forward(self, x):
            return self[1](checkpoint(self[0], x, use_reentrant=False))

    loop = Loop(depth=2)
    expected = loop.gradients()
    loop.model = gradcost.compile_model(Frugal(*loop.model), blocks=blocks)
    plan = loop.plan(policy="blocks")
    torch.testing.assert_close(loop.gradients(plan), expected)
    assert [row.module for row in plan.summary.modules] == ["1"]
    assert "already checkpoints parts of itself" in str(plan)


def test_a_saved_plan_needs_a_compiled_model(tmp_path):
    plan = Loop(blocks=True).plan(policy="blocks")
    plan.save(tmp_path / "plan.json")
    compiled, eager = Loop(blocks=True), Loop()
    loaded = gradcost.CheckpointPlan.load(tmp_path / "plan.json", compiled.model)
    assert compiled.peak_bytes(loaded) == plan.summary.measured_peak_bytes
    with pytest.raises(gradcost.CheckpointError, match=r"Call gradcost\.compile_model"):
        eager.gradients(gradcost.CheckpointPlan.load(tmp_path / "plan.json", eager.model))


@pytest.mark.filterwarnings("error::gradcost.BudgetWarning")
@pytest.mark.parametrize("blocks", [False, True])
def test_auto_checkpoint_steers_a_compiled_model(blocks):
    loop = Loop(blocks)
    budget_bytes, expected = int(0.9 * loop.peak_bytes()), loop.gradients()
    with gradcost.auto_checkpoint(loop.model, step_budget=budget_bytes) as auto:
        for _ in range(4):
            torch.testing.assert_close(loop.gradients(), expected)
        assert auto.plan.summary.method == "compile"
        assert loop.peak_bytes() <= budget_bytes


def test_the_blocks_of_a_hugging_face_model_share_one_graph_and_generate_with_a_cache(graphs):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "vocab_size": 9}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=3, use_cache=True, **sizes))
    tokens = torch.randint(9, (2, 4))
    gradcost.compile_model(model, blocks=True)(tokens, labels=tokens).loss.backward()
    assert len(graphs) == 1
    with torch.compiler.set_stance("force_eager"):
        assert model.eval()(tokens).past_key_values is not None


def test_what_cannot_be_compiled_is_refused_by_name():
    with pytest.raises(gradcost.SpecError, match="this Linear has no repeated blocks"):
        gradcost.compile_model(nn.Linear(2, 2), blocks=True)
    with pytest.raises(gradcost.SpecError, match="compiled already in 1"):
        gradcost.compile_model(nn.Sequential(nn.Tanh(), torch.compile(nn.Linear(2, 2))))
    with pytest.raises(gradcost.CheckpointError, match="policy speed chooses among single ops"):
        Loop(blocks=True).plan(policy="speed")
