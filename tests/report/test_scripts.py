"""What only a watched loop's profile has, in the terminal, on the page and in the trace."""

import re
import subprocess
import sys

import pytest

from gradcost.report.html.page import profile_view
from gradcost.report.html.templating import make_environment
from gradcost.report.modules import module_totals
from gradcost.report.spec_text import spec_yaml
from gradcost.report.text import leaks_text, peak_lines_text, profile_text
from gradcost.report.trace import trace_document
from gradcost.spec.reader import load_spec
from gradcost.units import format_bytes
from tests.report.watched import GARBAGE, HOST_LEAK, LEAK, out_of_memory, script, site, with_ranks
from tests.support.specs import MLP_PARAMETER_BYTES


def page_text(profile):
    page = make_environment().get_template("profile.html").render(profile_view(profile))
    return " ".join(re.sub(r"<script.*?</script>|<[^>]*>", " ", page).split())


def test_a_script_shows_its_command_and_none_of_the_steps_fields(mlp_profile):
    profile = script(mlp_profile)
    text, spec = profile_text(profile), spec_yaml(profile.spec.model_dump(mode="json"))
    assert text.splitlines()[1] == "$ python train.py --note 'two words'"
    assert "Wall  75% data, 25% compute, of" in text
    assert "75% data , 25% compute" in page_text(profile)
    assert not re.search("plain|fp32|batch", text + spec + page_text(profile), re.IGNORECASE)
    assert load_spec(spec.encode()) == profile.spec


def test_a_jobs_profile_has_none_of_the_new_parts(mlp_profile):
    memory = dict.fromkeys(["peak_by_phase", "peak_samples_bytes"])
    time = mlp_profile.time.model_copy(update={"wall_seconds": None})
    old = {"memory": mlp_profile.memory.model_copy(update=memory), "time": time}
    profile = mlp_profile.model_copy(update=old)
    words = [line[:5] for line in profile_text(profile).splitlines()[2:6]]
    assert words == ["Peak ", "Step ", "Leak ", ""]
    assert "Top lines" not in profile_text(profile)
    assert not re.search("Peak by phase|Lines that hold|Ranks|recorded step's", page_text(profile))
    assert leaks_text(profile) == ""


def test_the_lines_at_the_peak_are_summed_over_their_sites(mlp_profile):
    profile = script(mlp_profile)
    _, most, weights = peak_lines_text(profile).splitlines()
    assert format_bytes(profile.memory.peak_bytes - MLP_PARAMETER_BYTES) in most
    assert re.fullmatch(r"  train.py:12 +3.1 kB +\d+% +parameters +model = Net\(\)", weights)
    assert peak_lines_text(profile) in profile_text(profile)


def test_each_kind_of_growth_has_its_line_and_its_holder(mlp_profile):
    profile = script(mlp_profile, **LEAK, **GARBAGE, **HOST_LEAK)
    assert "Leak  4 B a step" in profile_text(profile).splitlines()
    leak, garbage, host = (table.splitlines()[1:] for table in leaks_text(profile).split("\n\n"))
    assert leak[0].endswith("train.py:31  kept (a list)")
    assert leak[1].strip() == "logits = model(images)"
    assert "5.0 kB" in garbage[0] and garbage[1].strip() == "record.me = record"
    assert host[0].endswith("the autograd graph of total")
    assert "train.py:33 total += loss the autograd graph of total" in page_text(profile)


@pytest.mark.parametrize(("growth", "size"), [(GARBAGE, "5.0 kB"), (HOST_LEAK, "700 B")])
def test_the_headline_denies_no_leak_of_another_kind(mlp_profile, growth, size):
    profile = script(mlp_profile, **growth)
    assert f"Leak  {size} a step " in profile_text(profile)
    assert f"Leak {size} more after each step" in page_text(profile)


def test_peaks_that_differ_are_given_as_a_range(mlp_profile):
    peak = mlp_profile.memory.peak_bytes
    for show in (profile_text, page_text):
        assert "peaks differ" not in show(script(mlp_profile, peak_samples_bytes=[peak, peak]))
        shown = show(script(mlp_profile, peak_samples_bytes=[peak, 10**6, 500]))
        assert "from 500 B to 1.0 MB in 3 steps. The largest recorded step" in shown
        close = show(script(mlp_profile, peak_samples_bytes=[10**6, 10**6 + 4]))
        assert "from 1,000,000 B to 1,000,004 B" in close
        phases = show(script(mlp_profile, peak_by_phase={"data": 10, "communication": 2000}))
        assert re.search("data 10 B,? communication 2.0 kB", phases)


def test_running_out_of_memory_names_the_request_and_is_no_estimate(mlp_profile):
    profile = out_of_memory(mlp_profile)
    for shown in (profile_text(profile), page_text(profile)):
        assert "Step 3 ran out of memory asking for 4.00 GB more at train.py:31." in shown
        assert "live when memory ran out" in shown and "no step was timed" in shown
        assert not re.search("stimate|0 B a step|do not grow|0.000 ms", shown)
    unknown = out_of_memory(mlp_profile, bytes=None, source=None)
    assert "Step 3 ran out of memory.\n" in profile_text(unknown)
    (mark,) = (e for e in trace_document(profile, [])["traceEvents"] if e["ph"] == "i")
    assert mark["args"] == {"bytes": 4 * 10**9, "source": "train.py:31", "step": 3}


def test_ranks_stand_side_by_side_and_a_smaller_ones_leak_is_not_lost(mlp_profile):
    profile = with_ranks(script(mlp_profile), *[{}] * 10, LEAK)
    text = profile_text(profile)
    assert "for rank 1, the fullest of 12" in text and "and 4 more" in text
    assert "Leak  in rank 11, but not in the fullest rank" in text
    assert re.search(r"\n  11 +900 B .* 4 B\n", text)
    assert "Leak In rank 11" in page_text(profile)
    events = trace_document(profile, [])["traceEvents"]
    names = [event["args"]["name"] for event in events if event["name"] == "process_name"]
    assert names == ["train.py, rank 1", "rank 0", *(f"rank {rank}" for rank in range(2, 12))]


def test_two_models_are_branches_of_one_tree(mlp_profile):
    sites = [site(None, 30, module="netG.main.0"), site(None, 12, module="netD.main.0")]
    profile = script(mlp_profile, at_peak_sites=sites).model_copy(update={"functions": []})
    tops = {t.module: t.at_peak_bytes for t in module_totals(profile) if t.parent in ("", None)}
    assert tops == {"": 42, "netG": 30, "netD": 12}


def test_no_text_of_a_script_can_steer_the_terminal(mlp_profile):
    nasty = "\x1b[2J\x9b\r"
    leak = LEAK | {"leak_sites": [site(nasty, 4, nasty)]}
    running = script(mlp_profile, ["python", nasty], **leak)
    for profile in (running, out_of_memory(mlp_profile, source=nasty)):
        environment = profile.environment.model_copy(update={"device_name": nasty})
        texts = {"lines": {nasty: nasty, "train.py:31": nasty}, "notes": [nasty]}
        text = profile_text(profile.model_copy(update=texts | {"environment": environment}))
        assert "?[2J??" in text and not set("\x1b\x9b\r") & set(text)


def test_the_terminals_report_loads_nothing_heavy():
    """A user's training process imports it."""
    code = "import sys, gradcost.report.text, gradcost.report.trace; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"jinja2", "yaml", "torch", "sqlalchemy", "httpx", "numpy"} & set(loaded)
