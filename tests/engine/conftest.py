import pytest

from benchmarks.ranks import Ranks, start_fork_server


@pytest.fixture(scope="module")
def ranks():
    """Called with a count, it gives that many ranks."""
    groups = {}
    yield lambda count: groups.setdefault(count, Ranks(count))
    for group in groups.values():
        group.close()


@pytest.fixture(scope="module")
def fork_server():
    start_fork_server()
