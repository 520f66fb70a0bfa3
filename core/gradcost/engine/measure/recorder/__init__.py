"""Measure a block of code: which module, op and line spent each byte and each second."""

from gradcost.engine.measure.recorder.live_tensors import MemoryReport, memory_report
from gradcost.engine.measure.recorder.recording import Recording, record
from gradcost.engine.measure.recorder.running import (
    Visit,
    claim_gradients,
    retracing,
    scope,
    span_for_module,
    span_for_redoing,
)

__all__ = [
    "MemoryReport",
    "Recording",
    "Visit",
    "claim_gradients",
    "memory_report",
    "record",
    "retracing",
    "scope",
    "span_for_module",
    "span_for_redoing",
]
