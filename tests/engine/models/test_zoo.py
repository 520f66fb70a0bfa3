import inspect

import pytest

from gradcost.engine.models.workload import Workload
from gradcost.engine.models.zoo import FACTORIES
from gradcost.spec.zoo_table import ZOO
from tests.support.measuring import profile_of, yardstick_peak

SMALL = {
    "chain": {"n": 4, "residual": True},
    "cifar_3c3d": {},
    "deep_mlp": {"layers": 2, "width": 16},
    "gpt": {"layers": 1, "width": 16, "seq_len": 8},
    "gpt2": {"layers": 1, "width": 16, "seq_len": 8},
    "resnet56": {},
    "resnet101": {"size": 32},
    "sigmoid_mlp": {},
    "unet": {"size": 16},
}


def test_the_table_has_the_factories_arguments():
    theirs = {name: set(inspect.signature(f).parameters) for name, f in FACTORIES.items()}
    assert {name: set(ZOO[name]) for name in ZOO} == {
        k: v - {"batch_size"} for k, v in theirs.items()
    }


@pytest.mark.parametrize("name", ZOO)
def test_a_zoo_job_has_the_yardsticks_peak_and_lines_of_its_model(name):
    profile = profile_of({"kind": "zoo", "name": name, "args": SMALL[name]}, batch_size=2)
    batch = {} if name == "chain" else {"batch_size": 2}
    workload = Workload(**FACTORIES[name](**batch, **SMALL[name]))
    expected = yardstick_peak(
        workload.model, lambda: workload.loss_of(workload.forward()).backward()
    )
    assert profile.memory.step_peak_bytes == expected
    assert profile.memory.at_peak["parameters"] == sum(
        p.nbytes for p in workload.model.parameters()
    )
    assert profile.memory.at_peak["buffers"] == sum(b.nbytes for b in workload.model.buffers())
    assert (profile.memory.leak_bytes_per_step, profile.notes) == (0, [])
    folders = {f.source.partition("/")[0] for f in profile.functions if f.source}
    assert folders <= {"transformers" if name == "gpt2" else "gradcost"}


def test_resnet101_has_the_published_number_of_parameters():
    assert sum(p.numel() for p in FACTORIES["resnet101"](1)["model"].parameters()) == 44_549_160
