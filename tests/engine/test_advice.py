"""Following a piece of advice saves about what it promised."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn

import gradcost
from benchmarks.chunked_loss import causal
from gradcost.engine.measure.advice.wording import with_change
from gradcost.report.html.standalone import standalone_page
from gradcost.report.text import profile_text
from tests.support.measuring import profile_of

SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}


def llama(vocabulary, seq_len=128, **more):
    config = {"model_type": "llama", "vocab_size": vocabulary, "num_attention_heads": 4, **SIZES}
    return {"model": {"kind": "hf", "config": config | more, "seq_len": seq_len}}


def zoo(name, **args):
    return {"model": {"kind": "zoo", "name": name, "args": args}}


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        (llama(4000) | {"keep_outputs": True}, "chunked_loss"),
        (llama(4000) | {"keep_outputs": True}, "keep_outputs"),
        (llama(2000, 32) | {"keep_outputs": True}, "chunked_loss"),
        (llama(8000) | {"precision": "amp-bf16", "device": "cuda"}, "chunked_loss"),
        (llama(10, intermediate_size=4) | {"keep_outputs": True}, "model"),
        (llama(8000, 8), "optimizer"),
        (llama(40_000, 8) | {"device": "cuda", "optimizer": {"kind": "adam"}}, "optimizer"),
        (zoo("gpt", layers=3, seq_len=64), "strategy"),
        (zoo("unet", size=64), "strategy"),
    ],
)
def test_a_jobs_advice_saves_what_it_says(fields, field):
    fields = {"batch_size": 4, "optimizer": {"kind": "adamw"}, "estimate": True} | fields
    profile = profile_of(**fields)
    followed = [advice for advice in profile.advice if field in advice.change]
    assert followed and len(profile.advice) <= 3
    for advice in followed:
        after = profile_of(**with_change(fields, advice.change))
        saved_bytes = profile.memory.peak_bytes - after.memory.peak_bytes
        assert saved_bytes == pytest.approx(advice.bytes, rel=0.15)
        assert advice.change not in [own.change for own in after.advice]


@pytest.mark.parametrize("more", [{}, {"lora": 2}, {"quantize": "nf4"}], ids=str)
def test_the_chunked_loss_is_only_advised_for_a_head_that_it_can_take(more):
    layers = [{"type": "Linear", "in_features": 64, "out_features": size} for size in (64, 2000)]
    model = {"kind": "layers", "input_shape": [64], "layers": layers}
    advice = profile_of(model=model, batch_size=1024, estimate=True, **more).advice
    assert any("chunked_loss" in own.change for own in advice) == (not more)


def watched(model, step, around=nullcontext):
    optimizer = torch.optim.SGD(model.parameters())
    with gradcost.watch(steps=3) as watch, around():
        for _ in range(3):
            step(optimizer)
    model.zero_grad()
    return watch.profile


def assert_kept_promise(before, after, words):
    (advice,) = [advice for advice in before.advice if words in advice.message]
    saved_bytes = before.memory.peak_bytes - after.memory.peak_bytes
    assert not advice.change and saved_bytes == pytest.approx(advice.bytes, rel=0.15)


def test_a_loop_is_told_to_let_go_of_its_outputs_and_to_chunk_its_loss():
    model = causal("llama", vocab_size=4000, num_attention_heads=4, **SIZES)
    tokens, kept = torch.randint(4000, (4, 128)), {}

    def tidy(optimizer):
        optimizer.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()

    def keeping(optimizer):
        optimizer.zero_grad()
        kept["outputs"] = model(tokens, labels=tokens)
        kept["outputs"].loss.backward()
        optimizer.step()

    plain, chunked = (
        watched(model, tidy),
        watched(model, tidy, lambda: gradcost.chunked_loss(model)),
    )
    assert_kept_promise(plain, chunked, "gradcost.chunked_loss(model)")
    assert_kept_promise(watched(model, keeping), plain, "Keep only the loss")


def test_a_loop_is_told_to_clear_its_gradients_before_the_forward_pass():
    class Wide(nn.Linear):
        def forward(self, x):
            scale = torch.ones(1_000_000).mean()
            return super().forward(x).sum() * scale

    model, x = Wide(500, 500), torch.ones(500)

    def step(optimizer, is_early):
        if is_early:
            optimizer.zero_grad()
        loss = model(x)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    late, early = (watched(model, lambda own, b=b: step(own, b)) for b in (False, True))
    assert_kept_promise(late, early, "zero_grad")
    assert early.advice == []


@pytest.mark.parametrize("width", [100, 1000])
def test_fusing_adam_does_not_save_another_optimizers_temporaries(width):
    def loop(fused):
        large, other = (nn.Parameter(torch.ones(size, size)) for size in (900, width))
        optimizers = torch.optim.Adam([large], fused=fused), torch.optim.RMSprop([other])
        with gradcost.watch(steps=3) as watch:
            for _ in range(3):
                (large.sum() + other.sum()).backward()
                for optimizer in optimizers:
                    optimizer.step()
        return watch.profile

    plain, fused = loop(False), loop(True)
    saved_bytes = plain.memory.peak_bytes - fused.memory.peak_bytes
    promised = [advice.bytes for advice in plain.advice if "fused=True" in advice.message]
    assert promised == [pytest.approx(saved_bytes, rel=0.15)]


def test_every_report_ends_with_it_and_it_stays_text(mlp_profile):
    advice = gradcost.profile.Advice(message="Try <b>this</b>\x1b[2J.", change={}, bytes=1000)
    profile = mlp_profile.model_copy(update={"advice": [advice]})
    last = profile_text(profile).splitlines()[-1]
    assert last.startswith("  1. Saves about 1.0 kB") and "\x1b" not in last
    assert "Try &lt;b&gt;this&lt;/b&gt;" in standalone_page(profile)
