import random
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradcost
from gradcost import PipelineError, SpecError
from gradcost.engine.models import Workload
from gradcost.engine.techniques.pipeline.cutting import Cutting
from gradcost.engine.techniques.pipeline.stages import stages_of
from tests.support import split_cases
from tests.support.measuring import line_of
from tests.support.pipelines import built
from tests.support.split_cases import Reversed, Wired


def in_turn(stages, inputs):
    value = stages[0](**inputs) if isinstance(inputs, dict) else stages[0](inputs)
    for stage in stages[1:]:
        value = stage(*value) if isinstance(value, tuple) else stage(value)
    return value


def results(workload, forward):
    torch.manual_seed(1)
    workload.model.zero_grad()
    loss = workload.loss_of(forward(workload.with_tensors(torch.clone).inputs))
    loss.backward()
    gradients = {name: p.grad for name, p in workload.model.named_parameters()}
    return loss.detach(), gradients, dict(workload.model.named_buffers())


def plainly(model):
    return lambda inputs: Workload(model=model, inputs=inputs).forward()


CASES = ["skips", "in_place", "tied", "partly_frozen", "structured", "normalised", "recurrent"]


@pytest.mark.parametrize("case", [*CASES, "dropping", "straight_through", "unexportable"])
def test_a_cut_at_any_cut_point_changes_nothing(case):
    workload, plain = built(case), built(case)
    programs = gradcost.split(workload.model, workload.inputs, 1)[0].cutting.programs
    points = sorted(programs.first.cut_points)
    assert len(points) >= 7
    for cuts in [*([at] for at in points), points]:
        cutting = Cutting(programs, cuts)
        stages = stages_of(cutting, workload.inputs)
        actual = results(workload, lambda inputs, stages=stages: apart(stages, inputs))
        torch.testing.assert_close(actual, results(plain, plainly(plain.model)), rtol=0, atol=1e-13)


def apart(stages, inputs):
    """With copies in between, as other processes would get."""
    value = inputs
    for stage in stages:
        value = Workload(model=stage, inputs=stage(value)).with_tensors(torch.clone).inputs
    return value


def test_splitting_leaves_the_model_and_the_random_state_alone():
    for case in ("normalised", "dropping", "unexportable", "in_place"):
        workload, plain = built(case), built(case)
        before = torch.get_rng_state()
        gradcost.split(workload.model, workload.inputs)
        assert torch.equal(torch.get_rng_state(), before)
        assert torch.equal(workload.inputs, plain.inputs)
        assert all(parameter.grad is None for parameter in workload.model.parameters())
        torch.testing.assert_close(workload.model.state_dict(), plain.model.state_dict())


def test_stages_share_the_models_state_under_its_names():
    workload = built(("language_model", "gpt2"))
    model = workload.model
    stages = gradcost.split(model, workload.inputs, stages=4, balance="size")
    merged = {key: value for stage in stages for key, value in stage.state_dict().items()}
    assert merged.keys() == model.state_dict().keys()
    holders = [
        i for i, s in enumerate(stages) if any(p is model.lm_head.weight for p in s.parameters())
    ]
    assert holders == [0, 3]
    assert (
        sum(len(list(stage.parameters())) for stage in stages) == len(list(model.parameters())) + 1
    )
    torch.testing.assert_close(in_turn(stages, workload.inputs).logits, workload.forward().logits)


def test_moving_a_stage_moves_the_models_buffers_too():
    workload = built("normalised")
    stages = gradcost.split(workload.model, workload.inputs, balance=["2"])
    for stage in stages:
        stage.float()
    assert workload.model[3][1].running_mean.dtype == torch.float32
    assert in_turn(stages, workload.inputs.float()).dtype == torch.float32


def test_stages_follow_eval_mode_and_any_batch_size():
    workload = built("dropping")
    stages = gradcost.split(workload.model, workload.inputs, stages=3)
    stages[1].eval()
    for size in (10, 1, 3):
        x = workload.inputs[:size]
        torch.testing.assert_close(in_turn(stages, x), workload.model(x))


def test_a_later_stage_alone_finds_its_batch_size_and_refuses_other_shapes():
    model = Wired(2, lambda m, x: m.layers[1](m.layers[0](x)).view(len(x), 2, 3))
    last = gradcost.split(model, torch.randn(4, 6), balance=["layers.1"])[1]
    assert last(torch.randn(7, 6)).shape == (7, 2, 3)
    with pytest.raises(PipelineError, match=r"but got \[\(4, 12\)\]"):
        last(torch.randn(4, 12))


def test_a_model_that_does_not_export_is_refused_with_its_line(capfd):
    workload = built("branching")
    with pytest.raises(PipelineError, match="depends on the values in a tensor") as refusal:
        gradcost.split(workload.model, workload.inputs)
    assert line_of(split_cases._branch, "Export stops here") in str(refusal.value)
    assert capfd.readouterr() == ("", "")


def counts(model, x):
    model.calls += 1
    return model.layers[0](x) * model.calls


def hooks(model, x):
    hidden = model.layers[0](x)
    hidden.register_hook(torch.neg)
    return model.layers[1](hidden)


class Decorated(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx, x):
        return x.round()


class Nameless(torch.autograd.Function):
    forward = staticmethod(partial(lambda x: x.round()))
    setup_context = staticmethod(lambda ctx, inputs, output: None)


@pytest.mark.parametrize(
    ("wiring", "words"),
    [
        (lambda m, x: Decorated.apply(m.layers[0](x)), "autograd function Decorated"),
        (lambda m, x: Nameless.apply(m.layers[0](x)), "backward of its autograd function"),
        (
            lambda m, x: Reversed.apply(m.layers[0](x), m.layers[1].weight),
            "autograd function Reversed",
        ),
        (lambda m, x: m.layers[0](x) * random.random(), "random numbers"),
        (counts, "changes the attribute calls"),
        (lambda m, x: m.log.append(x) or x + 1, "changes the attribute log"),
        (lambda m, x: setattr(m, "training", False) or x + 1, "changes the attribute training"),
        (lambda m, x: setattr(m, "aux", x.sum()) or x + 1, "stores a result in the attribute aux"),
        (lambda m, x: setattr(m.layers[0].bias, "data", x[0]) or x + 1, "`.data`"),
        (lambda m, x: x @ m.log[0], "through a plain list"),
        (hooks, "hook on a gradient"),
        (lambda m, x: m.hooked(m.layers[0](x)), "backward hook of hooked"),
    ],
)
def test_what_export_would_lose_without_a_word_is_refused(wiring, words):
    model = Wired(2, wiring)
    model.calls, model.hooked, model.log = 0, nn.Tanh(), [model.layers[0].weight]
    model.hooked.register_full_backward_hook(lambda *_: None)
    with pytest.raises(PipelineError, match=words):
        gradcost.split(model, torch.randn(4, 6))
    assert (model.calls, len(model.log), model.training) == (0, 1, True)


def test_a_models_own_checkpoints_are_lost_with_a_warning():
    model = Wired(2, lambda m, x: m.layers[1](checkpoint(m.layers[0], x, use_reentrant=False)))
    with pytest.warns(UserWarning, match="torch.utils.checkpoint"):
        gradcost.split(model, torch.randn(4, 6))


def test_hooks_that_a_model_installs_for_itself_are_followed():
    workload = built(("language_model", "llama"))
    inputs = workload.inputs | {"output_hidden_states": True}
    stages = gradcost.split(workload.model, inputs, balance=["model.layers.1"])
    torch.testing.assert_close(
        in_turn(stages, inputs).hidden_states, workload.model(**inputs).hidden_states
    )


@pytest.mark.parametrize(
    ("case", "keywords", "words"),
    [
        ("stack", {"stages": 17}, "17 parts, but it has 15 cut points"),
        ("unexportable", {"stages": 9}, "7 cut points.*only between its children, because"),
        ("stack", {"balance": ["layer.3"]}, "no module 'layer.3'. Did you mean 'layers.3'"),
        ("stack", {"balance": ["layers.0"]}, "runs first"),
        ("stack", {"balance": ["layers.3"], "stages": 4}, "names 1 modules.*4 stages need 3"),
        ("stack", {"balance": "speed"}, "Valid: time, size. Or list the modules"),
        ("partly_frozen", {"balance": ["layers.9"]}, "runs no op"),
        ("normalised", {"balance": ["2", "2.0"]}, "start at the same op"),
        ("unexportable", {"balance": ["2.layer"]}, "inside a child"),
    ],
)
def test_a_cut_that_cannot_be_made_is_refused(case, keywords, words):
    workload = built(case)
    with pytest.raises(SpecError, match=words):
        gradcost.split(workload.model, workload.inputs, **keywords)


def test_cuts_by_time_under_torchrun_need_the_process_group(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    workload = built("stack")
    with pytest.raises(SpecError, match="init_process_group first"):
        gradcost.split(workload.model, workload.inputs)


def test_a_recording_of_the_stages_has_the_models_modules_and_lines():
    workload = built("stack")
    stages = gradcost.split(workload.model, workload.inputs)

    def places(forward):
        with gradcost.record(workload.model) as r:
            forward(workload.inputs).sum().backward()
        names = ("aten::linear", "aten::tanh", "AddmmBackward0", "TanhBackward0")
        return sorted((c.name, c.module, c.source) for c in r.calls if c.name in names)

    assert places(lambda x: in_turn(stages, x)) == places(workload.model)
