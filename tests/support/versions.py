import pytest
import torch

needs_redispatch = pytest.mark.skipif(
    not hasattr(torch.overrides, "redispatch_function"), reason="this torch cannot redispatch"
)
