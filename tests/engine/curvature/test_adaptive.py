"""`NewtonCG(alpha="auto")` trains with no setting given."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradcost
from gradcost.engine.models import build_workload
from gradcost.spec import parse_spec
from gradcost.wire import Request
from tests.support.measuring import profile_of
from tests.support.specs import MLP


def quadrants(count):
    x = torch.randn(count, 4)
    return x, (x[:, 0] * x[:, 1] > 0) + 2 * (x[:, 2] > 0)


def sigmoids(*middle):
    torch.manual_seed(0)
    hidden = [nn.Linear(4, 16), *middle, nn.Sigmoid(), nn.Linear(16, 16), nn.Sigmoid()]
    return nn.Sequential(*hidden, nn.Linear(16, 16), nn.Sigmoid(), nn.Linear(16, 4))


def accuracy(model, x, y):
    return (model.eval()(x).argmax(1) == y).float().mean()


@pytest.mark.parametrize("scale", [1e-4, 1, 1e4])
def test_it_leaves_the_plateau_of_a_sigmoid_network_at_any_scale_of_the_loss(scale):
    model = sigmoids()
    newton = gradcost.NewtonCG(model, lambda *pair: scale * F.cross_entropy(*pair), alpha="auto")
    for _ in range(60):
        newton.step(*quadrants(256))
    assert accuracy(model, *quadrants(2000)) > 0.93
    assert newton.curvature == {
        "mode": "abs",
        "exact": False,
        "average_input_jacobian": False,
        "average_parameter_jacobian": False,
        "sub_blocks": 1,
    }


@pytest.mark.parametrize(("dtype", "lr"), [(torch.bfloat16, 0.1), (torch.float32, 1e-9)])
def test_a_gain_that_rounding_hides_does_not_stall_it(dtype, lr):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 4)).to(dtype)
    (x, y), newton = quadrants(64), gradcost.NewtonCG(model, F.cross_entropy, lr, "auto")
    assert [newton.step(x.to(dtype), y) for _ in range(60)][-1] < 0.05


def test_it_chooses_again_when_the_model_changes():
    model = sigmoids(nn.LayerNorm(16))
    model[:2].requires_grad_(False)
    newton, modes = gradcost.NewtonCG(model, F.cross_entropy, alpha="auto"), []
    for _ in range(2):
        newton.step(*quadrants(32))
        modes.append(newton.curvature["mode"])
        model.requires_grad_()
    assert modes == ["abs", "ggn"]


def test_batches_that_can_be_learnt_by_heart_raise_the_damping():
    torch.manual_seed(0)
    x, teacher, model = torch.randn(2000, 40), torch.randn(40, 5), nn.Linear(40, 5)
    y = (x @ teacher).argmax(1)
    newton = gradcost.NewtonCG(model, F.cross_entropy, alpha="auto")
    dampings = []
    for rows in torch.arange(2000).split(20):
        newton.step(x[rows], y[rows])
        dampings.append(newton.damping)
    assert dampings[-1] > 100 * dampings[0] and accuracy(model, x, y) > 0.8


@pytest.mark.parametrize(
    ("middle", "given", "expected"),
    [
        ([nn.LayerNorm(16)], {}, {"mode": "ggn", "exact": False}),
        ([nn.BatchNorm1d(16)], {}, {"mode": "ggn", "exact": True}),
        ([], {"mode": "clip", "average_input_jacobian": True}, {"exact": False}),
    ],
)
def test_it_chooses_what_the_model_allows_and_keeps_what_was_given(middle, given, expected):
    newton = gradcost.NewtonCG(sigmoids(*middle), F.cross_entropy, alpha="auto", **given)
    batch = quadrants(64)
    losses = [float(newton.step(*batch)) for _ in range(4)]
    assert losses == sorted(set(losses), reverse=True)
    assert newton.curvature.items() >= (given | expected).items()


def test_a_step_leaves_the_buffers_generators_and_batch_as_one_forward_pass_does():
    model = nn.Sequential(nn.LeakyReLU(0.5, True), sigmoids(nn.BatchNorm1d(16), nn.Dropout(0.3)))
    newton = gradcost.NewtonCG(model, F.cross_entropy, alpha="auto", cg_iterations=5)
    for x, y in (quadrants(32), quadrants(32)):
        twin = copy.deepcopy(model)
        with torch.random.fork_rng():
            expected, state = F.cross_entropy(twin(x.clone()), y), torch.get_rng_state()
        before = torch.get_rng_state()
        assert newton.step(x, y) == expected and torch.equal(torch.get_rng_state(), state)
        torch.testing.assert_close([*model.buffers()], [*twin.buffers()], rtol=0, atol=0)
        torch.set_rng_state(before)
        assert F.cross_entropy(model(x), y) < expected


def test_a_failure_in_a_trial_or_a_step_without_gain_changes_no_parameter():
    model, batch = sigmoids(), quadrants(16)
    before = copy.deepcopy(model.state_dict())

    def interrupted(output, target):
        if not torch.is_grad_enabled():
            raise KeyboardInterrupt
        return F.cross_entropy(output, target)

    def never_lower(output, target):
        return F.cross_entropy(output, target) + (0 if torch.is_grad_enabled() else torch.nan)

    with pytest.raises(KeyboardInterrupt):
        gradcost.NewtonCG(model, interrupted, alpha="auto").step(*batch)
    gradcost.NewtonCG(model, never_lower, alpha="auto").step(*batch)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_job_that_was_stored_takes_the_steps_of_the_library():
    strategy = {"kind": "hbp", "newton": True, "alpha": "auto"}
    stored = parse_spec({"model": MLP, "strategy": strategy}).model_dump(mode="json")["strategy"]
    profile = profile_of(MLP, strategy=stored, steps=2)
    work = build_workload(Request(spec=parse_spec({"model": MLP})))
    newton = gradcost.NewtonCG(work.model, work.loss, alpha="auto")
    losses = profile.strategy["losses"]
    assert losses == [float(newton.step(work.inputs, work.target)) for _ in losses]
    assert losses[-1] < losses[0] / 2 and profile.check.passed
    assert profile.memory.leak_bytes_per_step == 0
    assert "mode abs, average_input_jacobian: false" in " ".join(profile.notes)
