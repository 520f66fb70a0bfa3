"""Notice that the process which started this one is gone.

A parent that is killed cannot stop its children, but its end of a pipe always closes.
"""

import os
import threading
from collections.abc import Callable


def when_closed(descriptor: int, action: Callable[[], object]) -> threading.Thread:
    def watch() -> None:
        while os.read(descriptor, 4096):
            pass
        action()

    thread = threading.Thread(target=watch, name="parent watch", daemon=True)
    thread.start()
    return thread
