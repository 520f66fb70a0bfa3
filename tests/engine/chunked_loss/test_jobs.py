"""The chunked loss on library models, in jobs, and beside other techniques."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file

import gradcost
from benchmarks import chunked_loss as benchmark
from gradcost import SpecError
from gradcost.engine.models.zoo.gpt import gpt
from gradcost.engine.run import run
from gradcost.engine.techniques.chunked_loss import kernel
from gradcost.fit import solve
from gradcost.fit.snippet import snippet_of
from gradcost.spec import parse_spec
from gradcost.spec.fit import parse_question
from gradcost.wire import Request
from tests.support.measuring import profile_of, result_of, yardstick_peak

ARGS = {"layers": 2, "width": 16, "seq_len": 64, "vocab": 4000}
GPT = {"kind": "zoo", "name": "gpt", "args": ARGS}
LOGITS_BYTES = 4 * 8 * 64 * 4000
WAYS = {
    "alone": {},
    "in slices": {"accumulate": 3},
    "checkpoint": {"strategy": "checkpoint"},
    "blocks": {"strategy": {"kind": "checkpoint", "policy": "blocks"}},
    "autocast": {"precision": "amp-bf16", "optimizer": "adamw", "clip_norm": 1},
    "kept outputs": {"keep_outputs": True},
}


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "granite", "phi", "gpt2", "mixtral"])
def test_it_takes_effect_on_an_unmodified_architecture(model_type):
    took_effect, error = benchmark.on_architecture(model_type)
    assert took_effect and error < 1e-5


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "bert", "num_hidden_layers": 1, "hidden_size": 24, "intermediate_size": 8},
        {"model_type": "t5", "num_layers": 1, "d_model": 16, "d_ff": 8, "num_heads": 1},
    ],
    ids=lambda config: config["model_type"],
)
def test_masked_and_sequence_to_sequence_models_are_chunked_too(config):
    model = {"kind": "hf", "config": config | {"vocab_size": 999}, "seq_len": 16}
    profile = profile_of(model, chunked_loss=True)
    assert profile.check.passed and not [note for note in profile.notes if "chunked" in note]


@pytest.mark.parametrize("way", WAYS)
def test_a_job_has_the_plain_gradients_and_never_holds_the_logits(way, tmp_path):
    fields = WAYS[way]
    chunked = profile_of(GPT, tmp_path / "chunked", chunked_loss=True, **fields)
    plain = profile_of(GPT, tmp_path / "plain", **fields)
    tolerance = {"rtol": 0, "atol": 3e-3 if way == "autocast" else 1e-6}
    torch.testing.assert_close(
        *(load_file(tmp_path / n) for n in ("chunked", "plain")), **tolerance
    )
    assert chunked.check.passed and "The chunked loss" in chunked.check.note
    assert chunked.check.adds_up == plain.check.adds_up
    assert not [note for note in chunked.notes if "chunked" in note]
    assert chunked.memory.step_peak_bytes < min(LOGITS_BYTES, plain.memory.step_peak_bytes / 2)
    assert chunked.memory.leak_bytes_per_step == 0
    estimate = profile_of(GPT, chunked_loss=True, estimate=True, **fields)
    assert estimate.memory.peak_bytes == pytest.approx(chunked.memory.peak_bytes, rel=0.01)


def test_a_job_has_the_bytes_of_the_same_step_written_by_hand():
    model, x, y, loss_fn = gpt(8, **ARGS).values()

    def step():
        with gradcost.chunked_loss(model):
            loss = loss_fn(model(x), y)
        loss.backward()

    assert profile_of(GPT, chunked_loss=True).memory.step_peak_bytes == yardstick_peak(model, step)


def test_the_check_fails_where_the_gradients_are_wrong(monkeypatch):
    right = kernel._Sweep._multiply_out
    monkeypatch.setattr(kernel._Sweep, "_multiply_out", lambda s, g, *a: right(s, 1.01 * g, *a))
    result = result_of(GPT, chunked_loss=True, strategy="checkpoint")
    assert (
        result.failure.kind == "check_failed" and "chunked loss differs" in result.failure.message
    )


def test_a_job_says_why_it_had_no_effect():
    layer = {"type": "Linear", "in_features": 4, "out_features": 3}
    model = {"kind": "layers", "input_shape": [4], "layers": [layer]}
    profile = profile_of(model, chunked_loss=True, loss="mse")
    assert (
        "chunked_loss had no effect, because mse_loss needs the whole output of the module '0'."
        in profile.notes
    )
    assert profile.check.passed is None


@pytest.mark.parametrize(
    "fields", [{"strategy": "hbp"}, {"strategy": "pipeline"}, {"backward": False}], ids=str
)
def test_what_it_cannot_go_with_is_refused_by_name(fields):
    with pytest.raises(SpecError, match=r"^chunked_loss: is true, but"):
        parse_spec({"model": GPT, "chunked_loss": True, **fields})


@pytest.mark.filterwarnings("error::gradcost.ChunkedLossWarning", "error::gradcost.BudgetWarning")
@pytest.mark.parametrize("options", [{}, {"label_smoothing_factor": 0.1}], ids=str)
def test_a_trainer_ends_with_the_same_weights(options, tmp_path):
    def trained(around):
        model = benchmark.causal("gpt2", vocab_size=300, n_embd=16, n_layer=2, n_head=2)
        data = [{"input_ids": row, "labels": row} for row in torch.randint(300, (16, 32))]
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=2, gradient_accumulation_steps=2, per_device_train_batch_size=4,
            optim="sgd", learning_rate=0.1, use_cpu=True, report_to=[], **options,
        )  # fmt: skip
        trainer = transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data)
        with around(model) as block, gradcost.auto_checkpoint(model, policy="memory"):
            trainer.train()
            loss = trainer.evaluate()["eval_loss"]
        return block, [loss, *model.parameters()]

    block, actual = trained(gradcost.chunked_loss)
    torch.testing.assert_close(
        actual, trained(lambda model: nullcontext())[1], rtol=1e-5, atol=1e-6
    )
    assert block.losses >= 6 and not block.whole_logits


def test_a_fit_finds_it_and_its_snippet_keeps_to_the_budget():
    def runner(spec, purpose):
        result = run(Request(spec=spec))
        return SimpleNamespace(profile=result.profile, failure=result.failure)

    spec = {"model": GPT, "batch_size": 2, "device": "cpu"}
    budget = profile_of(**spec, estimate=True).memory.peak_bytes // 2
    fit = solve(parse_question({"spec": spec, "budget": budget, "runs": 0}), runner)
    assert fit.best.title == "plain with a chunked loss"
    model, x, y, loss_fn = gpt(2, **ARGS).values()
    names = {"model": model, "batch": (x, y), "compute_loss": lambda x, y: loss_fn(model(x), y)}
    exec(fit.snippet, names)
    resident_bytes = sum(tensor.nbytes for tensor in (*model.parameters(), x, y))
    peak_bytes = resident_bytes + yardstick_peak(model, lambda: names["train_step"](x, y))
    assert peak_bytes == pytest.approx(fit.best.peak_bytes, rel=0.01)


@pytest.mark.filterwarnings("error::gradcost.ChunkedLossWarning")
def test_its_snippet_goes_with_slices_and_a_plan():
    fields = {"accumulate": 2, "strategy": {"kind": "checkpoint", "step_budget": LOGITS_BYTES // 3}}
    model, x, y, loss_fn = gpt(8, **ARGS, dropout=0).values()
    expected = torch.autograd.grad(loss_fn(model(x), y), [*model.parameters()])
    names = {"model": model, "batch": (x, y), "compute_loss": lambda x, y: loss_fn(model(x), y)}
    exec(snippet_of(parse_spec({"model": GPT, "chunked_loss": True, **fields}), "cpu"), names)
    names["train_step"](x, y)
    torch.testing.assert_close([p.grad for p in model.parameters()], expected)
    assert names["chunked"].losses and not names["chunked"].whole_logits
