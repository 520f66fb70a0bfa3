"""Say why a queued job has not started."""

from gradcost.job import Job, Worker


def explained(job: Job, alive: list[Worker]) -> Job:
    if job.status != "queued":
        return job
    device, needs_code = job.spec["device"], job.spec["model"]["kind"] == "python"
    if any(worker.can_run(device, needs_code) for worker in alive):
        return job.model_copy(update={"progress": "waiting for its turn"})
    needs = [f"a {device} device"] * (device != "auto") + ["--allow-code"] * needs_code
    which = f" with {' and '.join(needs)}" if needs else ""
    return job.model_copy(update={"progress": f"waiting: no worker{which} is running"})
