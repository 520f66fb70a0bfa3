import pytest
import torch

from gradcost import SpecError
from tests.support.measuring import profile_of, yardstick_peak

pytestmark = pytest.mark.vision


@pytest.fixture(autouse=True)
def torchvision():
    pytest.importorskip("timm", reason="the timm and torchvision extras are not installed")
    return pytest.importorskip("torchvision")


@pytest.mark.parametrize("kind", ["timm", "torchvision"])
def test_resnet18_has_the_peak_of_one_built_by_hand(kind, torchvision):
    spec = {
        "kind": kind,
        "name": "ResNet18",
        "args": {"num_classes": 7},
        "input_shape": [3, 64, 64],
    }
    profile = profile_of(spec, batch_size=2)
    model = torchvision.models.resnet18(num_classes=7)
    x, y = torch.randn(2, 3, 64, 64), torch.randint(7, (2,))
    expected = yardstick_peak(
        model, lambda: torch.nn.functional.cross_entropy(model(x), y).backward()
    )
    assert profile.memory.step_peak_bytes == expected
    assert profile.memory.at_peak["parameters"] == sum(p.nbytes for p in model.parameters())
    assert any(
        f.source.startswith(f"{kind}/models/resnet.py") for f in profile.functions if f.source
    )


def test_a_timm_model_brings_its_input_shape():
    model = {"kind": "timm", "name": "vit_tiny_patch16_224", "args": {"img_size": 32, "depth": 1}}
    assert profile_of(model, batch_size=1).spec.model.input_shape == [3, 32, 32]


@pytest.mark.parametrize(
    ("name", "args", "head"),
    [
        ("googlenet", {"init_weights": False}, "aux1"),
        ("lraspp_mobilenet_v3_large", {}, "classifier"),
    ],
)
def test_every_head_gets_a_gradient(name, args, head):
    model = {"kind": "torchvision", "name": name, "args": args, "input_shape": [3, 64, 64]}
    functions = profile_of(model, batch_size=2).functions
    assert any(f.phase == "backward" and (f.module or "").startswith(head) for f in functions)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"kind": "timm", "name": "resnett18"}, "nearest is 'resnet18'"),
        ({"kind": "timm", "name": "resnet18", "args": {"colour": 1}}, "colour"),
        ({"kind": "torchvision", "name": "ssd300_vgg16"}, "python factory"),
        ({"kind": "torchvision", "name": "resnet18", "input_shape": [1, 8, 8]}, "input_shape"),
    ],
)
def test_what_cannot_be_built_is_refused(model, message):
    with pytest.raises(SpecError, match=message):
        profile_of(model)
