"""DistributedDataParallel waits in every backward for every parameter that it was given, but a step
of PPISP uses the tables or one controller, and which changes during training."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

is_distributed = (
    torch.distributed.is_initialized if torch.distributed.is_available() else lambda: False
)


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, carrier: Tensor, *parameters: Tensor) -> Tensor:
        ctx.count = len(parameters)
        return carrier.view_as(carrier)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, *[None] * ctx.count


def attach(carrier: Tensor, parameters: Iterable[Tensor]) -> Tensor:
    """Returns `carrier`, such that backward through it visits each parameter and adds nothing."""
    parameters = list(parameters)
    # Autograd links only to what requires a gradient, but stores none for what no longer does.
    frozen = [parameter for parameter in parameters if not parameter.requires_grad]
    try:
        for parameter in frozen:
            parameter.requires_grad_(True)
        attached: Tensor = _Attach.apply(carrier, *parameters)
    finally:
        for parameter in frozen:
            parameter.requires_grad_(False)
    return attached
