"""This process's place among those that torchrun started, or its being alone."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import distributed

from examples.finetune.settings import InputError


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    rank: int = 0
    count: int = 1

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def say(self, text: str) -> None:
        if self.is_first:
            print(text, flush=True)

    def wait(self) -> None:
        if self.count > 1:
            distributed.barrier()

    def on_first(self, action: Callable[[], object]) -> None:
        """The others wait for it, and all stop with its error."""
        failure: list[str | None] = [None]
        if self.is_first:
            try:
                action()
            except (InputError, OSError) as error:
                failure = [str(error)]
        if self.count > 1:
            distributed.broadcast_object_list(failure)
        if failure[0] is not None:
            raise InputError(failure[0])


def _is_alone() -> bool:
    return int(os.environ.get("WORLD_SIZE", 1)) == 1


@contextmanager
def joined(device_type: str) -> Iterator[Ranks]:
    if _is_alone():
        yield Ranks(torch.device(device_type))
        return
    device = torch.device(device_type)
    if device_type == "cuda":
        if (wanted := int(os.environ["LOCAL_WORLD_SIZE"])) > torch.cuda.device_count():
            raise InputError(f"{wanted} ranks need a GPU each, not {torch.cuda.device_count()}.")
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    distributed.init_process_group("nccl" if device_type == "cuda" else "gloo")
    try:
        yield Ranks(device, distributed.get_rank(), distributed.get_world_size())
    finally:
        distributed.destroy_process_group()


def exit_if_one_of_several() -> None:
    """Ends a finished rank's process without Python's shutdown.

    torch's caches keep a destroyed group's gloo threads alive. If one is still freeing the last
    message when Python shuts down, the process aborts, and torchrun reports the run as failed.
    """
    if not _is_alone():
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)
