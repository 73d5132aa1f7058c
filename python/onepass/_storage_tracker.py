"""Notes every storage that operators create, without keeping any alive.

The garbage collector's list of objects would miss the usual leaks: tensors that only C++ holds,
in an autograd graph or in an extension.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from onepass._torch_private import TorchDispatchMode, tree_leaves


@dataclass(frozen=True)
class TensorOrigin:
    """A kind of tensor, and the operator that made it."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    nbytes: int
    operator: str

    def __str__(self) -> str:
        return (
            f"{list(self.shape)} {self.dtype} on {self.device}, "
            f"{self.nbytes:,} bytes, from {self.operator}"
        )


def _storages(values: object) -> dict[StorageWeakRef, torch.Tensor]:
    return {
        StorageWeakRef(value.untyped_storage()): value
        for value in tree_leaves(values)
        if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested
    }


class StorageTracker(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._created: dict[StorageWeakRef, TensorOrigin] = {}

    def __torch_dispatch__(
        self,
        func: Callable[..., object],
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        result = func(*args, **(kwargs or {}))
        # torch.tensor and torch.from_numpy make their tensor first and then show it to this one.
        given = {} if func is torch.ops.aten.lift_fresh.default else _storages((args, kwargs))
        for storage, tensor in _storages(result).items():
            if storage not in given:
                nbytes = tensor.untyped_storage().nbytes()
                self._created[storage] = TensorOrigin(
                    tuple(tensor.shape), tensor.dtype, tensor.device, nbytes, str(func)
                )
        return result

    def survivors(self) -> Iterator[TensorOrigin]:
        return (origin for storage, origin in self._created.items() if not storage.expired())
