"""The policy `blocks`, and models that checkpoint themselves."""

from functools import partial

import pytest
import torch
import transformers
from torch.utils.checkpoint import checkpoint

import gradcost
from gradcost.engine.models.zoo import FACTORIES
from tests.support.hard_cases import CASES, Block, stack
from tests.support.measuring import profile_of
from tests.support.training import Trainee, assert_trains_alike

pytestmark = pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")

SHAPE = {"num_hidden_layers": 2, "hidden_size": 32, "num_attention_heads": 2, "vocab_size": 64}
LANGUAGE_MODELS = {
    "gpt2": ("CausalLM", SHAPE),
    "llama": ("CausalLM", SHAPE | {"intermediate_size": 64}),
    "t5": ("Seq2SeqLM", SHAPE | {"d_kv": 16, "d_ff": 64, "num_decoder_layers": 1}),
}


def language_model(kind, reentrant=None):
    task, shape = LANGUAGE_MODELS[kind]
    config = transformers.AutoConfig.for_model(kind, **shape, decoder_start_token_id=0)
    assert config.use_cache
    model = getattr(transformers, f"AutoModelFor{task}").from_config(config).train()
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    tokens = torch.randint(64, (4, 32))
    return {"model": model, "inputs": {"input_ids": tokens, "labels": tokens}}


@pytest.mark.parametrize("kind", LANGUAGE_MODELS)
def test_blocks_are_hugging_faces_own_with_the_same_peak(kind, tmp_path):
    make, file = partial(language_model, kind), tmp_path / "plan.json"
    plan = assert_trains_alike(make, lambda trainee: trainee.plan(policy="blocks"), steps=1)
    peer = Trainee(partial(make, reentrant=False))
    layer = transformers.modeling_layers.GradientCheckpointingLayer
    layers = [path for path, module in peer.model.named_modules() if isinstance(module, layer)]
    assert [row.module for row in plan.summary.modules] == layers
    plan.save(file)
    trainee = Trainee(make)
    loaded = gradcost.CheckpointPlan.load(file, trainee.model)
    assert trainee.peak_bytes(loaded) == plan.summary.measured_peak_bytes == peer.peak_bytes()
    assert trainee.peak_bytes() == plan.summary.plain_peak_bytes > peer.peak_bytes()


def test_blocks_of_another_model_have_the_peak_of_torchs_checkpoint_around_each():
    make = partial(FACTORIES["gpt"], batch_size=2, layers=3, width=32, seq_len=32, vocab=32)
    plan = assert_trains_alike(make, lambda trainee: trainee.plan(policy="blocks"))
    peer = Trainee(make)
    for block in peer.model.blocks:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    assert (plan.summary.measured_peak_bytes, plan.summary.notes) == (peer.peak_bytes(), [])


def test_what_blocks_cannot_do_is_said():
    with pytest.raises(gradcost.CheckpointError, match=r"Chain calls no block.*step_budget"):
        Trainee(partial(FACTORIES["chain"], n=3)).plan(policy="blocks")
    assert "too small" in str(Trainee(FACTORIES["sigmoid_mlp"]).plan(policy="blocks"))
    workload = stack("dropout", batch_size=512)
    workload["model"].insert(3, CASES["in place on the input"]())
    assert Trainee(lambda: workload).plan(policy="blocks").summary.notes[0].endswith(": 3.")


def test_a_job_and_its_estimate_agree_under_blocks():
    model = {"kind": "hf", "config": {"model_type": "gpt2", **SHAPE}, "seq_len": 32}
    spec = {"strategy": {"kind": "checkpoint", "policy": "blocks"}, "batch_size": 4}
    real, estimate = profile_of(model, **spec), profile_of(model, **spec, estimate=True)
    assert (real.check.passed, real.check.max_error) == (True, 0)
    peer_bytes = Trainee(partial(language_model, "gpt2", reentrant=False)).peak_bytes()
    assert real.memory.step_peak_bytes == estimate.memory.step_peak_bytes == peer_bytes


def test_t5_passes_its_check_although_its_cache_changes_its_bits():
    config = {"model_type": "t5", "num_layers": 2, "d_model": 32, "num_heads": 2, "d_kv": 8}
    config |= {"d_ff": 64, "vocab_size": 200, "decoder_start_token_id": 0}
    model = {"kind": "hf", "config": config, "seq_len": 64}
    check = profile_of(model, strategy={"kind": "checkpoint", "policy": "blocks"}).check
    assert (check.passed, check.max_error) == (True, 0)


def checkpointing_itself(reentrant):
    workload = stack("batch norm", batch_size=256)
    model = workload["model"]
    for index in (1, 4):
        model[index] = Block(
            lambda block, x: checkpoint(block.inner, x, use_reentrant=reentrant), inner=model[index]
        )
    return workload


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    ("make", "aim"),
    [
        (checkpointing_itself, {}),
        (checkpointing_itself, {"policy": "blocks"}),
        (checkpointing_itself, {"step_budget": "90%"}),
        (partial(language_model, "gpt2"), {}),
    ],
)
def test_a_model_that_checkpoints_itself_is_planned_rightly_and_told_so(make, reentrant, aim):
    make = partial(make, reentrant=reentrant)
    plan = assert_trains_alike(make, lambda trainee: trainee.plan(**aim), steps=2)
    trainee = Trainee(make)
    own = gradcost.CheckpointPlan(plan.instructions, None, trainee.model)
    assert trainee.peak_bytes(own) == plan.summary.measured_peak_bytes
    assert trainee.peak_bytes() == plan.summary.plain_peak_bytes
    assert "already checkpoints" in plan.summary.notes[0]


def test_a_budget_below_a_models_own_checkpoints_names_them():
    with pytest.raises(gradcost.BudgetError, match="gradient_checkpointing=False"):
        Trainee(partial(checkpointing_itself, False)).plan(step_budget="10%")
