"""`gradcost.Pipeline` on real processes. The functions that start with `_` run on each rank."""

import random
import warnings
from dataclasses import replace
from functools import cache

import pytest
import torch
from torch import distributed, nn

import gradcost
from benchmarks.ranks import RankError
from gradcost import PipelineError, SpecError
from gradcost.engine.techniques.pipeline.cutting import Cutting, Programs
from gradcost.engine.techniques.pipeline.graph.balance import cuts_by_size
from gradcost.engine.techniques.pipeline.graph.survey import survey
from gradcost.engine.techniques.pipeline.job.messages import packed, unpacked
from gradcost.engine.techniques.pipeline.stages import stages_of
from tests.support import split_cases
from tests.support.pipelines import (
    assert_like,
    built,
    microbatches,
    own_tensors,
    pipeline_of,
    plain_step,
    refused,
)

SCHEDULES = ["gpipe", "1f1b", "interleaved", "zero-bubble"]
HOST = torch.device("cpu")


def _steps_like_plain(case, **flow):
    """Two steps: the second remembers the shapes, and adds to the first's gradients."""
    workload, plain = built(case), built(case)
    pipeline = pipeline_of(workload, **flow)
    for _ in range(2):
        loss = pipeline.step(workload.inputs, workload.target)
        expected = plain_step(plain, flow.get("microbatches", 4))
        names = assert_like(pipeline, plain.model)
        assert (loss is not None) == pipeline.is_last
        if pipeline.is_last:
            torch.testing.assert_close(loss, expected, rtol=0, atol=1e-12)
    return names


HARD = ["skips", "in_place", "tied", "partly_frozen", "structured", "normalised", "recurrent"]


@pytest.mark.parametrize("case", [*HARD, "unexportable"])
@pytest.mark.parametrize(
    ("count", "schedule", "checkpoint"),
    [
        (2, "interleaved", "except_last"),
        (2, "zero-bubble", "never"),
        (3, "gpipe", "always"),
        (4, "1f1b", "never"),
    ],
)
def test_hard_cases_give_the_unsplit_gradients_and_buffers(
    ranks, case, count, schedule, checkpoint
):
    names = ranks(count).run(_steps_like_plain, case, schedule=schedule, checkpoint=checkpoint)
    assert set().union(*names) >= built(case).model.state_dict().keys()


def test_one_process_runs_both_parts_of_an_interleaved_model(ranks):
    ranks(1).run(_steps_like_plain, "in_place", schedule="interleaved", microbatches=3)


def test_gpipe_takes_fewer_microbatches_than_stages(ranks):
    ranks(4).run(_steps_like_plain, "skips", schedule="gpipe", microbatches=1)


@cache
def exported_once(name):
    """Eight cuts and forty exports would take minutes."""
    workload = built(("library_model", name))
    programs, example = Programs(workload.model), microbatches(workload, 4)[0].inputs
    programs.signature(example, HOST)
    costs = survey(programs.first, programs.state, example, HOST)
    cuts = {parts: cuts_by_size(programs.first, costs, [1] * parts) for parts in (2, 4, 8)}
    pieces = microbatches(workload, 4)
    labels = [piece.inputs["labels"] if workload.loss is None else None for piece in pieces]
    counts = [1 if t is None else int((t[:, name != "bert" :] >= 0).sum()) for t in labels]
    for piece, count in zip(pieces, counts, strict=True):
        (piece.loss_of(piece.forward()) * (count / sum(counts))).backward()
    gradients = {
        key: p.grad.numpy() for key, p in workload.model.named_parameters(remove_duplicate=False)
    }
    return packed(programs.variants), cuts, gradients


def _largest_errors(name, variants, cuts, gradients):
    errors = {}
    for schedule in SCHEDULES:
        workload = built(("library_model", name))
        parts = distributed.get_world_size() * (2 if schedule == "interleaved" else 1)
        cutting = Cutting(Programs(workload.model, unpacked(variants)), cuts[parts])
        example = microbatches(workload, 4)[0].inputs
        stages = stages_of(cutting, example)
        pipeline = gradcost.Pipeline(stages, workload.loss, schedule=schedule)
        pipeline.step(workload.inputs, workload.target)
        own = own_tensors(pipeline)
        errors[schedule] = {
            k: abs(own[k].numpy() - g).max() for k, g in gradients.items() if k in own
        }
    return errors


@pytest.mark.parametrize("name", ["gpt2", "llama", "bert", "resnet56", "unet"])
@pytest.mark.parametrize("count", [2, 4])
def test_library_models_give_the_unsplit_gradients_under_every_schedule(ranks, name, count):
    variants, cuts, gradients = exported_once(name)
    by_rank = ranks(count).run(_largest_errors, name, variants, cuts, gradients)
    for schedule in SCHEDULES:
        assert {key for errors in by_rank for key in errors[schedule]} == gradients.keys()
        assert max(e for errors in by_rank for e in errors[schedule].values()) <= 1e-12


def _like_the_whole_batch(case):
    workload, plain = built(case), built(case)
    pipeline = pipeline_of(workload, checkpoint="always")
    with warnings.catch_warnings(action="error", category=UserWarning):
        loss = pipeline.step(workload.inputs, workload.target)
    expected = plain_step(plain, 1)
    assert_like(pipeline, plain.model, 1e-10)
    if pipeline.is_last:
        torch.testing.assert_close(loss, expected)


LOSSES = ["called", "weighted", "masked", "summed", "per_sample", "picked", "clamped"]


@pytest.mark.parametrize(
    "case",
    [
        *(("tagger", loss) for loss in LOSSES),
        *(("own_loss", kind) for kind in ("mean", "sum", "divided", "masked", "per_sample")),
        *(("own_loss", kind, "picked") for kind in ("mean", "sum")),
        ("time_first",),
    ],
    ids="-".join,
)
def test_uneven_microbatches_add_up_to_the_whole_batch(ranks, case):
    ranks(2).run(_like_the_whole_batch, case)


def _warnings(case, weights=None):
    workload = built(case)
    with warnings.catch_warnings(record=True, action="always") as caught:
        pipeline_of(workload).step(workload.inputs, workload.target, weights)
    return " ".join(str(warning.message) for warning in caught)


@pytest.mark.parametrize("case", [("tagger", "mixed"), "contrastive"])
def test_a_loss_that_no_weights_can_match_is_warned_of(ranks, case):
    assert "may not add up" in ranks(2).run(_warnings, case)[1]
    assert "may not add up" not in ranks(2).run(_warnings, case, [0.25] * 4)[1]


def _follows_changes():
    workload, plain = built("tied"), built("tied")
    for model in (workload.model, plain.model):
        model.layers[0].weight.requires_grad_(False)
        model.scale, inner = 1.0, model.wiring
        model.wiring = lambda m, x, inner=inner: inner(m, x * m.scale)
    pipeline = pipeline_of(workload, balance=["layers.3"])
    changes = [
        lambda model: None,
        lambda model: model.requires_grad_(True),
        lambda model: model.layers[3].requires_grad_(False),
        lambda model: setattr(model, "scale", 0.5),
        lambda model: model.layers[1].register_forward_hook(lambda _, __, out: 2 * out),
    ]
    for size, change in zip((10, 10, 3, 1, 10), changes, strict=True):
        for model in (workload.model, plain.model):
            model.zero_grad()
            change(model)
        pipeline.step(workload.inputs[:size], workload.target[:size])
        plain_step(plain.with_tensors(lambda t, size=size: t[:size]), 1)
        norm = pipeline.clip_grad_norm_(0.01)
        torch.testing.assert_close(norm, nn.utils.clip_grad_norm_(plain.model.parameters(), 0.01))
        assert_like(pipeline, plain.model)


def test_steps_follow_freezing_attributes_hooks_and_a_short_last_batch(ranks):
    ranks(2).run(_follows_changes)


def _penalises(is_captured):
    workload = built("stack")
    captured = list(workload.model.parameters())

    def loss(output, _):
        weights = captured if is_captured else workload.model.parameters()
        return output.mean() + sum(weight.square().sum() for weight in weights)

    pipeline_of(replace(workload, loss=loss)).step(workload.inputs, workload.target)


@pytest.mark.parametrize("is_captured", [True, False])
def test_a_loss_that_uses_another_stages_weights_is_refused(ranks, is_captured):
    with pytest.raises(RankError, match=r"PipelineError: The loss uses .* another stage holds"):
        ranks(2).run(_penalises, is_captured)


def _same_with_and_without_checkpoints(case, schedule):
    results = []
    for checkpoint in ("never", "except_last", "always"):
        workload = built(case)
        pipeline = pipeline_of(workload, schedule=schedule, checkpoint=checkpoint)
        torch.manual_seed(distributed.get_rank())
        random.seed(distributed.get_rank())
        pipeline.step(workload.inputs, workload.target)
        results.append((own_tensors(pipeline), torch.get_rng_state(), random.random()))
    for result in results[1:]:
        torch.testing.assert_close(result, results[0], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("case", "schedule"), [("dropping", "1f1b"), ("dropping", "zero-bubble"), ("drawing", "gpipe")]
)
def test_recompute_draws_the_same_masks(ranks, case, schedule):
    ranks(2).run(_same_with_and_without_checkpoints, case, schedule)


def _deferred(case, checkpoint):
    workload, plain = built(case), built(case)
    seen = {m: [] for m in plain.model.modules() if isinstance(m, nn.BatchNorm1d)}
    hooks = [
        m.register_forward_pre_hook(lambda m, args: seen[m].append(args[0].detach())) for m in seen
    ]
    plain_step(plain, 4)
    for hook, (layer, inputs) in zip(hooks, seen.items(), strict=True):
        hook.remove()
        layer.reset_running_stats()
        layer(torch.cat(inputs))
    pipeline = pipeline_of(workload, deferred_batch_norm=True, checkpoint=checkpoint)
    pipeline.step(workload.inputs, workload.target)
    assert_like(pipeline, plain.model)


@pytest.mark.parametrize(
    ("case", "checkpoint"),
    [
        ("normalised", "never"),
        ("normalised", "always"),
        (("normalised", None), "always"),
        ("unexportable", "always"),
    ],
)
def test_deferred_batch_norm_updates_once_from_the_whole_batch(ranks, case, checkpoint):
    ranks(2).run(_deferred, case, checkpoint)


def _follows_modes():
    workload, plain = (built("normalised", torch.float32) for _ in range(2))
    x, y = workload.inputs, workload.target
    pipeline = pipeline_of(workload, checkpoint="always")
    with torch.autocast("cpu", torch.bfloat16):
        pipeline.step(x, y)
        outputs = pipeline.outputs(x)
    for piece in microbatches(plain, 4):
        with torch.autocast("cpu", torch.bfloat16):
            loss = piece.loss_of(piece.forward()) * (len(piece.inputs) / len(x))
        loss.backward()
    with torch.no_grad():
        for piece in microbatches(plain, 4):
            with torch.autocast("cpu", torch.bfloat16):
                piece.forward()
    assert_like(pipeline, plain.model, 1e-6)
    assert outputs is None or {output.dtype for output in outputs} == {torch.bfloat16}

    for model in (workload.model, plain.model):
        model.eval().zero_grad()
    with torch.no_grad():
        loss = pipeline.step(x[:5], y[:5])
        outputs = pipeline.outputs(x)
    assert_like(pipeline, plain.model, 1e-6)
    if pipeline.is_last:
        torch.testing.assert_close(torch.cat(outputs), plain.forward())
        torch.testing.assert_close(loss, plain.loss(plain.forward()[:5], y[:5]))


def test_stages_follow_autocast_eval_mode_grad_mode_and_a_smaller_batch(ranks):
    ranks(2).run(_follows_modes)


def _held_bytes():
    workload = built("stack")
    pipeline = pipeline_of(workload, balance=["layers.3"])
    real = [name for name, p in workload.model.named_parameters() if not p.is_meta]
    assert real == list(pipeline.state_dict())
    return sum(p.numel() for p in pipeline.parameters())


def test_a_rank_keeps_only_its_own_parameters(ranks):
    assert ranks(2).run(_held_bytes) == [3 * 42, 5 * 42]


def _refusals():
    workload = built("stack")
    stages = gradcost.split(workload.model, workload.inputs[:2], balance=["layers.4"])
    with refused(SpecError, "interleaved schedule on 2 processes needs 4"):
        gradcost.Pipeline(stages, schedule="interleaved")
    with refused(SpecError, "at least one for each of the 2 stages. Use 2"):
        gradcost.Pipeline(stages, microbatches=1)
    with refused(SpecError, "Did you mean 'gpipe'"):
        gradcost.Pipeline(stages, schedule="pipe")
    with refused(PipelineError, "all the stages"):
        gradcost.Pipeline(stages[::-1])
    with refused(PipelineError, "differ in their cuts or in their settings"):
        gradcost.Pipeline(stages, microbatches=4 + distributed.get_rank())
    workload = built("tied")
    workload.model.layers[0].weight.data += distributed.get_rank()
    with refused(PipelineError, "tied weight layers.0.weight differs"):
        pipeline_of(workload)


def test_refusals_name_the_way_out(ranks):
    ranks(2).run(_refusals)


def test_a_pipeline_needs_a_process_group():
    workload = built("stack")
    with pytest.raises(PipelineError, match="torchrun"):
        gradcost.Pipeline(gradcost.split(workload.model, workload.inputs, balance=["layers.4"]))


def _changes_shape():
    model = nn.Sequential(
        split_cases.Call(lambda layer, x: layer(x)[:, : 1 + int(x[0, 0] > 0)]),
        split_cases.Call(lambda layer, x: layer(x.sum(1, keepdim=True).expand(-1, 6))),
    )
    workload = replace(built("stack"), model=model.double())
    pipeline = pipeline_of(workload)
    for sign in (1, -1):
        pipeline.step(sign * workload.inputs, workload.target)


def test_a_shape_that_depends_on_data_is_refused_and_not_misread(ranks):
    with pytest.raises(
        Exception, match="If its shapes depend on the data, cut the model elsewhere"
    ):
        ranks(2).run(_changes_shape)


def _cuts_by_time():
    workload = built("stack")
    if distributed.get_rank():
        # Alone, this rank would see another first layer, and cut elsewhere.
        workload.model.layers[0].forward = lambda x: (
            x @ (torch.eye(6).double() + torch.zeros(900, 900).sum())
        )
    return gradcost.split(workload.model, workload.inputs)[0].cutting.cuts


def test_all_ranks_get_the_same_cuts_by_time(ranks):
    first, second = ranks(2).run(_cuts_by_time)
    assert first == second


def _on_stock_stages():
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    workload, plain = built("skips"), built("skips")
    rank, x, y = distributed.get_rank(), workload.inputs, workload.target
    # Split on the whole batch, and run on halves.
    own = gradcost.split(workload.model, x, stages=3, balance="size")[rank]
    schedule = ScheduleGPipe(PipelineStage(own, rank, 3, HOST), 2, workload.loss)
    schedule.step(*[x] * (rank == 0), target=y if rank == 2 else None)
    plain_step(plain, 2)
    for name, parameter in own.named_parameters():
        torch.testing.assert_close(parameter.grad, plain.model.get_parameter(name).grad)


def test_the_stages_run_on_torchs_own_pipeline_too(ranks):
    ranks(3).run(_on_stock_stages)
