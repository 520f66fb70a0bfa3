import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gradcost import compare
from gradcost.bot.comment import MAX_COMMENT_BYTES, comment_of, is_quiet
from gradcost.bot.verdict import Result, Verdict
from gradcost.delta import Cause, Change, Difference
from gradcost.delta.values import LEAKS
from gradcost.schema.job import Failure

BASE, HEAD, MERGE = "a" * 40, "b" * 40, "c" * 40


def files_url(commit):
    return f"https://forge.example/o/r/blob/{commit}"


def cause(text="model", **fields):
    given = {"module": text, "source": f"{text}.py:7", "code": text, "path": f"src/{text}.py"}
    given |= {"modules": 1, "change_bytes": 5000, "side": "head", "category": "activations"}
    given |= {"holder": text}
    return Cause(**given | fields, function=None, is_edited=False)


def verdict_of(results, **fields):
    given = {"passed": False, "accepted": False, "is_dirty": False, "notes": []} | fields
    return Verdict(
        results=results, base_commit=BASE, head_commit=HEAD, measured_commit=MERGE, **given
    )


@pytest.fixture(scope="module")
def result(mlp_profile):
    def make(name="spec", outcome="regressed", causes=(), **fields):
        delta = compare(mlp_profile, mlp_profile).model_copy(
            update={"causes": list(causes), **fields}
        )
        return Result(
            name=name, path=name, outcome=outcome, delta=delta, peak_bytes=1, notes=[name * 3]
        )

    return make


def test_the_verdict_comes_first_then_the_table_then_linked_causes_and_the_rest_is_folded(result):
    causes = [cause(), cause("gone", side="base"), cause("torch", path=None), cause("fourth")]
    body = comment_of(verdict_of([result(causes=causes), result("same", "unchanged")]), files_url)
    shown, _, rest = body.partition("<details>")
    assert shown.startswith("### ❌ Memory check failed: 1 regressed, 1 unchanged\n\n| Spec |")
    links = re.findall(r"\]\((.*?)\)", shown)
    assert links == [f"{files_url(MERGE)}/src/model.py#L7", f"{files_url(BASE)}/src/gone.py#L7"]
    for hidden in ("fourth", "| `same` |"):
        assert hidden in rest
        assert hidden not in shown


def test_uncommitted_lines_and_paths_that_leave_the_repository_get_no_link(result):
    assert "](" not in comment_of(verdict_of([result(causes=[cause()])], is_dirty=True), files_url)
    assert "](" not in comment_of(verdict_of([result(causes=[cause(path="../../x")])]), files_url)


def test_it_is_quiet_only_if_every_spec_is_unchanged(result):
    assert is_quiet(verdict_of([result(outcome="unchanged")]))
    assert not is_quiet(verdict_of([result(outcome="unchanged"), result(outcome="improved")]))


@pytest.mark.parametrize(
    "text", ["x", "x" * 280, "\U0001f600" * 280], ids=["short", "linked", "wide"]
)
def test_500_specs_stay_under_the_limit_with_every_fold_closed(result, text):
    differences = [Difference(field=f"{text}{n}", base=text, head=n) for n in range(50)]
    causes = [cause(text)] * 50
    lists = ("causes", "leak_causes", "garbage_causes", "host_leak_causes", "edits")
    fields = dict.fromkeys(lists, causes) | dict.fromkeys(LEAKS, Change.of(0, 1))
    fields |= {"differences": differences, "counted_bytes": {}}
    results = [result(f"{n}{text}", **fields) for n in range(500)]
    body = comment_of(verdict_of(results, notes=[text] * 50), files_url)
    assert len(body.encode()) <= MAX_COMMENT_BYTES
    assert "500 regressed" in body.splitlines()[0]
    assert body.count("<details>") == body.count("</details>") == 3
    assert "more do not fit here" in body


PIECES = [
    "@team",
    "\n/close",
    "\r",
    "`",
    "|",
    "\\",
    "<img src=x>",
    "<!--",
    "](http://x)",
    "#1",
    "**",
    "\u2028",
    " ",
]


@given(st.lists(st.sampled_from(PIECES), min_size=1, max_size=8).map("".join))
def test_names_from_users_code_stay_text(result, text):
    def skeleton(name):
        differences = [Difference(field=name, base=name, head=[name])]
        failure = Failure(kind=name, message=name)
        results = [
            result(name, causes=[cause(name, path="a.py")], differences=differences),
            Result(name=name, path=name, outcome="head_failed", error=failure),
        ]
        body = comment_of(verdict_of(results, notes=[name]), files_url)
        assert not re.search(r"@\w|<img|<!--|\]\(http://x|^\s*/", body, re.MULTILINE)
        return re.sub(r"`[^`|\n\r]+`", "CODE", body)

    assert skeleton(text) == skeleton("plain")
