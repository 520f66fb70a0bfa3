"""Child processes end together."""

import subprocess
import sys

from gradcost.system.children import Children


def python(code):
    return [sys.executable, "-c", code]


def test_the_first_to_end_is_named_and_the_others_are_stopped(tmp_path):
    polite = f"import sys; sys.stdin.read(); open({str(tmp_path / 'bye')!r}, 'w')"
    with Children(grace_seconds=30) as children:
        children.spawn(python(polite), stdin=subprocess.PIPE)
        assert children.first_ended(0) is None
        children.spawn(python("raise SystemExit(3)"))
        ended = children.first_ended()
    assert (ended.place, ended.words, (tmp_path / "bye").exists()) == (
        1,
        "exited with status 3",
        True,
    )


def test_one_that_does_not_stop_by_itself_is_killed():
    with Children() as children:
        children.spawn(python("import time; time.sleep(600)"))
        (child,) = children._children
    assert child.status() == -9
