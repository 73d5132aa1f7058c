"""The bilateral grid's operators, with their rows for the contract suite."""

import math

import pytest
import torch

from contract_row import Row, assert_all_blocks_equal, repeated, replaced
from onepass.isp import slice_grid, total_variation
from support import as_float64, assert_near
from tests.isp import grid_reference as reference


def with_gradients(call, rgb, grids, *others, **options):
    out = call(rgb, grids, *others, **options)
    upstream = torch.arange(out.numel()).view(out.shape).sin().to(out)
    return [out, *torch.autograd.grad(out, [rgb, grids], upstream)]


def leaves(device, *tensors):
    return [tensor.to(device).requires_grad_() for tensor in tensors]


@pytest.mark.parametrize("shape", [(8, 16, 16), (2, 2, 2), (7, 5, 15)])
@pytest.mark.parametrize("size", [(1, 1), (1, 77), (45, 1), (70, 131)])
@pytest.mark.parametrize("has_coords", [False, True])
def test_sizes_and_places(device, shape, size, has_coords):
    inputs = leaves(device, 0.5 + 0.5 * torch.randn(3, *size, 3), reference.random_grids(4, shape))
    coords = (0.5 + 0.4 * torch.randn(*size, 2)).to(device) if has_coords else None
    indices = torch.tensor([3, 1, 3])
    actual = with_gradients(slice_grid, *inputs, indices.to(device), coords=coords)
    exact = with_gradients(
        reference.slice_grid,
        *map(as_float64, inputs),
        indices,
        coords.double().cpu() if has_coords else None,
    )
    for ours, theirs in zip(actual, exact, strict=True):
        assert_near(ours, theirs)


# A GPU has other kernels for images whose cells are at least eight pixels a side.
@pytest.mark.parametrize(
    ("shape", "size"),
    [
        ((8, 16, 16), (128, 128)),
        ((8, 16, 16), (151, 481)),
        ((2, 2, 2), (97, 33)),
        ((11, 3, 5), (170, 1031)),
        ((32, 2, 16), (16, 140)),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_cells_of_many_pixels(device, shape, size, dtype):
    planar = (0.5 + 0.5 * torch.randn(3, 3, *size)).to(dtype)
    planar[0] = planar[0] * 0.125 + 0.25  # so that its tiles leave levels out
    rgb = planar.permute(0, 2, 3, 1)
    level = rgb.float() @ torch.tensor([0.299, 0.587, 0.114]) * (shape[0] - 1)
    rgb[(level - level.round()).abs() < 1e-4] = 0.37  # the slope jumps at a node
    inputs = leaves(device, rgb, reference.random_grids(4, shape))
    indices = torch.tensor([3, 1, 3])
    actual = with_gradients(slice_grid, *inputs, indices.to(device))
    exact = with_gradients(reference.slice_grid, *map(as_float64, inputs), indices)
    for ours, theirs in zip(actual, exact, strict=True):
        assert_near(ours, theirs, 2e-5 if dtype == torch.float32 else 1e-2)


@pytest.mark.parametrize("kind", ["mesh", "shuffled", "dented", "sheared"])
def test_coordinates_on_a_mesh_or_near_one(device, kind):
    """Those kernels also serve the rows and tiles in which coordinates form a mesh."""
    xs, ys = ((torch.arange(side) + 0.5) / side for side in (1100, 70))
    if kind == "shuffled":
        xs, ys = 1.2 * xs[torch.randperm(1100)] - 0.1, ys[torch.randperm(70)]
    coords = torch.stack(torch.meshgrid(xs, ys, indexing="xy"), -1)
    if kind == "dented":
        coords[40, 77, 0], coords[7, 1090, 1], coords[69, 1099] = 0.9, 0.8, 0.1
    if kind == "sheared":
        coords += 0.1 * coords.flip(-1)
    inputs = leaves(device, torch.rand(2, 70, 1100, 3), reference.random_grids(2, (6, 4, 9)))
    indices = torch.tensor([1, 0])
    actual = with_gradients(slice_grid, *inputs, indices.to(device), coords=coords.to(device))
    exact = with_gradients(reference.slice_grid, *map(as_float64, inputs), indices, coords.double())
    for ours, theirs in zip(actual, exact, strict=True):
        assert_near(ours, theirs)


@pytest.mark.parametrize("index", ["one", "each"])
def test_many_rays_of_few_grids(device, index):
    inputs = leaves(device, torch.rand(70_000, 1, 1, 3), reference.random_grids(3, (2, 2, 3)))
    coords = torch.rand(70_000, 1, 1, 2)
    indices = torch.randint(3, [70_000]) if index == "each" else torch.ones(70_000).long()
    given = indices.to(device) if index == "each" else 1
    actual = with_gradients(slice_grid, *inputs, given, coords=coords.to(device))
    exact = with_gradients(reference.slice_grid, *map(as_float64, inputs), indices, coords.double())
    for ours, theirs in zip(actual, exact, strict=True):
        assert_near(ours, theirs)


def test_a_crop_in_pixels_is_a_part_of_the_whole(device):
    rgb, grids = torch.rand(30, 40, 3, device=device), reference.random_grids(1).to(device)
    centres = (torch.arange(side, device=device) + 0.5 for side in (40, 30))
    pixels, crop = torch.stack(torch.meshgrid(*centres, indexing="xy"), -1), (slice(7, 20),) * 2
    actual = slice_grid(rgb[crop], grids, 0, coords=pixels[crop], resolution=(40, 30))
    assert_near(actual, slice_grid(rgb, grids, 0)[crop])


@pytest.mark.parametrize("images", [2, 9])
def test_an_image_with_no_grid_stays_as_it_is(device, images):
    rgb, grids = leaves(device, torch.rand(images, 9, 9, 3), reference.random_grids(2))
    indices = torch.tensor([-1] * (images - 1) + [1], device=device)
    out, _, of_grids = with_gradients(slice_grid, rgb, grids, indices)
    assert_near(out[:-1], rgb[:-1])
    assert_near(slice_grid(rgb, grids, None), rgb)
    assert [bool(own.any()) for own in of_grids] == [False, True]


@pytest.mark.parametrize("scale", [1e-40, 1e-12, 1e30])
def test_gradients_of_any_size_are_summed_well(device, scale):
    rgb, grids = leaves(device, torch.rand(1, 40, 40, 3), reference.random_grids(1))
    gradients = [
        torch.autograd.grad(slice_grid(rgb, grids, 0), grids, torch.full_like(rgb, own))[0].double()
        for own in (scale, 1)
    ]
    assert_near(gradients[0] / scale, gradients[1], 1e-3 if scale < 1e-38 else 2e-5)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("shape", [(8, 16, 16), (8, 2, 2)])
def test_a_bad_pixel_spoils_nothing_else(device, bad, shape):
    good, grids = leaves(device, torch.rand(20, 20, 3), reference.random_grids(1, shape))
    spoilt, upstream = good.detach().clone(), torch.randn_like(good)
    spoilt[3, 4, 1], upstream[3, 4] = bad, 0
    out = slice_grid(spoilt.requires_grad_(), grids, 0)
    assert (~out.isfinite()).any(-1).nonzero().tolist() == [[3, 4]]
    expected = torch.autograd.grad(slice_grid(good, grids, 0), [good, grids], upstream)
    torch.testing.assert_close(torch.autograd.grad(out, [spoilt, grids], upstream), expected)
    upstream[3, 4] = bad
    (of_grids,) = torch.autograd.grad(slice_grid(good, grids, 0), grids, upstream)
    torch.testing.assert_close(of_grids, expected[1])


def make_slice(size, device, dtype):
    rgb, grids = 0.5 + 0.3 * torch.randn(size, 9, 37, 3), reference.random_grids(7)
    indices = torch.randint(7, [size], device=device)
    return [*leaves(device, rgb.to(dtype), grids.to(dtype)), indices]


def call_slice(rgb, grids, indices, coords=None, resolution=None):
    return slice_grid(rgb, grids, indices, coords=coords, resolution=resolution)


def bad_slice(args):
    rgb, grids, indices = args
    coords = rgb.detach()[..., :2]
    return [
        (replaced(args, 0, rgb[..., :2]), ValueError, r"rgb has shape .* expected \[H, W, 3\]"),
        (replaced(args, 1, grids[:, :, :1]), ValueError, "2 or more nodes a side"),
        (replaced(args, 1, grids.double()), TypeError, "grids has dtype float64"),
        (replaced(args, 1, grids.to("meta")), ValueError, "grids is on meta"),
        (replaced(args, 2, 7), IndexError, "grid_idx is 7, but there are 7 grids"),
        (replaced(args, 2, indices[:2]), ValueError, "one for each image"),
        ([*args, coords[:, 1:]], ValueError, r"coords has shape .* expected \[9, 37, 2\]"),
        ([*args, rgb[..., :2]], ValueError, "coords requires a gradient"),
        ([*args, None, (37, 9)], ValueError, "expected a positive .* with coords"),
    ]


def huge_slice(elements, device):
    block = torch.rand(997, 1009, 3).to(device, torch.bfloat16)
    (grids,) = leaves(device, reference.random_grids(1))
    expected = slice_grid(block, grids, 0)
    if device == "cuda":
        rgb = repeated(block, elements)
    else:  # a CPU would take minutes, so it gets three images that lie as far apart
        memory = block.new_empty(elements + 2 * block.numel())
        rgb = memory.as_strided([3, *block.shape], [elements // 2 + 7, *block.stride()]).copy_(
            block
        )
    out = slice_grid(rgb, grids, 0)
    assert_all_blocks_equal(out.detach(), expected.detach())
    actual, alone = (torch.autograd.grad(own, grids, own)[0] for own in (out, expected))
    assert_near(actual / len(rgb), alone)


def make_grids(size, device, dtype, count=1):
    return [reference.random_grids(size).to(device, dtype) for _ in range(count)]


def huge_variation(elements, device):
    """Three such float32 tensors are more than a test may take of a CPU, which gets fewer grids."""
    block = reference.random_grids(3, (7, 31, 33)).to(device)
    grids = repeated(block, elements if device == "cuda" else 2**24).flatten(0, 1).requires_grad_()
    loss, expected = total_variation(grids), total_variation(block.requires_grad_())
    assert_near(loss, expected)
    (gradient,) = torch.autograd.grad(loss, grids)
    assert_near(gradient[:3] * len(grids) / 3, torch.autograd.grad(expected, block)[0])
    assert_all_blocks_equal(gradient.unflatten(0, (-1, 3)), gradient[:3])
    del gradient
    grids = grids.detach()
    moments, step = [torch.zeros_like(grids) for _ in range(2)], block.new_ones(())
    torch.ops.onepass.isp_grid_step_(grids, grids, *moments, step, 0.5, 0.5, 0.75, 0.25, 1e6)
    assert not torch.equal(grids[:3], block)
    assert_all_blocks_equal(grids.unflatten(0, (-1, 3)), grids[:3])


def call_step(grids, gradient):
    grids, moments = grids.clone(), [torch.zeros_like(grids).float() for _ in range(2)]
    step = grids.new_ones((), dtype=torch.float32)
    torch.ops.onepass.isp_grid_step_(grids, gradient, *moments, step, 0.5, 0.5, 0.75, 0.25, 512.0)
    return grids


def reference_step(grids, gradient):
    gradient = gradient + 512 * torch.autograd.functional.vjp(reference.total_variation, grids)[1]
    return grids - 0.5 * gradient / (gradient.abs() + 0.25)


@pytest.mark.parametrize("shape", [(8, 16, 16), (3, 47, 45), (9, 31, 33)])
def test_a_step_on_large_planes(device, shape):
    grids, gradient = (reference.random_grids(2, shape) for _ in range(2))
    expected = reference_step(grids.double(), gradient.double())
    assert_near(call_step(grids.to(device), gradient.to(device)), expected)


ROWS = [
    Row(
        "slice_grid",
        ("isp_slice_grid", "isp_slice_grid_backward"),
        make_slice,
        call_slice,
        reference.slice_grid,
        bad_slice,
        huge_slice,
    ),
    Row(
        "grids' total_variation",
        ("isp_total_variation", "isp_total_variation_backward"),
        lambda *kind: [make_grids(*kind)[0].requires_grad_()],
        total_variation,
        reference.total_variation,
        lambda args: [([args[0][:, :3]], ValueError, r"grids has shape .* expected \[N, 12, ")],
        huge_variation,
        loss_like=True,
        gpu_gib=52,
    ),
    Row(
        "grids' step",
        ("isp_grid_step_",),
        lambda *kind: make_grids(*kind, count=2),
        call_step,
        reference_step,
        lambda args: [([args[0], args[1][1:]], ValueError, r"grad has shape \[4, ")],
        None,
        differentiable=False,
    ),
]
