"""Turns a loss's DTensors into this rank's tensors and a process group, and its results back."""

# Neither DTensor nor torch.ops has types to import cheaply.
# ruff: noqa: ANN401

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from onepass._dtensor import is_dtensor
from onepass.losses._shards import Group


def whole(tensor: Any) -> Any:
    # torch.compile cannot look for an attribute of a changing number.
    is_spread = isinstance(tensor, Tensor) and is_dtensor(tensor)
    return tensor.full_tensor() if is_spread else tensor


def replicated_like(input: Any, results: Sequence[Tensor]) -> Sequence[Tensor]:
    if not is_dtensor(input):
        return results
    from torch.distributed.tensor import DTensor

    return [DTensor.from_local(result, input.device_mesh, run_check=False) for result in results]


class ClassShards:
    """The mesh dimension that splits a DTensor's classes. Along the others it is gathered."""

    def __init__(
        self,
        tensor: Any,
        class_dim: int,
        group: Group,
        shard_sizes: Sequence[int] | None,
    ) -> None:
        from torch.distributed.tensor import Replicate, Shard

        self._is_overruled = group is not None or shard_sizes is not None
        self.placements: list[Any] = [Replicate()] * tensor.device_mesh.ndim
        self.group: Group = None
        self.sizes: list[int] | None = None
        splitting = [
            axis
            for axis, placement in enumerate(tensor.placements)
            if type(placement) is Shard and placement.dim % tensor.dim() == class_dim
        ]
        if splitting:
            axis = splitting[-1]
            self.placements[axis] = Shard(class_dim)
            self.group = tensor.device_mesh.get_group(axis)
            classes, ranks = tensor.shape[class_dim], tensor.device_mesh.size(axis)
            most = -(-classes // ranks)  # as torch.chunk cuts
            self.sizes = [max(min(most, classes - rank * most), 0) for rank in range(ranks)]

    def check(self) -> None:
        """Apart from the constructor, since the other ranks can be told once the group is known."""
        if self._is_overruled:
            raise ValueError(
                "onepass.losses: a DTensor has its own process_group and shard_sizes; pass neither"
            )

    def own_part(self, tensor: Any) -> Any:
        if not is_dtensor(tensor):
            return tensor
        return tensor.redistribute(placements=self.placements).to_local()
