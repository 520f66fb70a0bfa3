"""One time limit holds for all of a job's engine processes, and for a client's wait."""

from types import SimpleNamespace

import httpx
import pytest

from gradcost import Client
from gradcost.client import handles
from gradcost.errors import JobFailedError, ServiceError
from gradcost.launch import Launch, variants
from gradcost.launch.clock import Clock, OutOfTimeError
from gradcost.spec import parse_spec
from tests.support.specs import MLP


@pytest.fixture
def time():
    return SimpleNamespace(seconds=100)


def test_only_a_jobs_first_import_of_torch_is_excused(time):
    clock = Clock(now=lambda: time.seconds)
    time.seconds += 4
    with clock.importing():
        time.seconds += 60
        clock.check(10, None)
    time.seconds += 5
    clock.check(10, None)
    with pytest.raises(OutOfTimeError), clock.importing():
        time.seconds += 2
        clock.check(10, None)


@pytest.mark.parametrize(
    ("limits", "setting"),
    [((5, 9), "raise time_limit_seconds"), ((9, 5), "GRADCOST_TIME"), ((None, 5), "GRADCOST_TIME")],
)
def test_a_fits_import_counts_and_the_lower_limit_is_named(time, limits, setting):
    clock = Clock(excuses_imports=False, now=lambda: time.seconds)
    with pytest.raises(OutOfTimeError, match=setting), clock.importing():
        time.seconds += 6
        clock.check(*limits)


@pytest.mark.parametrize(("limit", "words"), [(15, "time limit passed"), (25, "By an estimate")])
def test_the_estimate_after_running_out_of_memory_has_the_time_that_is_left(
    time, monkeypatch, mlp_profile, limit, words
):
    def ten_seconds(_, launch):
        time.seconds += 10
        launch.check_time()
        if not launch.spec.estimate:
            raise JobFailedError("No room.", "out_of_memory")
        return variants.Outcome(mlp_profile, b"")

    monkeypatch.setattr(variants, "supervise", ten_seconds)
    spec = parse_spec({"model": MLP, "time_limit_seconds": limit})
    launch = Launch(spec=spec, tick=print, output=print, clock=Clock(now=lambda: time.seconds))
    with pytest.raises(JobFailedError, match=words) as caught:
        raise variants.measure_or_estimate(None, launch).failure.as_error()
    assert caught.value.kind == "out_of_memory"


@pytest.mark.parametrize("kind", [handles.JobHandle, handles.SweepHandle, handles.FitHandle])
def test_a_wait_gives_up_on_a_service_that_hangs(monkeypatch, kind):
    """Without the deadline, it would bear with the service for three minutes."""
    timeouts = []

    def hang(_, request):
        timeouts.append(request.extensions["timeout"]["read"])
        raise httpx.ReadTimeout("timed out")

    monkeypatch.setattr(httpx.HTTPTransport, "handle_request", hang)
    with Client("http://127.0.0.1:1") as client, pytest.raises(ServiceError, match="timed out"):
        kind(client._connection, "abc").wait(timeout=0)
    assert timeouts == [5]
