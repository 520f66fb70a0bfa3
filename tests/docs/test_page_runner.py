"""The test of the pages fails where a page is wrong."""

import pytest

from tests.support.page_runner import run_page
from tests.support.pages import PageError, broken_links, missing_lines
from tests.support.processes import eventually, is_gone


def block(language, code, directive=None):
    comment = f"<!-- test: {directive} -->\n" if directive else ""
    return f"{comment}```{language}\n{code}\n```\n\n"


@pytest.mark.parametrize(
    ("page", "problem"),
    [
        (block("sh", "false\ntrue"), "line 1 exited with 1, not 0"),
        (block("sh", "true", "exit 1"), "exited with 0, not 1"),
        (block("python", "1 / 0"), "ZeroDivisionError"),
        (block("python", "import os; os._exit(0)"), "exited with 1"),
        (block("sh", "echo cat") + block("text", "dog"), "these lines:\ndog"),
        (block("sh", "echo cat") + "It prints:\n\n" + block("text", "dog"), "these lines:\ndog"),
        (block("python", "print('a')") + block("python", "") + block("text", "a"), "lines:\na"),
        ("<!-- test: setup\nexit 3\n-->", "exited with 3"),
        (block("sh", "true", "ignore"), "`ignore` is an unknown directive"),
        (block("sh", "true", "skip"), "`skip` is an unknown directive"),
        ("<!-- test: exit 1 -->\nProse.\n" + block("sh", "false"), "directly before a block"),
        (block("bash", "false"), "Mark it sh or python"),
    ],
)
def test_a_wrong_page_fails(page, problem, tmp_path):
    with pytest.raises(PageError, match=problem):
        run_page(page, tmp_path)


def test_blocks_share_their_files_variables_and_names(tmp_path):
    page = [
        "<!-- test: setup\ntest -f examples/train.py\nmkdir work\ncd work\n-->\n",
        block("yaml", "from a file", "file in/a.yaml"),
        block("sh", "exit 9", "skip, needs Docker") + block("text", "never printed"),
        block("sh", "WORDS=$(cat in/a.yaml)\nexit 2", "exit 2"),
        block("python", "import os\nwords = os.environ['WORDS']"),
        block("python", "print(words, file=open('out', 'w'), flush=True)"),
        "Two sentences part these blocks. The next is no output.\n" + block("text", "a diagram"),
    ]
    run_page("".join(page), tmp_path)
    assert (tmp_path / "clone/work/out").read_text() == "from a file\n"


def test_a_background_command_ends_with_its_page(tmp_path):
    run_page(block("sh", "sleep 600 &\necho $! > pid"), tmp_path)
    assert eventually(lambda: is_gone(int((tmp_path / "clone/pid").read_text())), seconds=10)


def test_the_service_takes_the_place_of_the_address_that_is_shown(tmp_path):
    commands = (
        'gradcost health\ntest "$GRADCOST_URL" = http://127.0.0.1:8000\necho $GRADCOST_URL >url'
    )
    run_page(block("sh", "scripts/start", "service") + block("sh", commands), tmp_path)
    assert not (tmp_path / "clone/url").read_text().endswith(":8000\n")


@pytest.mark.parametrize(
    ("shown", "printed", "matches"),
    [
        ("Step  980.0 ms, of 8", "Step 1.02 s,  of 12", True),
        ("a  999 B  38%  ####\n...\nb  -1.5e-07", "b 0.0\na  1,024.00 GB  1%", True),
        ("cpu (AMD EPYC), torch 2.13.0+cpu", "cpu (Intel(R) Xeon(R)), torch 2.11.0", True),
        ("job 0a1b2c3d4e5f6a7b ended", "job ffeeddccbbaa9988 ended", True),
        ("Wall 95% compute, 3% data, of 1 s", "Wall 99% data, <1% compute, of 2 s", True),
        ("step time 1 s 2 s no clear change", "  step time 1 s 2 s +1 s (+100.0%)", True),
        ("Peak 1 MB in the ...", "Peak 2 MB in the backward phase", True),
        ("Peak 1 MB in the", "Peak 2 MB in the backward phase", False),
        ("Peak 1 MB in the forward ...", "Peak 2 MB in the backward phase", False),
        ("Leak  0 B a step", "Leak  4 B a step", False),
        ("a 1 2", "a 1", False),
    ],
)
def test_only_figures_and_order_may_differ(shown, printed, matches):
    assert (missing_lines(shown, printed) == []) is matches


def test_broken_links_are_named(tmp_path):
    (tmp_path / "b.md").write_text("# The `fit`, again?\n" + block("sh", "# comment"))
    (tmp_path / "a.md").write_text(
        "# Top\n[a](#top) [b](b.md#the-fit-again) [c](https://example.com) `x[0](y)`\n"
        "[d](b.md#comment) ![e](gone.png) [f](#bottom)"
    )
    broken = [link.rpartition("/")[2] for link in broken_links(tmp_path / "a.md")]
    assert broken == ["b.md#comment", "gone.png", "a.md#bottom"]
