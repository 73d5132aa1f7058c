"""Clipping and AdamW on DTensors and FSDP2, with ranks over gloo, against one process."""

import copy
import functools
import math

import pytest
import torch
from torch import distributed, nn
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.utils._python_dispatch import TorchDispatchMode

from onepass import optim
from onepass.integrations import megatron
from ranks import run_ranks

OPTIONS = {"lr": 0.05, "eps": 1e-3}


class Collectives(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(issubclass(own, DTensor) for own in types):
            return NotImplemented
        if "c10d" in op.namespace:
            self.names.append(op.overloadpacket.__name__)
        return op(*args, **(kwargs or {}))


def placed(whole, like):
    """This rank's part of `whole`, with no communication."""
    if not isinstance(like, DTensor):
        return whole.clone()
    return distribute_tensor(whole.clone(), like.device_mesh, like.placements, src_data_rank=None)


def local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def assert_parts_match(parts, wholes):
    for part, whole in zip(parts, wholes, strict=True):
        assert part.shape == whole.shape
        # Empty shards have several shapes.
        actual, expected = local(part).flatten(), local(placed(whole.detach(), part)).flatten()
        torch.testing.assert_close(actual, expected)


class Weights:
    """Weights and gradients on meshes, and the same in one piece. No mesh means a plain tensor."""

    def __init__(self, device, layouts):
        self.wholes, self.parts = [], []
        for shape, mesh, *placements in layouts:
            whole = part = torch.randn(shape, device=device)
            if mesh is not None:
                part = distribute_tensor(whole, mesh, placements, src_data_rank=None)
            self.wholes.append(whole)
            self.parts.append(nn.Parameter(part.clone()))

    def new_gradients(self):
        for whole, part in zip(self.wholes, self.parts, strict=True):
            whole.grad = torch.randn_like(whole)
            part.grad = placed(whole.grad, part)

    def check(self, reductions):
        for norm_type in 2, math.inf:
            self.new_gradients()
            with Collectives() as seen:
                norm = optim.clip_grad_norm_(self.parts, 0.5, norm_type)
            assert seen.names == ["allreduce_"] * reductions
            expected = nn.utils.clip_grad_norm_(self.wholes, 0.5, norm_type)
            torch.testing.assert_close(local(norm), expected)
            assert_parts_match(*([own.grad for own in of] for of in (self.parts, self.wholes)))

        ours = optim.AdamW(self.parts, max_grad_norm=0.5, **OPTIONS)
        theirs = torch.optim.AdamW(self.wholes, **OPTIONS)
        for _ in range(3):
            self.new_gradients()
            with Collectives() as seen:
                ours.step()
            assert seen.names == ["allreduce_"] * reductions
            torch.testing.assert_close(ours.grad_norm, nn.utils.clip_grad_norm_(self.wholes, 0.5))
            theirs.step()
        assert_parts_match(self.parts, self.wholes)


def check_mixed_lists(mesh):
    uneven, empty = ((9001, 3), mesh, Shard(0)), ((1, 5), mesh, Shard(0))
    copied, plain = ((6,), mesh, Replicate()), ((7,), None)
    Weights(mesh.device_type, [uneven, copied, empty, plain, ((4, 3), mesh, Shard(1))]).check(1)
    Weights(mesh.device_type, [empty]).check(1)
    Weights(mesh.device_type, [copied, plain]).check(0)


def check_one_rank_with_a_nan(mesh):
    weights = Weights(mesh.device_type, [((8,), mesh, Shard(0))])
    weights.new_gradients()
    if mesh.get_rank() == 1:
        weights.parts[0].grad.to_local()[0] = math.nan
    optimizer = optim.AdamW(weights.parts, max_grad_norm=1)
    optimizer.step()
    assert_parts_match(weights.parts, weights.wholes)
    assert optimizer.state[weights.parts[0]]["step"] == 0
    assert optimizer.skipped_steps == 1
    assert optim.clip_grad_norm_(weights.parts, 1, math.inf).full_tensor().isnan()


def check_one_rank_without_gradients(mesh):
    (weight,) = Weights(mesh.device_type, [((8,), mesh, Shard(0))]).parts
    if mesh.get_rank() == 0:
        weight.grad = placed(torch.ones(8, device=mesh.device_type), weight)
    optimizer = optim.AdamW([weight], max_grad_norm=1)
    optimizer.step()
    assert optimizer.grad_norm == optim.clip_grad_norm_([weight], 1).to_local() == 2


def check_partial_gradients(mesh):
    weight = nn.Parameter(DTensor.from_local(torch.zeros(4, device=mesh.device_type), mesh))
    term = torch.full((4,), 4.0 if mesh.get_rank() else -1.0, device=mesh.device_type)
    weight.grad = DTensor.from_local(term, mesh, [Partial()])
    assert optim.clip_grad_norm_(weight, 3).full_tensor() == 6
    optimizer = optim.AdamW([weight], 0.5, max_grad_norm=10)
    optimizer.step()
    assert optimizer.grad_norm.item() == pytest.approx(3)
    assert weight.to_local().tolist() == pytest.approx([-0.5] * 4)


def check_replicas_round_alike(mesh):
    ones = torch.ones(5000, device=mesh.device_type, dtype=torch.bfloat16)
    weight = nn.Parameter(DTensor.from_local(ones.clone(), mesh))
    weight.grad = DTensor.from_local(ones, mesh)
    with torch.random.fork_rng():
        torch.manual_seed(mesh.get_rank())
        optim.AdamW([weight]).step()
    copies = [torch.empty(5000) for _ in range(mesh.size())]
    distributed.all_gather(copies, weight.to_local().detach().float().cpu())
    assert torch.equal(*copies)
    assert len(copies[0].unique()) == 2


def check_megatron(mesh):
    part = torch.full((4,), mesh.get_rank() + 1.0, device=mesh.device_type)
    grads, flag = [DTensor.from_local(part, mesh, [Shard(0)])], part.new_zeros(1).int()
    megatron.multi_tensor_applier(megatron.multi_tensor_scale, flag, [grads, grads], 3.0)
    norm, _ = megatron.multi_tensor_applier(megatron.multi_tensor_l2norm, flag, [grads], False)
    assert norm == 6 * (mesh.get_rank() + 1)


def make_model(device, dtype=torch.float32):
    """Over two ranks, the first layer's shards are uneven and the last one's are empty on one."""
    torch.manual_seed(3)
    return nn.Sequential(nn.Linear(6, 7), nn.Tanh(), nn.Linear(7, 1)).to(device, dtype)


def train(model, optimizer, steps, rows, clip=None):
    weight = local(next(model.parameters()))
    for step in steps:
        batch = torch.randn(8, 6, generator=torch.Generator().manual_seed(step)).to(weight)
        optimizer.zero_grad()
        (model(batch[rows]) - 3).square().mean().backward()
        if clip is not None:
            clip(model.parameters(), 0.5)
        optimizer.step()


def check_fsdp(mesh):
    whole, rows = make_model(mesh.device_type), slice(mesh.get_rank(), None, 2)
    folded, clipped = (fully_shard(copy.deepcopy(whole), mesh=mesh) for _ in "ab")
    theirs = torch.optim.AdamW(whole.parameters(), **OPTIONS)
    train(whole, theirs, range(4), slice(None), nn.utils.clip_grad_norm_)
    train(folded, optim.AdamW(folded.parameters(), max_grad_norm=0.5, **OPTIONS), range(4), rows)
    ours = optim.AdamW(clipped.parameters(), **OPTIONS)
    train(clipped, ours, range(4), rows, optim.clip_grad_norm_)
    for model in folded, clipped:
        assert_parts_match(model.parameters(), whole.parameters())


def save(model, optimizer, folder):
    weights, state = get_state_dict(model, optimizer)
    checkpoint.save({"weights": weights, "state": state}, checkpoint_id=folder)


def load(model, optimizer, folder):
    weights, state = get_state_dict(model, optimizer)
    checkpoint.load({"weights": weights, "state": state}, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)


def check_checkpoints(mesh, folder):
    rows = slice(mesh.get_rank(), None, 2)
    for name, dtype in [
        ("skip_nonfinite", torch.float32),
        ("stochastic_rounding", torch.bfloat16),
        ("master_weights", torch.bfloat16),
    ]:
        runs = []
        # The checkpoint gives the second optimiser its clipping.
        for options in {"max_grad_norm": 0.5, **OPTIONS}, {}:
            model = fully_shard(make_model(mesh.device_type, dtype), mesh=mesh)
            runs.append((model, optim.AdamW(model.parameters(), **{name: True}, **options)))
        train(*runs[0], range(3), rows)
        save(*runs[0], folder / name)
        load(*runs[1], folder / name)
        results = []
        for model, optimizer in runs:
            train(model, optimizer, range(3, 6), rows)
            states = [value for own in optimizer.state.values() for _, value in sorted(own.items())]
            results.append([local(tensor) for tensor in (*model.parameters(), *states)])
        torch.testing.assert_close(*results, rtol=0, atol=0)

    model = fully_shard(make_model(mesh.device_type, torch.bfloat16), mesh=mesh)
    with pytest.raises(ValueError, match="pass master_weights=True"):
        load(model, optim.AdamW(model.parameters()), folder / "master_weights")

    # The shards come together in torch's own optimiser, with no FSDP.
    loaded, unbroken = make_model(mesh.device_type), make_model(mesh.device_type)
    pair = [torch.optim.AdamW(model.parameters(), **OPTIONS) for model in (loaded, unbroken)]
    load(loaded, pair[0], folder / "skip_nonfinite")
    train(loaded, pair[0], range(3, 6), slice(None), nn.utils.clip_grad_norm_)
    train(unbroken, pair[1], range(6), slice(None), nn.utils.clip_grad_norm_)
    torch.testing.assert_close(loaded.state_dict(), unbroken.state_dict())


def check_two_ranks(device, folder):
    mesh = DeviceMesh(device, [0, 1])
    check_mixed_lists(mesh)
    check_one_rank_with_a_nan(mesh)
    check_one_rank_without_gradients(mesh)
    check_replicas_round_alike(mesh)
    check_megatron(mesh)
    check_fsdp(mesh)
    check_checkpoints(mesh, folder)
    if device == "cpu":  # gloo lacks DTensor's own collectives for CUDA
        check_partial_gradients(mesh)


def check_two_axes(device, _):
    mesh = DeviceMesh(device, [[0, 1], [2, 3]], mesh_dim_names=("rows", "columns"))
    hybrid, both = ((5, 3), mesh, Replicate(), Shard(0)), ((3, 5), mesh, Shard(0), Shard(1))
    Weights(device, [hybrid]).check(1)
    Weights(device, [hybrid, both, ((4,), mesh, Replicate(), Replicate()), ((2,), None)]).check(2)
    Weights(device, [both, ((7,), mesh["rows"], Shard(0))]).check(3)
    # As in one stage of a pipeline, a mesh of two axes that is not the whole world.
    stages = DeviceMesh(device, [[[0], [1]], [[2], [3]]], mesh_dim_names=("stage", "dp", "tp"))
    Weights(device, [((3, 5), stages["dp", "tp"], Shard(0), Shard(1))]).check(1)


def check_ranks_that_made_different_groups(device, _):
    distributed.new_group([0, 4])
    mesh = DeviceMesh(device, [[0, 1], [2, 3]])
    if mesh.get_coordinate() is not None:
        Weights(device, [((3, 5), mesh, Shard(0), Shard(1))]).check(2)


def check_zero_redundancy(device):
    for dtype, options in [
        (torch.bfloat16, {"master_weights": True}),
        (torch.bfloat16, {"stochastic_rounding": True, "seed": 5}),
        (torch.float16, {}),
    ]:
        split, whole, resumed = (make_model(device, dtype) for _ in "abc")
        wrappers = [
            ZeroRedundancyOptimizer(model.parameters(), optim.AdamW, **OPTIONS, **options)
            for model in (split, resumed)
        ]
        train(split, wrappers[0], range(2), slice(None))
        for rank in range(2):
            wrappers[0].consolidate_state_dict(rank)
            if rank == distributed.get_rank():
                wrappers[1].load_state_dict(copy.deepcopy(wrappers[0].state_dict()))
        resumed.load_state_dict(split.state_dict())
        train(resumed, wrappers[1], range(2, 4), slice(None))
        train(whole, optim.AdamW(whole.parameters(), **OPTIONS, **options), range(4), slice(None))
        torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)
    with pytest.raises(ValueError, match="ZeroRedundancyOptimizer gives each rank only some"):
        ZeroRedundancyOptimizer(whole.parameters(), optim.AdamW, max_grad_norm=1)


def check_fsdp1(device):
    for use_orig_params in False, True:
        model = FullyShardedDataParallel(
            make_model(device), device_id=torch.device(device), use_orig_params=use_orig_params
        )
        for options in {"max_grad_norm": 1}, {"skip_nonfinite": True}:
            with pytest.raises(RuntimeError, match="sharded by FSDP1"):
                optim.AdamW(model.parameters(), **options).step()
        with pytest.raises(RuntimeError, match="sharded by FSDP1"):
            optim.clip_grad_norm_(model.parameters(), 1)

        # The way that the error advises.
        train(
            model,
            optim.AdamW(model.parameters(), **OPTIONS),
            range(2),
            slice(None),
            lambda _, limit, own=model: own.clip_grad_norm_(limit),
        )
        whole = make_model(device)
        theirs = torch.optim.AdamW(whole.parameters(), **OPTIONS)
        train(whole, theirs, range(2), slice(None), nn.utils.clip_grad_norm_)
        batch = torch.ones(6, device=device)
        torch.testing.assert_close(model(batch), whole(batch))


def check_swapped_partitions(device):
    """DeepSpeed's ZeRO puts a flat part of each group in that group's place."""
    optimizer = optim.AdamW(make_model(device).parameters(), max_grad_norm=1)
    part = torch.ones(5, device=device, requires_grad=True)
    part.grad, optimizer.param_groups[0]["params"] = torch.ones_like(part), [part]
    with pytest.raises(RuntimeError, match="DeepSpeed's gradient_clipping"):
        optimizer.step()
    assert (part == 1).all()
    optim.AdamW([part], max_grad_norm=1).step()
    assert (part < 1).all()


def check_wrappers(device, _):
    check_zero_redundancy(device)
    check_fsdp1(device)
    check_swapped_partitions(device)


def seeded_alike(check, device, folder):
    torch.manual_seed(0)
    check(device, folder)


@pytest.fixture
def spawn(tmp_path):
    return lambda ranks, check, device: run_ranks(
        functools.partial(seeded_alike, check), ranks, device, tmp_path
    )


def test_two_ranks_give_what_one_process_does(spawn, device):
    spawn(2, check_two_ranks, device)


def test_meshes_with_two_axes(spawn):
    spawn(4, check_two_axes, "cpu")


def test_a_mesh_needs_no_group_of_its_own(spawn):
    spawn(5, check_ranks_that_made_different_groups, "cpu")


def test_wrappers_that_shard_plain_tensors(spawn):
    spawn(2, check_wrappers, "cpu")
