"""Cut a batch into slices, and weight their losses so that they add up to the whole batch's.

Accumulation, pipelines, quantities and `gradcost.microbatches` all do it here.
"""
