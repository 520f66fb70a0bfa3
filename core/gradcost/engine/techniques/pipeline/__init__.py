"""Cut a model into stages, and run them. See `docs/reference/pipeline-parallelism.md`."""

from gradcost.engine.techniques.pipeline.pipeline import Pipeline
from gradcost.engine.techniques.pipeline.splitting import split
from gradcost.engine.techniques.pipeline.stages import Stage

__all__ = ["Pipeline", "Stage", "split"]
