"""`@pytest.mark.gradcost(max_peak="2GB", no_leak=True)` fails a test on its memory.

pytest loads this for every run, so torch is imported only when a marked test runs.
"""

from collections.abc import Generator

import pytest

from gradcost.errors import RecordingError
from gradcost.units import parse_size

_USAGE = 'gradcost(max_peak="2GB", no_leak=True)'


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", f"{_USAGE}: fail on the peak of tensor memory, or on a leak")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, object, object]:
    if (marker := item.get_closest_marker("gradcost")) is None:
        return (yield)
    max_peak_bytes, no_leak = _limits(marker)
    from gradcost.engine.measure.limits import HeldToLimits

    try:
        fixtures = getattr(item, "funcargs", {})
        with HeldToLimits(fixtures, max_peak_bytes, no_leak) as held:
            result = yield
    except RecordingError as error:
        complaint = f"gradcost cannot measure this test: {error}"
    else:
        complaint = held.complaint
    if complaint:
        pytest.fail(complaint, pytrace=False)
    return result


def _limits(marker: pytest.Mark) -> tuple[int | None, bool]:
    max_peak, no_leak = marker.kwargs.get("max_peak"), marker.kwargs.get("no_leak", False)
    is_known = not marker.args and marker.kwargs.keys() <= {"max_peak", "no_leak"}
    if not is_known or not isinstance(no_leak, bool) or (max_peak is None and not no_leak):
        pytest.fail(f"The marker takes one or both of these keywords: {_USAGE}", pytrace=False)
    try:
        return None if max_peak is None else parse_size(max_peak), no_leak
    except ValueError as error:
        complaint = f"The gradcost marker's max_peak: {error}"
    pytest.fail(complaint, pytrace=False)
