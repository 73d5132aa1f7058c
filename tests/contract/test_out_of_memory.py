"""A call that runs out of GPU memory raises, keeps nothing, and can be made again.

The card is never filled: torch's allocator is only forbidden to ask it for more.
"""

import gc
import time
from contextlib import contextmanager, nullcontext
from functools import partial

import pytest
import torch

from onepass import optim
from support import every_other
from tests.contract.rows import ROWS
from tests.contract.steps import assert_identical, copies, gradients, upstream_for
from tests.optim import runs as optimizer_runs

pytestmark = pytest.mark.gpu

LARGEST_SMALL_BLOCK = 2**20  # the allocator has one pool for these, and one for larger ones
MOST_POINTS = 16


def allocate(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


@pytest.fixture(autouse=True)
def needs_torchs_own_cache():
    probe = allocate(1)
    if torch.cuda.get_allocator_backend() != "native" or not torch.cuda.memory_reserved():
        pytest.skip("needs torch's caching allocator")
    del probe
    gc.collect()


@contextmanager
def recording(sizes):
    """Adds the size of each allocation to the list."""
    torch.cuda.memory._record_memory_history(context=None, stacks="python", clear_history=True)
    try:
        yield
        trace = torch.cuda.memory._snapshot()["device_traces"][torch.cuda.current_device()]
        sizes += [entry["size"] for entry in trace if entry["action"] == "alloc"]
    finally:
        torch.cuda.memory._record_memory_history(None)


def gaps():
    """The sizes that fill the cache's free blocks on this stream, smallest first."""
    here = torch.cuda.current_device(), torch.cuda.current_stream().cuda_stream, (0, 0)
    sizes = []
    for segment in torch.cuda.memory_snapshot():
        if (segment["device"], segment["stream"], segment["segment_pool_id"]) == here:
            free = [block["size"] for block in segment["blocks"] if block["state"] == "inactive"]
            if segment["segment_type"] == "small":
                sizes += [min(size, LARGEST_SMALL_BLOCK) for size in free]
            else:
                sizes += [size for size in free if size > LARGEST_SMALL_BLOCK]
    return sorted(sizes)


@contextmanager
def room_for(sizes):
    """Leaves free blocks of these sizes, and no other memory."""
    room, plugs = [allocate(size) for size in sizes], []
    torch.cuda.empty_cache()
    fraction = torch.cuda.get_per_process_memory_fraction()
    torch.cuda.set_per_process_memory_fraction(0.0)
    try:
        while free := gaps():
            plugs += map(allocate, free)
        room.clear()
        yield
    finally:
        plugs.clear()
        torch.cuda.set_per_process_memory_fraction(fraction)


def shortages(sizes):
    """Room for none of a call's allocations, for the first, for the first two, and so on."""
    count = min(len(sizes), MOST_POINTS)
    points = [index * (len(sizes) - 1) // max(count - 1, 1) for index in range(count)]
    return [partial(room_for, sizes[:point]) for point in points]


def assert_memory_returns_to(baseline):
    # Backward runs on torch's own thread, which wakes the caller first and cleans up after.
    patience = time.monotonic() + 2
    while torch.cuda.memory_allocated() > baseline and time.monotonic() < patience:
        time.sleep(0.001)
    assert torch.cuda.memory_allocated() <= baseline


def unless_out_of_memory(work):
    try:
        return work()
    except torch.OutOfMemoryError:
        return None


PASSES = [
    pytest.param(row, name, id=f"{row.name}-{name}")
    for row in ROWS
    for name in ("forward", "backward")[: 1 + row.differentiable]
]


# The second takes the paths that copy and convert their inputs.
@pytest.mark.parametrize(
    ("dtype", "layout"), [(torch.float32, torch.clone), (torch.bfloat16, every_other)]
)
@pytest.mark.parametrize(("row", "starved"), PASSES)
def test_an_operator(row, starved, dtype, layout):
    source = row.make(5, "cuda", dtype)

    def step(condition=nullcontext):
        """Only one pass is under the condition, or backward would live on what forward freed."""
        args = copies(source, layout)
        with condition() if starved == "forward" else nullcontext():
            out = row.call(*args)
        upstream = layout(upstream_for(out))
        with condition() if starved == "backward" else nullcontext():
            grads = gradients(out, args, upstream)
        return [tensor.detach().cpu() for tensor in (out, *grads)]

    expected, sizes = step(), []  # cuBLAS keeps a workspace from its first call
    time.sleep(0.05)  # for torch's thread to clean up
    baseline = torch.cuda.memory_allocated()
    step(partial(recording, sizes))
    assert sizes or (row.overwrites_first and starved == "backward")
    for number, shortage in enumerate(shortages(sizes)):
        assert_memory_returns_to(baseline)
        results = unless_out_of_memory(partial(step, shortage))
        if results is not None:  # the rest fitted where its temporaries had been
            assert number > 0
            assert_identical(results, expected)
        assert_memory_returns_to(baseline)
        assert_identical(step(), expected)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {}),
        (torch.float32, {"amsgrad": True, "max_grad_norm": 1}),
        (torch.bfloat16, {"master_weights": True, "skip_nonfinite": True}),
        (torch.bfloat16, {"stochastic_rounding": True}),
    ],
    ids=str,
)
def test_a_first_step_that_is_repeated_equals_an_unbroken_one(dtype, options):
    def make():
        weights = optimizer_runs.make_weights("cuda", dtype)
        groups = [{"params": weights[:3]}, {"params": weights[3:], "lr": 0.01}]
        optimizer = optim.AdamW(groups, 0.1, **options)
        optimizer_runs.set_gradients(optimizer, 0)
        return optimizer

    def first_step(optimizer, condition):
        with condition():
            optimizer.step()
        return optimizer

    sizes = []
    unbroken = optimizer_runs.run(first_step(make(), partial(recording, sizes)), [1])
    failures = 0
    for shortage in shortages(sizes):
        optimizer = make()
        if unless_out_of_memory(partial(first_step, optimizer, shortage)) is None:
            failures += 1
            weights = optimizer_runs.weights_of(optimizer)
            assert_identical(weights, optimizer_runs.make_weights("cuda", dtype))
            optimizer.step()
        snapshots = map(optimizer_runs.snapshot, (optimizer_runs.run(optimizer, [1]), unbroken))
        optimizer_runs.assert_identical(*snapshots)
    assert failures > 1
