"""The marker, in a pytest run of its own, as a user has it."""

import re
import subprocess
import sys

TESTS = """\
import pytest, torch

UNRELATED = torch.ones(5_000_000)


@pytest.fixture
def table():
    return torch.ones(1_000_000)


def train(steps, kept=None, spike=None):
    model = torch.nn.Linear(100, 100)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(steps):
        output = model(torch.ones(10, 100))
        output.sum().backward()
        optimizer.step()
        if kept is not None:
            kept.append(output.detach().exp())
        if step == spike:
            torch.ones(1_000_000)  # the spike


@pytest.mark.gradcost(max_peak="1MB", no_leak=True)
def test_fine():
    train(5)

@pytest.mark.gradcost(no_leak=True)
def test_leaks():
    train(5, [])

@pytest.mark.gradcost(max_peak="1MB")
def test_late_spike():
    train(45, spike=40)

@pytest.mark.gradcost(max_peak=4_000_000)
def test_no_step_at_the_limit():
    torch.empty(1_000_000)

@pytest.mark.gradcost(max_peak=3_999_999)
def test_no_step_over_the_limit():
    torch.empty(1_000_000)

@pytest.mark.gradcost(max_peak="1MB")
def test_fixture(table):
    train(1)

@pytest.mark.gradcost(no_leak=True)
def test_too_short():
    train(1)

@pytest.mark.gradcost(max_peak="1MB")
def test_own_failure():
    assert "mine" == "own"

@pytest.mark.gradcost(max_peak="1MB")
def test_on_a_thread():
    (thread := __import__("threading").Thread(target=train, args=[1])).start()
    thread.join()

@pytest.mark.gradcost(max_peak="much")
def test_bad_size():
    pass

@pytest.mark.gradcost(peak="1MB")
def test_bad_keyword():
    pass
"""


def pytest_in(folder, text):
    (folder / "test_it.py").write_text(text)
    command = [sys.executable, "-m", "pytest", "--strict-markers", "-v", "-p", "no:schemathesis"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout


def test_the_marker_fails_the_guilty_tests_and_prints_their_lines(tmp_path):
    output = pytest_in(tmp_path, TESTS)
    reports = dict(re.findall(r"(?s)__ test_(\w+) __+\n(.*?)(?=\n_+ test|\n=+ )", output))
    assert "2 passed" in output and "test_fine PASSED" in output
    expected = {
        "leaks": ["4.0 kB", "test_it.py:19", "kept (a list)", "kept.append(output"],
        "late_spike": ["over max_peak", "the spike"],
        "no_step_over_the_limit": ["(4,000,000 bytes)", "torch.empty"],
        "fixture": ["over max_peak"],
        "too_short": ["needs 3 steps"],
        "own_failure": ["'mine' == 'own'"],
        "on_a_thread": ["another Python thread"],
        "bad_size": ["max_peak", "much"],
        "bad_keyword": ["one or both"],
    }
    assert reports.keys() == expected.keys()
    for name, words in expected.items():
        assert all(word in reports[name] for word in words), reports[name]


def test_the_plugin_does_not_load_torch_for_other_tests(tmp_path):
    text = (
        "import sys\ndef test_it():\n"
        "    assert 'gradcost.pytest_plugin' in sys.modules and 'torch' not in sys.modules"
    )
    assert "1 passed" in pytest_in(tmp_path, text)
