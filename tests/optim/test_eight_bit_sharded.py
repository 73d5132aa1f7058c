"""8-bit state under FSDP2 and other sharding, and its checkpoints on other numbers of ranks."""

import copy

import pytest
import torch
from torch import distributed, nn
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    get_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from onepass import optim
from ranks import run_ranks
from tests.optim.byte_formats import MOMENTS, moment_of
from tests.optim.runs import assert_identical

OPTIONS = {"lr": 0.02, "eps": 1e-3, "state_bits": 8, "weight_bits": 24}


def make_model(device):
    """Rows with and without whole blocks. On three ranks, shards are uneven and some are empty."""
    torch.manual_seed(3)
    sizes = [(64, 37), (37, 32), (32, 1)]
    return nn.Sequential(*(nn.Linear(*size) for size in sizes)).to(device, torch.bfloat16)


def start(device, mesh=None, **options):
    model = make_model(device)
    if mesh is not None:
        fully_shard(model, mesh=mesh)
    return model, optim.AdamW(model.parameters(), **OPTIONS | options)


def local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def train(model, optimizer, steps):
    weight = local(next(model.parameters()))
    for step in steps:
        batch = torch.randn(8, 64, generator=torch.Generator().manual_seed(step)).to(weight)
        loss = (model(batch) - 3).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return loss.item()


def state_of(model, optimizer):
    return dict(zip(("weights", "state"), get_state_dict(model, optimizer), strict=True))


def load(model, optimizer, folder):
    state = state_of(model, optimizer)
    checkpoint.load(state, checkpoint_id=folder)
    set_state_dict(
        model, optimizer, model_state_dict=state["weights"], optim_state_dict=state["state"]
    )


def own_values(model, optimizer):
    """This rank's weights, low bytes and moments, flat."""
    values = []
    for weight in model.parameters():
        state = {key: local(tensor) for key, tensor in optimizer.state[weight].items()}
        values += [local(weight).detach().flatten(), state["weight_low_byte"].flatten()]
        values += [moment_of(state, key) for key in MOMENTS[:2]]
    return [own.cpu() for own in values]


def gathered(values, mesh):
    parts = [None] * mesh.size()
    distributed.all_gather_object(parts, values, mesh.get_group())
    return [torch.cat(own) for own in zip(*parts, strict=True)]


def assert_same_values(actual, expected):
    """In other blocks, a mean far below its neighbours may lose its last bits."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-6)


def check_fsdp(device, folder):
    mesh = DeviceMesh(device, [0, 1, 2])
    first, second = start(device, mesh, max_grad_norm=0.5), start(device, mesh)
    loss = train(*first, range(3))
    assert loss == pytest.approx(train(*start(device, max_grad_norm=0.5), range(3)), rel=0.05)
    checkpoint.save(state_of(*first), checkpoint_id=folder / "three")
    whole = gathered(own_values(*first), mesh)

    load(*second, folder / "three")
    later = train(*first, range(3, 6))
    train(*second, range(3, 6))
    assert_identical(own_values(*second), own_values(*first))

    # The third rank only looks on, with a model that is not sharded.
    pair = DeviceMesh(device, [0, 1])
    is_sharded = distributed.get_rank() < 2
    fewer = start(device, pair if is_sharded else None)
    load(*fewer, folder / "three")
    values = own_values(*fewer)
    assert_same_values(gathered(values, pair) if is_sharded else values, whole)
    assert train(*fewer, range(3, 6)) == pytest.approx(later, rel=0.05)

    model = fully_shard(make_model(device), mesh=mesh)
    with pytest.raises(ValueError, match="pass weight_bits=24"):
        load(model, optim.AdamW(model.parameters(), state_bits=8), folder / "three")

    # Shards are converted where they are.
    before = own_values(*first)
    first[1].state_bits = None
    assert all(isinstance(state["exp_avg"], DTensor) for state in first[1].state.values())
    second[1].load_state_dict(first[1].state_dict())
    assert_identical(own_values(*second), before)

    if device == "cpu":  # gloo lacks DTensor's own collectives for CUDA
        full = StateDictOptions(full_state_dict=True)
        saved, third = get_optimizer_state_dict(*second, options=full), start(device, mesh)
        third[0].load_state_dict(second[0].state_dict())
        set_optimizer_state_dict(*third, saved, options=full)
        assert_identical(own_values(*third), before)


def check_columns(device):
    """Only the first width gives each rank whole blocks."""
    mesh = DeviceMesh(device, [0, 1, 2])
    for width, key in (192, "exp_avg_codes"), (64, "exp_avg"):
        torch.manual_seed(0)
        whole = torch.randn(5, width, device=device)
        weight = distribute_tensor(whole, mesh, [Shard(1)], src_data_rank=None)
        weight.grad = weight.clone()
        first, second = (optim.AdamW([weight], state_bits=8) for _ in "ab")
        first.step()
        assert key in first.state_dict()["state"][0]
        second.load_state_dict(first.state_dict())
        second.state_bits = None
        mean = second.state[weight]["exp_avg"]
        assert mean.placements == weight.placements
        torch.testing.assert_close(local(mean), 0.1 * local(weight.grad), rtol=1 / 8, atol=1e-5)


def check_zero_redundancy(device):
    split, resumed, whole = make_model(device), make_model(device), start(device)
    wrappers = [
        ZeroRedundancyOptimizer(model.parameters(), optim.AdamW, **OPTIONS)
        for model in (split, resumed)
    ]
    train(split, wrappers[0], range(2))
    for rank in range(3):
        wrappers[0].consolidate_state_dict(rank)
        if rank == distributed.get_rank():
            wrappers[1].load_state_dict(copy.deepcopy(wrappers[0].state_dict()))
    resumed.load_state_dict(split.state_dict())
    train(resumed, wrappers[1], range(2, 4))
    train(*whole, range(4))
    assert_identical(resumed.state_dict(), whole[0].state_dict())


def check_three_ranks(device, folder):
    check_fsdp(device, folder)
    check_columns(device)
    if device == "cpu":
        check_zero_redundancy(device)


def test_three_ranks_train_and_resume_on_three_two_or_one(device, tmp_path):
    run_ranks(check_three_ranks, 3, device, tmp_path)
