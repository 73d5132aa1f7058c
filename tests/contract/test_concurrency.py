"""Calls from several threads at once, each on its own stream, give the bits of a lone call."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch

from tests.contract.rows import ROWS
from tests.contract.steps import assert_identical, copies, step

# They differ, so that a thread which took another's scratch or launch shape would be wrong.
SIZES = 3, 17, 40, 64
ROUNDS = 4


def results_of(calls):
    return [step(row.call, copies(args)) for row, args in calls]


def assert_threads_agree(jobs, device):
    """Each job is one thread's list of rows and their arguments."""
    expected = [results_of(calls) for calls in jobs]
    start, threads = Barrier(len(jobs), timeout=60), torch.get_num_threads()
    streams = [torch.cuda.Stream() if device == "cuda" else None for _ in jobs]
    if device == "cuda":
        # A GPU would finish each kernel before the next was launched. Held back for a while, the
        # streams fill up and then run side by side.
        torch.cuda._sleep(200_000_000)
        for stream in streams:
            stream.wait_stream(torch.cuda.current_stream())

    def work(number):
        torch.set_num_threads(threads)  # a CPU's matrix products may depend on it
        # A GPU's backward passes all share one of torch's threads, unless a caller runs its own.
        torch.autograd.set_multithreading_enabled(number % 2 == 0)
        if device == "cuda":
            torch.cuda.set_stream(streams[number])
        start.wait()
        return [results_of(jobs[number]) for _ in range(ROUNDS)]

    with ThreadPoolExecutor(len(jobs)) as pool:
        actual = list(pool.map(work, range(len(jobs))))
    if device == "cuda":
        torch.cuda.synchronize()
    for rounds, lone in zip(actual, expected, strict=True):
        for results in rounds:
            for result, wanted in zip(results, lone, strict=True):
                assert_identical(result, wanted)


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)
def test_one_operator_on_every_thread(row, device):
    dtypes = torch.float32, torch.bfloat16, torch.float32, torch.bfloat16
    pairs = zip(SIZES, dtypes, strict=True)
    assert_threads_agree([[(row, row.make(size, device, dtype))] for size, dtype in pairs], device)


def test_different_operators_side_by_side(device):
    calls = [(row, row.make(9, device, torch.float32)) for row in ROWS]
    starts = range(0, len(calls), len(calls) // 4)
    assert_threads_agree([calls[start:] + calls[:start] for start in starts], device)
