"""Run jobs on three workers while things break, and check that each ends exactly once.

python -m benchmarks.service.chaos [sqlite] [postgres] [--jobs 500] [--faults 30] [--seed 0]
"""

import argparse
import random
import signal
import sqlite3
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import cycle, islice

import psutil

from benchmarks.service.audit import start_audit, violations
from benchmarks.service.deployment import KINDS, TINY, Deployment, Part, answers, deployed
from benchmarks.service.servers import wait_until
from gradcost import Client
from gradcost.schema.job import Job

LEASE_SECONDS = 3
CLIENTS = 8


@dataclass
class Report:
    faults: Counter[str]
    endings: Counter[str]
    retried: int
    violations: list[str]


class Saboteur:
    def __init__(self, deployment: Deployment, workers: int, seed: int) -> None:
        self._deployment, self._random = deployment, random.Random(seed)
        self._api = deployment.start_api()
        self._workers = [deployment.start_worker() for _ in range(workers)]

    def plan(self, count: int) -> list[Callable[[], None]]:
        kinds = [self.killed_worker, self.killed_engine, self.killed_api, self.frozen_worker]
        kinds.append(self.wiped_broker)
        kinds += [self.stopped_redis, self.restarted_postgres] * bool(self._deployment.postgres)
        return self._random.sample(list(islice(cycle(kinds), count)), count)

    def killed_worker(self) -> None:
        worker, _ = self._busy()
        worker.kill()
        worker.start()

    def killed_engine(self) -> None:
        with suppress(psutil.NoSuchProcess):
            self._busy()[1].kill()

    def frozen_worker(self) -> None:
        worker, _ = self._busy()
        worker.process.send_signal(signal.SIGSTOP)
        time.sleep(LEASE_SECONDS * 1.5)
        worker.process.send_signal(signal.SIGCONT)

    def killed_api(self) -> None:
        self._api.kill()
        self._api.start()
        wait_until(lambda: answers(self._deployment.url), "the API")

    def wiped_broker(self) -> None:
        if self._deployment.redis:
            self._deployment.redis.wipe()
            return
        file = self._deployment.folder / "data" / "wakeups.db"
        with closing(sqlite3.connect(file, timeout=30)) as connection:
            connection.executescript("DELETE FROM kombu_message; DELETE FROM kombu_queue")

    def stopped_redis(self) -> None:
        self._outage(self._deployment.redis)

    def restarted_postgres(self) -> None:
        self._outage(self._deployment.postgres)

    def _outage(self, server) -> None:
        server.stop()
        time.sleep(self._random.uniform(0.2, LEASE_SECONDS * 1.5))
        server.start()

    def _busy(self) -> tuple[Part, psutil.Process]:
        """A worker that has a job, and the job's engine: the child of its fork server's child."""
        deadline = time.monotonic() + 60
        while time.monotonic() < deadline:
            worker = self._random.choice(self._workers)
            with suppress(psutil.Error):
                for server in psutil.Process(worker.process.pid).children():
                    for monitor in server.children():
                        for engine in monitor.children():
                            return worker, engine
            time.sleep(0.01)
        raise TimeoutError("No worker has started a job for a minute.")


def chaos(kind: str, jobs: int, faults: int, seed: int, workers: int = 3) -> Report:
    with deployed(kind, LEASE_SECONDS=str(LEASE_SECONDS)) as deployment:
        start_audit(deployment.database)
        clients = [Client(deployment.url, deployment.token(name)) for name in "abc"]
        saboteur = Saboteur(deployment, workers, seed)
        plan, ended = saboteur.plan(faults), list[Job]()
        # The last jobs wait for the faults, so that each fault meets a service at work.
        struck = 0

        def see_through(index: int) -> None:
            wait_until(lambda: index < jobs * (struck + 1) / (faults + 1) + CLIENTS, "a fault", 600)
            handle = clients[index % 3].submit({"model": TINY, "steps": 1, "seed": index})
            wait_until(lambda: handle.state(wait=5).finished, f"job {handle.id}", 300)
            ended.append(handle.state())

        with ThreadPoolExecutor(CLIENTS) as pool:
            runs = pool.map(see_through, range(jobs))
            try:
                for fault in plan:
                    due = jobs * (struck + 0.5) / (faults + 1)
                    wait_until(lambda due=due: len(ended) >= due, "jobs to end", 300)
                    struck += 1
                    fault()
            finally:
                struck = faults
            list(runs)
        found = list(violations(deployment.database, [job.id for job in ended]))
        found += _other_violations(deployment, ended, plan)
    endings = Counter(job.error.kind if job.error else job.status for job in ended)
    retried = sum(job.attempt > 1 for job in ended)
    return Report(Counter(fault.__name__ for fault in plan), endings, retried, found)


def _other_violations(deployment: Deployment, ended: list[Job], plan: list) -> list[str]:
    found = [f"{part.log.name} has died" for part in deployment.parts if part.process.poll()]
    failed = [job for job in ended if job.error]
    kills = sum(fault.__name__ == "killed_engine" for fault in plan)
    if len(failed) > kills or any(job.error.kind != "crash" for job in failed):
        found += [f"{job.id} failed: {job.error.message}" for job in failed]
    if len({job.peak_bytes for job in ended if not job.error}) != 1:
        found.append("the jobs' peaks differ")
    for part in deployment.parts:
        part.stop()
    with suppress(TimeoutError):
        wait_until(lambda: not deployment.processes(), "processes to end", 10)
    found += [f"the process {process.cmdline()} is orphaned" for process in deployment.processes()]
    return found + [f"{path.name} is left over" for path in deployment.folder.glob("tmp/gradcost*")]


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("kinds", nargs="*", default=KINDS)
    for name, default in (("jobs", 500), ("faults", 30), ("seed", 0)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options, status = parser.parse_args(), 0
    for kind in options.kinds:
        report = chaos(kind, options.jobs, options.faults, options.seed)
        print(f"{kind}: {dict(report.endings)}, of which {report.retried} ran again")
        print(f"  faults: {dict(report.faults)}")
        print(*(f"  {line}" for line in report.violations or ["no violation"]), sep="\n")
        status |= bool(report.violations)
    return status


if __name__ == "__main__":
    raise SystemExit(main())
