"""The README, the tutorial and the guides do what they show. See `tests/support/pages.py`."""

import pytest

from tests.support.page_runner import run_page
from tests.support.pages import broken_links, links_of
from tests.support.specs import ROOT

README, DOCS = ROOT / "README.md", ROOT / "docs"
RUN = [README, DOCS / "tutorial.md", *sorted(DOCS.glob("guides/*.md"))]
PAGES = sorted(DOCS.rglob("*.md"))


@pytest.mark.parametrize("path", RUN, ids=lambda path: path.stem)
def test_a_page_does_what_it_shows(path, tmp_path):
    run_page(path.read_text(encoding="utf-8"), tmp_path)


def test_every_relative_link_picture_and_anchor_resolves():
    broken = [f"{path}: {link}" for path in (README, *PAGES) for link in broken_links(path)]
    assert not broken, "\n".join(broken)


def test_every_page_is_listed_in_the_front_page():
    listed = {file for file, _ in links_of(README)}
    assert [str(path.relative_to(ROOT)) for path in PAGES if path.resolve() not in listed] == []
