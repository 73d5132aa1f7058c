"""Finding leaks in a training step, and giving freed host memory back to the system."""

import gc
from array import array
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from numbers import Integral

import torch

from onepass._native import _C
from onepass._storage_tracker import StorageTracker, TensorOrigin

__all__ = ["LeakReport", "TensorOrigin", "leak_check", "release_host_memory"]

_ROUNDS = 4
# malloc's per-thread caches count as memory in use, and move a reading by a few small blocks.
_HOST_NOISE_BYTES = 256
# They and the GPU driver's queues can also take many calls to fill, so slight growth is watched
# for longer. Large growth is not: the step might run out of memory.
_SLIGHT_BYTES = 2**16
_MOST_ROUNDS = 32


@dataclass(frozen=True)
class LeakReport:
    """What `leak_check` found. Print it for a summary."""

    device_bytes_per_call: float
    host_bytes_per_call: float
    tensors: dict[TensorOrigin, float]
    """The kinds of tensor that stayed alive, largest first, and how many of each per call."""

    @property
    def leaked(self) -> bool:
        return self.device_bytes_per_call > 0 or self.host_bytes_per_call > 0 or bool(self.tensors)

    def __str__(self) -> str:
        growth = (
            f"Growth per call: {self.device_bytes_per_call:,.0f} bytes on the device, "
            f"{self.host_bytes_per_call:,.0f} on the host"
        )
        kept = [f"  {count:.3g} per call: {origin}" for origin, count in self.tensors.items()]
        return "\n".join([growth, *kept])


def _device_bytes_in_use() -> int:
    """Also waits for the GPUs in use, since work in their queues holds host memory."""
    if not torch.cuda.is_initialized():
        return 0
    gpus = [gpu for gpu in range(torch.cuda.device_count()) if torch.cuda.memory_reserved(gpu)]
    for gpu in gpus:
        torch.cuda.synchronize(gpu)
    return sum(torch.cuda.memory_allocated(gpu) for gpu in gpus)


def _least_growth(readings: Sequence[int]) -> int:
    return max(min((after - before for before, after in pairwise(readings)), default=0), 0)


def leak_check(fn: Callable[[], object], *, calls: int = 10, warmup: int = 3) -> LeakReport:
    """Repeats a step and reports what it leaves behind.

    Growth counts only if it comes in every round, so caches that fill once and tensors that the
    next call replaces, such as gradients, are no leak. There are four rounds, or up to 32 while the
    host grows slightly, and then two that name the tensors.

    Args:
        fn: The step. Its result is dropped.
        calls: Calls in a round. Raise it for a leak that comes less often than this.
        warmup: Calls before anything is measured.
    """
    for name, value, least in ("calls", calls, 1), ("warmup", warmup, 0):
        if not isinstance(value, Integral):
            raise TypeError(f"onepass.memory.leak_check: {name} is {value!r}, expected an integer")
        if value < least:
            raise ValueError(
                f"onepass.memory.leak_check: {name} is {value}, expected {least} or more"
            )

    def repeat(count: int) -> None:
        for _ in range(count):
            fn()
        gc.collect()

    device, host = array("q", [0] * (_MOST_ROUNDS + 1)), array("q", [0] * (_MOST_ROUNDS + 1))
    for done in range(_MOST_ROUNDS + 1):
        repeat(calls if done else warmup)
        device[done], host[done] = _device_bytes_in_use(), _C.host_bytes_in_use()
        on_device, on_host = _least_growth(device[: done + 1]), _least_growth(host[: done + 1])
        if done >= _ROUNDS and (on_device or not _HOST_NOISE_BYTES < on_host <= _SLIGHT_BYTES):
            break
    if on_host <= _HOST_NOISE_BYTES:
        on_host = 0

    # Tracking allocates too, so it has a round of its own. The last round replaces whatever
    # is meant to live only until the next call.
    with StorageTracker() as tracker:
        repeat(calls)
    repeat(calls)
    kept = Counter(tracker.survivors())
    largest_first = sorted(kept, key=lambda origin: -origin.nbytes * kept[origin])
    tensors = {origin: kept[origin] / calls for origin in largest_first}
    return LeakReport(on_device / calls, on_host / calls, tensors)


def release_host_memory() -> int:
    """Gives freed host memory back to the system, and returns how many bytes that was.

    glibc keeps the pages of freed CPU tensors, so a process stays large after its model has moved
    to the GPU. This touches no live data.
    """
    gc.collect()
    return _C.release_free_host_pages()
