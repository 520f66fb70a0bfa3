"""Curvature on CUDA, held against the same on the CPU."""

import copy

import torch
from torch import nn

import gradcost
from gradcost.engine.models.zoo import FACTORIES
from tests.support import chains, sample_graphs
from tests.support.dense_curvature import assert_blocks_match
from tests.support.measuring import result_of

NEITHER = {"average_input_jacobian": False, "average_parameter_jacobian": False}
GPT = {"kind": "zoo", "name": "gpt", "args": {"layers": 2, "width": 64, "seq_len": 64}}


def lstm():
    return (3, 2), [nn.Linear(2, 2), chains.LastStep(nn.LSTM(2, 2, batch_first=True))]


def both_devices():
    for name, make in (chains.ELEMENTWISE | chains.GENERAL | {"lstm": lstm}).items():
        model, loss, x, y = chains.chain(make)
        mode = "abs" if name in chains.ELEMENTWISE else "hessian"
        yield mode, (model, loss, x, y), (copy.deepcopy(model).cuda(), loss, x.cuda(), y.cuda())


def test_blocks_are_those_of_the_cpu():
    for mode, host, device in both_devices():
        for fields in ({}, NEITHER, {"exact": True}):
            blocks = gradcost.hbp(*host, mode=mode, **fields)
            expected = {name: block.dense().cuda() for name, block in blocks.items()}
            assert_blocks_match(gradcost.hbp(*device, mode=mode, **fields), expected)


def test_newton_steps_are_those_of_the_cpu():
    for _, host, device in both_devices():
        for fields in ({}, NEITHER):
            for model, loss, x, y in (host, device):
                gradcost.NewtonCG(model, loss, alpha=0.2, cg_tolerance=1e-12, **fields).step(x, y)
            states = (case[0].state_dict() for case in (host, device))
            torch.testing.assert_close(*states, check_device=False)


def test_hbp_jobs_pass_their_check_and_leak_nothing():
    for model, strategy, precision in (
        ({"kind": "zoo", "name": "sigmoid_mlp"}, {"mode": "abs", "newton": True}, "fp32"),
        ({"kind": "zoo", "name": "cifar_3c3d"}, {}, "fp32"),
        ({"kind": "zoo", "name": "resnet56"}, {"exact": True}, "fp32"),
        (GPT, {"exact": True, "mode": "hessian"}, "amp-bf16"),
    ):
        strategy = {"kind": "hbp", **strategy}
        profile = result_of(model, strategy=strategy, device="cuda", precision=precision).profile
        print(f"  {model['name']}: {profile.check} {profile.notes}")
        assert (profile.check.passed, profile.memory.leak_bytes_per_step) == (True, 0)
        assert sum(f.self_seconds for f in profile.functions if f.phase == "curvature") > 0


def test_a_matrix_beyond_the_processs_share_of_the_gpu_is_refused():
    work = FACTORIES["cifar_3c3d"]()
    case = work["model"].cuda(), work["loss"], work["inputs"].cuda(), work["target"].cuda()
    torch.cuda.set_per_process_memory_fraction(5e9 / torch.cuda.mem_get_info()[1])
    try:
        gradcost.hbp(*case)
    except gradcost.CurvatureError as error:
        assert "0 (Conv2d) puts out 50,176" in str(error)
    else:
        raise AssertionError("it fits")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_quantities_are_those_of_the_cpu():
    names = ["batch_grad", "batch_l2", "variance", "diag_ggn", "diag_ggn_mc", "kflr"]
    for name, make in (chains.ELEMENTWISE | sample_graphs.BY_RULES | sample_graphs.GENERAL).items():
        model, loss, x, y = chains.chain(make)
        found = []
        for device in ("cpu", "cuda"):
            torch.manual_seed(0)
            found.append(
                dict(gradcost.quantities(model.to(device), loss, x.to(device), y.to(device), names))
            )
        torch.testing.assert_close(*found, check_device=False, msg=lambda m, n=name: f"{n}: {m}")


def test_quantities_jobs_pass_their_check_within_their_budget():
    for model, names, fields in (
        ({"kind": "zoo", "name": "resnet56"}, ["variance", "diag_ggn"], {"eval_mode": True}),
        ({"kind": "zoo", "name": "cifar_3c3d"}, ["kflr", "batch_l2"], {}),
        (GPT, ["variance", "kfac"], {}),
        (GPT, ["variance", "diag_ggn_mc"], {"precision": "amp-bf16"}),
    ):
        strategy = {"kind": "quantities", "names": names, "step_budget": "70%"}
        result = result_of(model, strategy=strategy, device="cuda", batch_size=256, **fields)
        profile, summary = result.profile, result.profile.strategy
        print(f"  {model['name']}: {profile.check.max_error} {profile.notes} {result.failure}")
        print(f"  {summary['slice_size']} {summary['peak_multiple']} {summary['time_multiple']}")
        assert (result.failure, profile.check.passed) == (None, True)
        assert profile.memory.leak_bytes_per_step == 0
