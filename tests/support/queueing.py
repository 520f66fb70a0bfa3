"""Act on a database as the API and a worker do, with neither running."""

import gzip

from gradcost.schema.job import Worker
from gradcost.service.store import lanes, queue, submitting
from gradcost.spec import Spec, parse_spec
from gradcost_worker.scheduling import Turns
from tests.support.specs import MLP

TRACE = gzip.compress(b'{"traceEvents": []}')


def submit(database, key=None, owner=None, spec=None, **fields):
    spec = spec if isinstance(spec, Spec) else parse_spec({"model": MLP, **fields})
    return submitting.submit(database, spec, submitting.Sender(owner=owner, idempotency_key=key)).id


def claim(database, seconds=60, devices=("cpu",), allow_code=False):
    worker = Worker(id="worker", devices=list(devices), allow_code=allow_code, is_sole=True)
    while choice := Turns(worker).choose(lanes.heads(database), [], devices):
        if lease := queue.claim(database, choice.head.number, "worker", choice.devices, seconds):
            return lease
    return None


def changed(profile, peak_bytes=None, step_seconds=None, leak=None, environment=None, **fields):
    """The profile of another spec or machine, or with other totals."""
    memory = {"peak_bytes": peak_bytes, "leak_bytes_per_step": leak}

    def copy(value, changes):
        return value.model_copy(update={k: v for k, v in changes.items() if v is not None})

    return profile.model_copy(
        update={
            "spec": parse_spec(profile.spec.model_dump(mode="json") | fields),
            "memory": copy(profile.memory, memory),
            "time": copy(profile.time, {"step_seconds": step_seconds}),
            "environment": copy(profile.environment, environment or {}),
        }
    )


def saved(database, profile, owner=None, log="", **changes):
    """The id of a job that has succeeded. No other may be queued."""
    profile = changed(profile, **changes)
    job_id = submit(database, owner=owner, spec=profile.spec)
    assert claim(database, allow_code=True).succeed(profile, TRACE, log)
    return job_id
