"""A program that was written against a release keeps working. `surface.txt` may only grow."""

import pytest

from tests.release.surface import REQUIRED, pinned, surface


@pytest.fixture(scope="module")
def today():
    return surface()


def test_all_that_a_release_offered_is_still_offered(today):
    assert not {fact for fact in pinned() - today if not fact.endswith(REQUIRED)}


def test_nothing_that_was_released_requires_more_than_it_did(today):
    released = pinned()
    demands = {fact for fact in today - released if fact.endswith(REQUIRED)}
    assert not {fact for fact in demands if fact.partition(": ")[0] in released}
