import sys

import pytest

from gradcost import SpecError
from tests.support.measuring import profile_of
from tests.support.specs import factory

NET = """\
import torch
from .sizes import WIDTH

class Net(torch.nn.Linear):
    def forward(self, x):
        return {"loss": super().forward(x).sum()}

def build(batch_size=3):
    return {"model": Net(WIDTH, 1), "inputs": {"x": torch.ones(batch_size, WIDTH)}}
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A package named `core`, like one of this repository's folders."""
    (tmp_path / "core").mkdir()
    for name, text in {"__init__": "", "sizes": "WIDTH = 5", "net": NET}.items():
        (tmp_path / "core" / f"{name}.py").write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in ("core", "core.sizes", "core.net"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize("name", ["core.net:build", "core/net.py:build"])
@pytest.mark.parametrize(("fields", "rows"), [({}, 3), ({"batch_size": 7}, 7)])
def test_a_factory_is_found_by_module_or_file(project, name, fields, rows):
    profile = profile_of({"kind": "python", "factory": name}, **fields)
    assert profile.memory.at_peak["inputs"] == rows * 5 * 4
    assert profile.spec.batch_size == fields.get("batch_size")
    assert {f.source for f in profile.functions if f.name == "SumBackward0"} == {"core/net.py:6"}
    parameters = [site for site in profile.memory.at_peak_sites if site.category == "parameters"]
    assert {site.source for site in parameters} == {"core/net.py:9"}


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"kind": "python", "factory": "nowhere.py:f"}, "there is no nowhere.py"),
        ({"kind": "python", "factory": "no_such.module:f"}, "no module no_such"),
        (factory("plian"), "'plain'"),
        (factory("plain", width=3), "unexpected keyword argument 'width'"),
        (factory("returns", what="module"), "returned a Linear"),
        (factory("returns", what="no inputs"), "no 'inputs'"),
        (factory("returns", what="misspelt"), "Did you mean 'target'"),
        (factory("returns", what="no loss"), r"shape \(3, 2\)"),
    ],
)
def test_a_bad_factory_is_refused(model, message):
    with pytest.raises(SpecError, match=message):
        profile_of(model)
