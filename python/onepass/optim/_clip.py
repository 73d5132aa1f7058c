"""torch's gradient clipping, in one read and, where it clips, one more read and a write."""

import math
import warnings
from collections.abc import Iterable, Sequence
from types import GeneratorType
from typing import Any

import torch
from torch import Tensor

from onepass._arguments import as_number, as_tensors
from onepass._dtensor import is_dtensor, local_part
from onepass._native import ops
from onepass.optim._hidden_shards import refuse_hidden_shards
from onepass.optim._norm import by_device, combined, device_norms, is_distributed, mesh_norms


def scale_gradients(gradients: Sequence[Tensor], factor: Tensor) -> None:
    """They may be on several devices, and DTensors."""
    with torch.no_grad():
        for device, own in by_device(map(local_part, gradients)).items():
            ops.scale_.default(own, 1.0, factor.to(device), None)
    if is_distributed():
        torch.autograd.graph.increment_version(list(filter(is_dtensor, gradients)))


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scales the gradients down to a total norm of at most `max_norm`.

    Args:
        parameters: Tensors or DTensors, on any devices. Those without a gradient are passed over.
        max_norm: The limit.
        norm_type: 2, or infinity for the largest magnitude.
        error_if_nonfinite: Raises for an infinite or NaN norm, which waits for the GPU.
        foreach: Changes nothing; it is torch's choice among its own kernels.

    Returns:
        The norm before clipping, in float32.
    """
    limit = as_number("optim", "max_norm", max_norm)
    if not limit >= 0:
        raise ValueError(f"onepass.optim: max_norm is {max_norm}, expected 0 or more")
    if norm_type not in (2, math.inf, "inf"):
        raise ValueError(f"onepass.optim: norm_type is {norm_type}, expected 2 or inf")
    listed = as_tensors("optim", "parameters", parameters)
    if isinstance(parameters, GeneratorType) and not listed:
        warnings.warn("parameters is an empty generator, so nothing is clipped", stacklevel=2)
    maybe_sharded = listed if is_distributed() else []
    refuse_hidden_shards(maybe_sharded, expects_parameters=False)
    gradients = [gradient for parameter in listed if (gradient := parameter.grad) is not None]
    sharded: list[Any] = [gradient for gradient in gradients if is_dtensor(gradient)]
    plain = [gradient for gradient in gradients if not is_dtensor(gradient)]
    is_max = float(norm_type) == math.inf

    with torch.no_grad():
        norms = device_norms(plain, is_max) + mesh_norms(maybe_sharded, sharded, is_max)
        norm = combined(norms, is_max)
        if error_if_nonfinite and not norm.isfinite():
            raise RuntimeError(
                f"onepass.optim: the gradients' total norm of order {float(norm_type)} is "
                f"non-finite ({norm.item()}), so they cannot be clipped"
            )
        scale_gradients(gradients, (limit / (norm + 1e-6)).clamp(max=1))
    # From the parameters where there are no gradients, so that all ranks return the same type.
    meshes = {own.device_mesh for own in sharded or maybe_sharded if hasattr(own, "device_mesh")}
    if plain or len(meshes) != 1:
        return norm
    from torch.distributed.tensor import DTensor

    # As torch returns one, callers go on with full_tensor().
    return DTensor.from_local(norm, *meshes, run_check=False)
