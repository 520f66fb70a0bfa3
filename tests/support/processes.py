"""Run the real commands."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

GRADCOST = [sys.executable, "-m", "gradcost"]


def gradcost(*arguments, environment=None, cwd=None):
    return subprocess.run(
        [*GRADCOST, *map(str, arguments)],
        env=os.environ | (environment or {}),
        cwd=cwd,
        capture_output=True,
        text=True,
        errors="replace",
    )


def eventually(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return result


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def waiting_pids(folder, attempt=1):
    """The engine of `factories.waits` and its child, once that attempt has begun."""
    file = Path(folder, "pids")
    eventually(lambda: file.exists() and file.read_text().count("\n") >= attempt)
    return [int(pid) for pid in file.read_text().splitlines()[attempt - 1].split()]


class Running:
    """A long-running command, such as `up`."""

    def __init__(self, *arguments, environment, command=GRADCOST, cwd=None):
        self._output = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [*command, *map(str, arguments)],
            env=os.environ | environment,
            cwd=cwd,
            stdout=self._output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            # A shell starts background commands with SIGINT ignored.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
        )

    @property
    def output(self):
        return Path(self._output.name).read_text()

    def expect(self, pattern):
        def found():
            ended = self.process.poll() is not None
            match = re.search(pattern, self.output)
            assert match or not ended, self.output
            return match

        return eventually(found)[0]

    @property
    def url(self):
        return self.expect(r"http://127\.0\.0\.1:\d+(?=\s)")

    def descendants(self):
        return [child.pid for child in psutil.Process(self.process.pid).children(recursive=True)]

    def stop(self, number=signal.SIGINT):
        self.process.send_signal(number)
        return self.process.wait(60)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            self.process.send_signal(signal.SIGCONT)
            with suppress(subprocess.TimeoutExpired):
                self.stop()
            self.process.kill()
            self.process.wait()
        print(self.output)
        self._output.close()
