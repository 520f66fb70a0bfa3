import json
import os
import subprocess
import sys

import pytest

from gradcost.errors import StoreError
from gradcost.launch.environment import scrubbed_environment
from gradcost.service.store.migrate import open_database
from gradcost.system.redaction import redacted


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("at redis://:hunter2@host:6379/0 now", "at redis://:***@host:6379/0 now"),
        ("postgresql://me:hun@ter2@host/name", "postgresql://me:***@host/name"),
        ("postgresql://host/name?password=hunter2&a=b", "postgresql://host/name?password=***&a=b"),
        (f"Bearer gc_{'0a' * 32}, hf_{'aB' * 17}.", "Bearer gc_***, hf_***."),
        ("http://host:80/a@b hf_hub_download gc_collect", None),
    ],
)
def test_passwords_and_tokens_are_blanked_and_nothing_else(text, expected):
    assert redacted(text) == (expected or text)


def test_a_password_in_a_query_or_in_a_kept_variable_goes_nowhere(tmp_path, monkeypatch):
    with pytest.raises(StoreError) as refusal:
        open_database(f"postgresql:///name?host={tmp_path}&password=hunter2")
    monkeypatch.setenv("TORCH_MIRROR", "https://me:hunter2@mirror.example")
    assert "hunter2" not in f"{refusal.value} {scrubbed_environment('cpu')}"


def test_a_log_line_is_json_with_its_fields_and_a_blanked_traceback():
    code = """
import logging, gradcost.system.logs as logs
logs.start_logging(as_json=True)
try: raise OSError("redis://:" + "hunter" + "2@host")
except OSError: logging.getLogger("gradcost").exception("failed", extra=logs.fields(job="a1"))
"""
    line = json.loads(subprocess.run([sys.executable, "-c", code], capture_output=True).stderr)
    assert (line["job"], line["level"]) == ("a1", "ERROR")
    assert line["message"].endswith("OSError: redis://:***@host")


@pytest.mark.skipif(sys.platform != "linux", reason="it needs /proc")
@pytest.mark.parametrize(("hide", "is_read"), [("hide_process()", False), ("", True)])
def test_a_child_cannot_read_a_hidden_processs_environment(hide, is_read):
    # Root reads everything, and a change of user hides a process too, which is undone here.
    as_user = "os.setgid(65534); os.setuid(65534); ctypes.CDLL(None).prctl(4, 1, 0, 0, 0)"
    code = f"""
import ctypes, os
from gradcost.system.redaction import hide_process
{as_user if os.getuid() == 0 else ""}
{hide}
os.system(f"cat /proc/{{os.getpid()}}/environ")
"""
    run = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, env=os.environ | {"A": "hunter2"}
    )
    assert (run.returncode, b"hunter2" in run.stdout) == (0, is_read)
