"""Recognises DTensors without importing torch.distributed.tensor, which is slow."""

from typing import Any

from torch import Tensor

from onepass._torch_private import SHARD_ATTRIBUTE


def is_dtensor(tensor: object) -> bool:
    return hasattr(tensor, "device_mesh")


def local_part(tensor: Any) -> Tensor:  # noqa: ANN401
    """This rank's shard of a DTensor, outside of autograd, or the tensor itself."""
    part: Tensor = getattr(tensor, SHARD_ATTRIBUTE, tensor)
    return part
