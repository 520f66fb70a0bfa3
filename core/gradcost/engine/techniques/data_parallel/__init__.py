"""DDP, ZeRO and FSDP, by torch's own classes. See `docs/reference/data-parallelism.md`."""

from gradcost.engine.techniques.data_parallel.sharding import shard

__all__ = ["shard"]
