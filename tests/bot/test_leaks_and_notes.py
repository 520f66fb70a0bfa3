import json

import pytest

from gradcost.bot.comment import comment_of, is_quiet
from gradcost.bot.text import verdict_text
from gradcost.bot.verdict import Verdict
from gradcost.delta.values import LEAKS
from gradcost.report.delta_text import delta_text
from gradcost.report.markdown import delta_markdown
from tests.bot.test_comment import verdict_of
from tests.support.runs import MB, RANDOM, result_of, run, site, with_memory

GARBAGE, HOST = "garbage_bytes_per_step", "host_leak_bytes_per_step"


@pytest.fixture
def leaking(mlp_profile):
    def make(figure, size):
        sites = None if size is None else [site(size, "train.py:7", "kept (a list)")] * bool(size)
        profile = with_memory(mlp_profile, **{figure: size, LEAKS[figure]: sites})
        return profile.model_copy(update={"lines": {"train.py:7": "logits = model(x)"}})

    return make


@pytest.mark.parametrize(
    ("figure", "word"), [*zip(LEAKS, ("leak", "garbage", "host leak"), strict=True)]
)
def test_each_kind_of_leak_trips_the_gate_and_is_shown_with_its_line_and_holder(
    leaking, figure, word
):
    base, head = leaking(figure, 0), leaking(figure, 5000)
    result = result_of(base, head)
    assert (result.outcome, result.reasons) == ("regressed", ["leak"])
    assert result_of(base, head, allow_leaks=True).outcome == "unchanged"
    assert result_of(head, base).outcome == "improved"
    verdict = verdict_of([result])
    shown = comment_of(verdict).partition("<details>")[0]
    assert f"regressed, {word} +5.0 kB a step" in shown
    for text in (
        shown,
        verdict_text(verdict),
        *(f(result.delta) for f in (delta_text, delta_markdown)),
    ):
        assert f"{word.capitalize()}, a step" in text
        (row,) = (line for line in text.splitlines() if "kept (a list)" in line)
        assert "train.py:7" in row
        assert "logits = model(x)" in row


@pytest.mark.parametrize(
    ("figure", "before", "after", "outcome"),
    [
        (GARBAGE, MB, MB + 1, "regressed"),
        (HOST, MB, 1_250_000, "unchanged"),
        (HOST, 1_250_000, MB, "unchanged"),
        (HOST, MB, 1_250_001, "regressed"),
        (HOST, 0, 1040, "unchanged"),
        (HOST, 0, 1400, "regressed"),
        (GARBAGE, None, MB, "unchanged"),
        (HOST, None, MB, "unchanged"),
        (HOST, MB, None, "unchanged"),
    ],
)
def test_noise_and_an_unknown_figure_get_no_verdict(leaking, figure, before, after, outcome):
    result = result_of(leaking(figure, before), leaking(figure, after))
    assert result.outcome == outcome
    assert (getattr(result.delta, figure) is None) == (None in (before, after))
    assert ("train.py:7" in delta_text(result.delta)) == (outcome == "regressed")


def test_a_leak_that_is_mended_does_not_make_up_for_another_kind(leaking):
    base = with_memory(leaking("leak_bytes_per_step", MB), garbage_bytes_per_step=0)
    assert result_of(base, leaking(GARBAGE, 4)).outcome == "regressed"


@pytest.mark.parametrize(
    ("old", "new", "quiet"),
    [
        ([], ["Steps wait for data."], False),
        (["Steps wait for data."], ["Steps wait for data."], True),
        (["It grew by 900 kB in 12 steps."], ["It grew by 1.2 MB in 9 steps."], True),
    ],
)
def test_notes_are_carried_and_only_a_new_one_makes_a_comment(mlp_profile, old, new, quiet):
    result = result_of(*(mlp_profile.model_copy(update={"notes": notes}) for notes in (old, new)))
    verdict = verdict_of([result, result.model_copy(update={"name": "other"})], passed=True)
    assert (result.outcome, result.notes, is_quiet(verdict)) == ("unchanged", new, quiet)
    assert f"Note on `net` and 1 more: `{new[0]}`" in comment_of(verdict)
    assert f"Note on net, other: {new[0]}" in verdict_text(verdict)


def test_a_note_cannot_steer_the_terminal(mlp_profile):
    result = result_of(mlp_profile, mlp_profile.model_copy(update={"notes": ["a\x1b[2J\nb"]}))
    assert "a?[2J?b" in verdict_text(verdict_of([result]))


def test_a_verdict_that_is_withheld_is_said_and_its_causes_are_not(mlp_profile):
    result = result_of(*(run(mlp_profile, RANDOM["long-tailed lengths"], seed) for seed in (0, 1)))
    verdict = verdict_of([result], passed=True)
    assert (result.outcome, is_quiet(verdict)) == ("unchanged", False)
    for text in (comment_of(verdict), verdict_text(verdict)):
        assert "Memory shows no clear change" in text.splitlines()[0]
        assert "Chance could explain the change in the peak, so it gets no verdict." in text
    assert "<details>" not in comment_of(verdict)


def test_a_verdict_that_was_saved_with_only_the_first_fields_gives_the_same_comment(leaking):
    figure = "leak_bytes_per_step"
    verdict = verdict_of([result_of(leaking(figure, 0), leaking(figure, 4))])
    saved = json.loads(verdict.model_dump_json())
    (result,) = saved["results"]
    for name in ("is_undecided", "notes", "has_new_notes"):
        del result[name]
    for name in (
        GARBAGE,
        HOST,
        "garbage_causes",
        "host_leak_causes",
        "spread_bytes",
        "counted_bytes",
    ):
        del result["delta"][name]
    assert comment_of(Verdict.model_validate(saved)) == comment_of(verdict)
