"""Have the ranks of one machine join a process group."""

import os
import sys
from collections.abc import Sequence
from datetime import timedelta

import torch
from torch import distributed

from gradcost.engine.ranks.group import Rank

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def join(rank: Rank, device: torch.device, devices: Sequence[str]) -> None:
    """`devices` has each rank's."""
    # All the ranks are on this machine, so nothing listens beyond it.
    os.environ |= dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), _LOOPBACK)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    # NCCL refuses two ranks on one GPU.
    has_own_gpu = device.type == "cuda" and len(set(devices)) == rank.count
    distributed.init_process_group(
        "nccl" if has_own_gpu else "gloo",
        init_method=f"file://{rank.folder / 'store'}",
        rank=rank.index,
        world_size=rank.count,
        device_id=device if has_own_gpu else None,
        # The job has a time limit of its own.
        timeout=timedelta(days=7),
    )
    distributed.barrier()
