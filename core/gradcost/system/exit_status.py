"""Say how a process ended."""

import signal


def describe_exit(status: int | None) -> str:
    """`status` is negative for a signal."""
    if status is None:
        return "vanished"
    if status >= 0:
        return f"exited with status {status}"
    if status == -signal.SIGKILL:
        return "was killed (SIGKILL, which the kernel also sends when memory runs out)"
    names = {number.value: number.name for number in signal.Signals}
    return f"died of {names.get(-status, f'signal {-status}')}"
