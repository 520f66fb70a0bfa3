"""`gradcost fit` on models that it must never hold."""

import json

from benchmarks.fit_card import watched
from gradcost.cli.fit import question_of
from gradcost.cli.flags import parse
from gradcost.spec.reader import read_spec
from tests.support.processes import GRADCOST, gradcost

# 4.3 GB of weights.
LINEAR = {"type": "Linear", "in_features": 2**15, "out_features": 2**15}
SPEC = {"model": {"kind": "layers", "layers": [LINEAR], "input_shape": [2**15]}}


def test_without_runs_a_fit_never_allocates_the_model(tmp_path, capfd):
    (file := tmp_path / "spec.json").write_text(json.dumps(SPEC | {"backward": False}))
    command = [*GRADCOST, "fit", file, "--budget", "20GB", "--runs", "0", "--json"]
    status, _, largest_bytes, _ = watched(command)
    best = json.loads(capfd.readouterr().out)["best"]
    assert (status, best["measured_peak_bytes"]) == (0, None)
    assert 10**8 < largest_bytes < 1.5 * 2**30 < 4 * 2**30 < best["peak_bytes"]


def test_a_fit_that_is_told_to_estimate_runs_nothing():
    def runs(*flags):
        return question_of(parse(["fit", "owner/name", "--budget", "1GB", *flags])).runs

    assert (runs(), runs("--estimate"), runs("--estimate", "--runs", "2")) == (4, 0, 2)


def test_a_card_needs_no_budget_and_a_rung_can_be_saved(tmp_path):
    (file := tmp_path / "spec.json").write_text(json.dumps(SPEC))
    refused = gradcost("fit", file)
    assert refused.returncode == 2 and "--gpu" in refused.stderr
    saved = tmp_path / "rung.yaml"
    done = gradcost("fit", file, "--gpu", "4090", "--rung", "16-bit", "--save", saved)
    assert done.returncode == 0 and "Weights in bf16 fits on rtx-4090" in done.stdout
    assert "model.to(torch.bfloat16)" in done.stdout
    spec = read_spec(saved)
    assert (spec.gpu, spec.precision, spec.optimizer.kind) == ("rtx-4090", "bf16", "adamw")
