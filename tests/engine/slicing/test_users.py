"""Every user of slicing gives the whole batch's gradients, or says that it may not.

Each seed draws a batch, its padding, the way in which the loss is returned, and a number of slices.
"""

import warnings

import pytest
import torch
from safetensors.torch import load_file

import gradcost
from gradcost.engine.models import Workload
from gradcost.fit.snippet import snippet_of
from gradcost.spec import parse_spec
from tests.support.losses import LOSSES, assert_right_or_told, case, drawn, whole_gradients
from tests.support.measuring import profile_of
from tests.support.pipelines import own_tensors
from tests.support.specs import MLP

each_loss = pytest.mark.parametrize("loss", LOSSES)


def said_by(work):
    with warnings.catch_warnings(record=True, action="always") as caught:
        work()
    return [str(w.message) for w in caught if w.category is gradcost.SlicingWarning]


def gradients_of(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def users_names(arguments):
    made = Workload(**case(**arguments))
    if made.loss is None:
        return {"model": made.model, "batch": made.inputs, "compute_loss": made.model}
    return {
        "model": made.model,
        "batch": (made.inputs, made.target),
        "compute_loss": lambda x, y: made.loss(made.model(x), y),
    }


@each_loss
def test_microbatches(loss):
    def step(names, count):
        for piece in gradcost.microbatches(**names, count=count):
            piece.loss().backward()

    for seed in range(6):
        arguments, count = drawn(loss, seed)
        names = users_names(arguments)
        said = said_by(lambda: step(names, count))  # noqa: B023
        assert_right_or_told(loss, gradients_of(names["model"]), whole_gradients(**arguments), said)


@each_loss
def test_a_fits_snippet_also_on_its_next_batch(loss):
    arguments, count = drawn(loss, 6)
    names = users_names(arguments)
    exec(snippet_of(parse_spec({"model": MLP, "accumulate": count}), "cpu"), names)
    x, y = names["batch"]
    said_by(lambda: names["train_step"](x, y.flip(0).roll(1, 0)))
    said = said_by(lambda: names["train_step"](x, y))
    assert_right_or_told(loss, gradients_of(names["model"]), whole_gradients(**arguments), said)


@each_loss
def test_a_job_that_accumulates(loss, tmp_path):
    arguments, count = drawn(loss, 7)
    model = {"kind": "python", "factory": "tests.support.losses:case", "args": arguments}
    profile = profile_of(model, tmp_path / "g", accumulate=count)
    gradients = {key.removeprefix("grad/"): t for key, t in load_file(tmp_path / "g").items()}
    assert (profile.check.adds_up is True) == (not profile.notes)
    assert_right_or_told(loss, gradients, whole_gradients(**arguments), profile.notes)


def _through_a_pipeline(loss, seed):
    arguments, count = drawn(loss, seed)
    made = Workload(**case(**arguments))
    example = made.with_tensors(lambda tensor: tensor[:2]).inputs
    try:
        stages = gradcost.split(made.model, example, balance=["body.2"])
        schedule = ("1f1b", "gpipe", "zero-bubble")[seed % 3 if count % 2 == 0 else 0]
        pipeline = gradcost.Pipeline(stages, made.loss, microbatches=count, schedule=schedule)
        said = said_by(lambda: pipeline.step(made.inputs, made.target))
    except gradcost.PipelineError as error:
        assert made.loss is None and "does not export" in str(error)
        return None
    return {name: tensor.numpy() for name, tensor in own_tensors(pipeline).items()}, said


@each_loss
def test_a_pipeline(ranks, loss):
    results = [ranks(2).run(_through_a_pipeline, loss, seed) for seed in (8, 9)]
    for seed, (first, last) in zip((8, 9), results, strict=True):
        if last is not None:
            gradients = {name: torch.tensor(array) for name, array in (first[0] | last[0]).items()}
            assert_right_or_told(loss, gradients, whole_gradients(**drawn(loss, seed)[0]), last[1])


@each_loss
def test_quantities_in_slices(loss):
    for seed in (10, 11):
        made = Workload(**case(loss, seed))
        given = made.model, made.loss, made.inputs, made.target, "grad"
        with pytest.raises(gradcost.BudgetError) as least:
            gradcost.quantities(*given, step_budget=1)
        try:
            found = gradcost.quantities(
                *given, step_budget=least.value.lowest_peak_bytes * seed // 9
            )
        except gradcost.CurvatureError as error:
            assert_right_or_told(loss, None, None, str(error))
        else:
            assert found.slice_size < len(made.inputs)
            assert_right_or_told(
                loss, dict(found["grad"]), whole_gradients(loss=loss, seed=seed), None
            )
