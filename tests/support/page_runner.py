"""Run the blocks of a page as its reader would: in one terminal and one interpreter.

Variables and the working folder carry over from one shell block to the next, and to Python.
"""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

from tests.support.pages import PageError, blocks_of, missing_lines
from tests.support.processes import Running
from tests.support.specs import ROOT

_SHOWN_URL = "http://127.0.0.1:8000"
# What would tell the page's commands that they run under pytest, in CI or in a git hook.
_HIDDEN = re.compile(r"(PYTEST|GITHUB|GITLAB|GIT|CI|HF)(_.*)?")
_SHELL = """trap 'env -0 > "$0.variables"' EXIT; set -a; """
_INTERPRETER = """
import json, os, sys, traceback, types
from pathlib import Path

main = sys.modules["__main__"] = types.ModuleType("__main__")
requests, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
for request in requests:
    file, log, variables = json.loads(request)
    os.environ.update(variables)
    os.chdir(variables["PWD"])
    with open(log, "ab") as output:
        os.dup2(output.fileno(), 1), os.dup2(output.fileno(), 2)
    try:
        exec(compile(Path(file).read_text(), file, "exec"), vars(main))
        status = 0
    except SystemExit as stop:
        status = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
    except Exception:
        traceback.print_exc()
        status = 1
    print(status, file=replies, flush=True)
"""


def run_page(page, scratch):
    """Raises `PageError` at the first block that fails or prints something else."""
    blocks = blocks_of(page)
    with ExitStack() as stack:
        terminal = _Terminal(scratch, stack)
        for block in blocks:
            if block.action not in ("skip", "show"):
                _check(block, *terminal.run(block))


def _check(block, status, printed):
    expected = int(block.argument) if block.action == "exit" else 0
    if status != expected:
        problem = f"exited with {status}, not {expected}."
    elif missing := missing_lines(block.output or "", printed):
        problem = "did not print these lines:\n" + "\n".join(missing)
    else:
        return
    raise PageError(
        f"The block at line {block.line} {problem}\n\n{block.code}\nIt printed:\n{printed}"
    )


def _variables(scratch, folder):
    inherited = {name: value for name, value in os.environ.items() if not _HIDDEN.fullmatch(name)}
    return inherited | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PWD": str(folder),
        "PYTHONUNBUFFERED": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "GRADCOST_DATA": str(scratch / "data"),
        # Empty, so that a page cannot pass on a model that this machine happens to have.
        "HF_HOME": str(scratch / "hub"),
        "HF_HUB_OFFLINE": "1",
        "GIT_CONFIG_GLOBAL": os.devnull,
        **{f"GIT_{role}_NAME": "test" for role in ("AUTHOR", "COMMITTER")},
        **{f"GIT_{role}_EMAIL": "test@example.com" for role in ("AUTHOR", "COMMITTER")},
    }


class _Terminal:
    def __init__(self, scratch, stack):
        folder = scratch / "clone"
        shutil.copytree(ROOT / "examples", folder / "examples")
        self._scratch, self._stack = scratch, stack
        self._variables = _variables(scratch, folder)
        self._url, self._interpreter = _SHOWN_URL, None

    @property
    def _folder(self):
        return Path(self._variables["PWD"])

    def run(self, block):
        """The block's exit status and what it printed."""
        code = block.code.replace(_SHOWN_URL, self._url)
        if block.action == "service":
            return 0, self._serve(code)
        if block.action == "file":
            file = self._folder / block.argument
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(code, encoding="utf-8")
            return 0, ""
        log = self._scratch / f"{block.line}.log"
        log.touch()
        status = (self._shell if block.language == "sh" else self._python)(code, log)
        return status, log.read_text(encoding="utf-8", errors="replace")

    def _start(self, command, **streams):
        process = subprocess.Popen(
            command, cwd=self._folder, env=self._variables, start_new_session=True, **streams
        )
        self._stack.enter_context(process)
        self._stack.callback(_end_group, process)
        return process

    def _shell(self, code, log):
        with log.open("wb") as output:
            command = ["bash", "-ec", _SHELL + code, log]
            process = self._start(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        status = process.wait()
        with suppress(FileNotFoundError):
            pairs = os.fsdecode(Path(f"{log}.variables").read_bytes()).split("\0")
            self._variables = dict(pair.split("=", 1) for pair in pairs if pair)
        return status

    def _python(self, code, log):
        if self._interpreter is None:
            command = [sys.executable, "-c", _INTERPRETER]
            pipe = subprocess.PIPE
            self._interpreter = self._start(command, stdin=pipe, stdout=pipe, text=True)
        # A file of the reader's own, so that reports can quote its lines.
        file = self._folder / f"snippet_{log.stem}.py"
        file.write_text(code, encoding="utf-8")
        request = json.dumps([str(file), str(log), self._variables])
        print(request, file=self._interpreter.stdin, flush=True)
        return int(self._interpreter.stdout.readline() or self._interpreter.wait() or 1)

    def _serve(self, code):
        words = re.sub(r"#.*", "", code)
        flags = " ".join(re.findall(r"--allow-code|--data[ =]\S+", words)).split()
        arguments = ["up", "--port", 0, "--device", "cpu", *flags]
        service = Running(*arguments, environment=self._variables, cwd=self._folder)
        self._stack.enter_context(service).expect("ready")
        self._url = self._variables["GRADCOST_URL"] = service.url
        return service.output


def _end_group(process):
    """With whatever the block left running in the background."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
