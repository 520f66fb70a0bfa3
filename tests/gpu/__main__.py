"""Run the GPU tests without pytest."""

import sys
import traceback

import torch

from tests.gpu import test_checkpoint, test_cuda, test_curvature, test_pipeline, test_watch

if not torch.cuda.is_available():
    sys.exit(f"torch {torch.__version__} finds no CUDA device, so no test was run.")
print(f"torch {torch.__version__} on {torch.cuda.get_device_name()}")
members = vars(test_cuda) | vars(test_checkpoint) | vars(test_curvature) | vars(test_pipeline)
members |= vars(test_watch)
tests = {name: test for name, test in members.items() if name.startswith("test_")}
failed = 0
for name, test in tests.items():
    print(name, flush=True)
    try:
        test()
    except Exception:
        traceback.print_exc()
        failed += 1
print(f"{len(tests) - failed} passed, {failed} failed")
sys.exit(bool(failed))
