"""Runs a function on several ranks, which talk over gloo on this machine."""

import datetime
import multiprocessing
import os

import torch
from torch import distributed

# Importing these takes longer than most ranks' work, so one process does it and the ranks are
# forked from that.
multiprocessing.set_forkserver_preload(
    ["onepass", "pytest", "torch._dynamo", "torch.distributed.fsdp", "torch.distributed.tensor"]
)


def run_ranks(work, ranks, device, folder):
    """Calls `work(device, folder)` on each rank. The ranks of a GPU test share one GPU."""
    torch.multiprocessing.start_processes(
        _run_rank,
        (work, ranks, device, folder),
        nprocs=ranks,
        # CUDA does not survive a fork, and one of those imports may have touched it.
        start_method="spawn" if device == "cuda" else "forkserver",
    )


def _run_rank(rank, work, ranks, device, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.manual_seed(rank)  # forked ranks would otherwise agree by accident
    if device == "cuda":
        torch.cuda.set_device(0)
    patience = datetime.timedelta(seconds=300)
    distributed.init_process_group("gloo", f"file://{folder}/store", patience, ranks, rank)
    work(device, folder)
    distributed.barrier()
    distributed.destroy_process_group()
