"""DistributedDataParallel waits in every backward for every parameter that it was given, but a step
of PPISP uses the tables or one controller, and which changes during training."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

is_distributed = (
    torch.distributed.is_initialized if torch.distributed.is_available() else lambda: False
)


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: BackwardCFunction, carrier: Tensor, *parameters: Tensor) -> Tensor:
        return carrier.view_as(carrier)

    @staticmethod
    def backward(ctx: BackwardCFunction, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, *[None] * (len(ctx.needs_input_grad) - 1)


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
