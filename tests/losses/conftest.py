import pytest
import torch

from tests.losses.heads import (
    KEEPS_GRADIENT,
    KEEPS_LOGITS,
    KEEPS_SUMS,
    cap_for,
    make,
)


@pytest.fixture(params=[KEEPS_GRADIENT, KEEPS_SUMS, KEEPS_LOGITS], ids=["whole", "chunks", "lean"])
def strategy(request):
    return request.param


@pytest.fixture
def batch(strategy, device):
    """Makes inputs, and the cap that leads to the strategy."""

    def make_batch(dtype=torch.float32, ignored=0.0):
        tensors = make(5, 500, 16, classes=1003, device=device, dtype=dtype, ignored=ignored)
        return tensors, {"max_workspace_bytes": cap_for(strategy, tensors[0])}

    return make_batch
