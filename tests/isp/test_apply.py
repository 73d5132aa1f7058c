"""What is particular to the camera model. tests/contract has what all operators share."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch

from onepass import isp
from support import as_float64, assert_near, camera_tables, radiance
from tests.isp import reference
from tests.isp.camera_row import camera_row

GOLDEN = np.load(Path(__file__).parents[1] / "golden" / "ppisp_ops.npz")
INPUTS = ("rgb", "exposure", "vignetting", "color", "crf")
BOTH = {"camera_idx": 1, "frame_idx": 2}


ROWS = [camera_row("apply", isp.apply, reference.camera)]


def run(function, tensors, upstream, **options):
    out = function(*tensors, **options)
    grads = torch.autograd.grad(out, tensors, upstream.to(out), materialize_grads=True)
    return [out, *grads]


def assert_matches_reference(rgb, tables, **options):
    upstream = (0.5 + torch.rand(rgb.shape)).to(rgb.dtype)
    actual = run(isp.apply, [rgb, *tables], upstream, **options)
    if "pixel_coords" in options:
        options["pixel_coords"] = options["pixel_coords"].cpu().double()
    exact = [as_float64(tensor) for tensor in (rgb, *tables)]
    expected = run(reference.camera, exact, upstream, **options)
    for ours, theirs in zip(actual, expected, strict=True):
        assert_near(ours, theirs)


def starting_tables(device):
    raw = [math.log(math.expm1(1 - floor)) for floor in (0.3, 0.3, 0.1)]
    crf = torch.tensor([*raw, 0.0]).repeat(1, 3, 1)
    tables = torch.zeros(1), torch.zeros(1, 3, 5), torch.zeros(1, 8), crf
    return [table.to(device).requires_grad_() for table in tables]


@pytest.mark.parametrize("case", sorted({key.split(".")[0] for key in GOLDEN}))
def test_matches_nvidia_ppisp(case, device):
    def field(name):
        return torch.from_numpy(GOLDEN[f"{case}.{name}"]).to(device)

    def results_of(function, dtype):
        indices = {name: int(field(name)) for name in BOTH}
        return run(
            function,
            [field(name).to(dtype).requires_grad_() for name in INPUTS],
            field("grad_out"),
            pixel_coords=field("pixel_coords") if f"{case}.pixel_coords" in GOLDEN else None,
            resolution=field("resolution").tolist(),
            **{name: index for name, index in indices.items() if index >= 0},
        )

    out, *grads = results_of(isp.apply, torch.float32)
    exact_grads = results_of(reference.camera, torch.float64)[1:]
    torch.testing.assert_close(out, field("out"), rtol=0, atol=4e-6)
    for name, grad, exact in zip(INPUTS, grads, exact_grads, strict=True):
        # The recorded gradients are float32 too: each side is within 2e-5 of float64.
        assert_near(field(f"grad_{name}"), exact, 2e-5)
        assert_near(grad, exact, 2e-5)
        assert_near(grad, field(f"grad_{name}"), 4e-5)


@pytest.mark.parametrize(
    "shape", [(1, 1), (1, 131), (131, 1), (50, 2), (43, 3), (16, 8), (517, 771)]
)
def test_any_image_size(shape, device, dtype):
    rgb = radiance(*shape, 3, device=device, dtype=dtype)
    assert_matches_reference(rgb, camera_tables(device), **BOTH)


@pytest.mark.parametrize("camera", [None, 0])
@pytest.mark.parametrize("frame", [None, 3])
def test_none_skips_stages(camera, frame, device):
    rgb = radiance(37, 41, 3, device=device)
    assert_matches_reference(rgb, camera_tables(device), camera_idx=camera, frame_idx=frame)


@pytest.mark.parametrize("index_type", [torch.int64, torch.int32, torch.int16])
@pytest.mark.parametrize("images", [6, 700])
def test_a_batch_equals_its_images_one_by_one(images, index_type, device):
    tables, rgb = camera_tables(device), radiance(images, 23, 29, 3, device=device)
    cameras, frames = torch.arange(images) % 3 - 1, torch.arange(images) % 5 - 1

    def one_by_one(rgb, *tables):
        pairs = zip(rgb, cameras.tolist(), frames.tolist(), strict=True)
        return torch.stack(
            [isp.apply(image, *tables, camera_idx=c, frame_idx=f) for image, c, f in pairs]
        )

    upstream = torch.rand(rgb.shape)
    indices = {"camera_idx": cameras, "frame_idx": frames}
    indices = {name: index.to(device, index_type) for name, index in indices.items()}
    actual = run(isp.apply, [rgb, *tables], upstream, **indices)
    for ours, theirs in zip(actual, run(one_by_one, [rgb, *tables], upstream), strict=True):
        assert_near(ours, theirs)


def test_more_images_than_a_grid_dimension_holds(device):
    tables, rgb = camera_tables(device), radiance(70_000, 1, 2, 3, device=device)
    assert_matches_reference(rgb, tables, **BOTH)


def test_an_index_may_be_a_tensor_on_the_host_or_the_device(device):
    tables, rgb = camera_tables(device), radiance(9, 9, 3, device=device)
    expected = isp.apply(rgb, *tables, **BOTH)
    for frame in (
        torch.tensor(2),
        torch.tensor([2]),
        torch.tensor([2], device=device),
        np.int64(2),
    ):
        assert torch.equal(isp.apply(rgb, *tables, camera_idx=1, frame_idx=frame), expected)


@pytest.mark.parametrize("coords_type", [torch.float32, torch.float64, torch.int64])
def test_rays(coords_type, device, dtype):
    rays = radiance(1000, 3, device=device, dtype=dtype)
    coords = (torch.rand(1000, 2) * 480).to(device, coords_type)
    options = {"pixel_coords": coords, "resolution": (640, 480), **BOTH}
    assert_matches_reference(rays, camera_tables(device), **options)


@pytest.mark.parametrize("leading", [(), (1,), (3,)])
def test_a_batch_may_share_its_coordinates(leading, device):
    rgb = radiance(3, 20, 30, 3, device=device)
    coords = (30 * torch.rand(*leading, 20, 30, 2)).to(device)
    assert_matches_reference(rgb, camera_tables(device), pixel_coords=coords, **BOTH)


def test_a_crop_with_its_coordinates_equals_that_part_of_the_whole(device):
    tables, rgb = camera_tables(device), radiance(40, 60, 3, device=device)
    coords = reference.pixel_centres(40, 60, rgb)[5:30, 7:50]
    crop = isp.apply(rgb[5:30, 7:50], *tables, pixel_coords=coords, resolution=(60, 40), **BOTH)
    assert torch.equal(crop, isp.apply(rgb, *tables, **BOTH)[5:30, 7:50])


@pytest.mark.parametrize("channels", [4, 5, 9])
def test_extra_channels_pass_through(channels, device, dtype):
    tables, image = camera_tables(device), radiance(2, 19, 33, channels, device=device, dtype=dtype)
    upstream = torch.randn(image.shape).to(image)
    out, grad, *table_grads = run(isp.apply, [image, *tables], upstream, **BOTH)
    assert torch.equal(out[..., 3:], image[..., 3:])
    assert torch.equal(grad[..., 3:], upstream[..., 3:])
    expected = run(isp.apply, [image[..., :3], *tables], upstream[..., :3], **BOTH)
    for ours, theirs in zip([out[..., :3], grad[..., :3], *table_grads], expected, strict=True):
        assert torch.equal(ours, theirs)


def test_channels_first_memory(device, dtype):
    rgb = radiance(3, 31, 45, device=device, dtype=dtype).permute(1, 2, 0)
    assert_matches_reference(rgb, camera_tables(device), **BOTH)


def test_tables_in_half_precision(device):
    tables = [table.bfloat16() for table in camera_tables(device)]
    assert_matches_reference(radiance(9, 9, 3, device=device), tables, **BOTH)


@pytest.mark.parametrize("trained", range(5))
def test_any_one_input_may_be_the_only_one_trained(trained, device):
    tensors = [radiance(21, 22, 3, device=device), *camera_tables(device)]
    expected = run(isp.apply, tensors, torch.ones(21, 22, 3), **BOTH)[1 + trained]
    tensors = [tensor.detach().requires_grad_(i == trained) for i, tensor in enumerate(tensors)]
    isp.apply(*tensors, **BOTH).sum().backward()
    assert torch.equal(tensors[trained].grad, expected)


@pytest.mark.parametrize("indices", [BOTH, {"camera_idx": 0}, {"frame_idx": 0}])
def test_a_nan_pixel_stays_nan_and_alone(indices, device, dtype):
    rgb = radiance(9, 20, 3, device=device, dtype=dtype).detach()
    rgb[4, 7] = math.nan
    out = isp.apply(rgb.requires_grad_(), *camera_tables(device), **indices)
    assert torch.equal(out.isnan(), rgb.isnan())
    assert torch.equal(torch.autograd.grad(out.sum(), rgb)[0].isnan(), rgb.isnan())


@pytest.mark.parametrize("table", range(4))
def test_a_nan_parameter_is_not_hidden(table, device):
    tables = [tensor.detach() for tensor in camera_tables(device)]
    tables[table].fill_(math.nan)
    assert isp.apply(radiance(5, 5, 3, device=device), *tables, **BOTH).isnan().all()


def test_extreme_response_values_stay_finite(device):
    crf = torch.cartesian_prod(*[torch.tensor([-100.0, 0.0, 100.0])] * 4).view(27, 3, 4)
    tables = [*camera_tables(device, cameras=27)[:3], crf.to(device).requires_grad_()]
    levels = torch.cat(
        [torch.linspace(-0.1, 1.1, 121), torch.tensor([0, 1e-30, 1e-7, 1 - 1e-7, 1])]
    )
    rgb = levels.view(1, 1, -1, 1).repeat(27, 2, 1, 3).to(device).requires_grad_()
    cameras = torch.arange(27, device=device)
    out, *grads = run(isp.apply, [rgb, *tables], torch.ones(rgb.shape), camera_idx=cameras)
    assert ((out >= 0) & (out <= 1)).all()
    assert all(grad.isfinite().all() for grad in grads)


def test_black_and_white_are_exact_with_no_gradient(device):
    exposure, vignetting, color, crf = camera_tables(device)
    tables = [exposure, torch.zeros_like(vignetting, requires_grad=True), color, crf]
    rgb = torch.tensor([[[0.0, 1.0, 0.0], [-3.0, 7.0, 1.0]]], device=device, requires_grad=True)
    out, *grads = run(isp.apply, [rgb, *tables], torch.ones(1, 2, 3), camera_idx=0)
    assert torch.equal(out, rgb.clamp(0, 1))
    assert not any(grad.any() for grad in grads)


def test_the_slope_counts_as_zero_next_to_black(device):
    rgb = torch.tensor([[[1e-7, 1e-5, 1e-3]]], device=device, requires_grad=True)
    tables = camera_tables(device)
    assert_matches_reference(rgb, tables, camera_idx=0)
    (grad,) = torch.autograd.grad(isp.apply(rgb, *tables, camera_idx=0).sum(), rgb)
    assert (grad[0, 0] != 0).tolist() == [False, True, True]


def test_starting_values_leave_a_ramp_alone(device):
    ramp = torch.linspace(0, 1, 256, device=device).view(1, 256, 1).expand(4, 256, 3)
    out = isp.apply(ramp, *starting_tables(device), camera_idx=0, frame_idx=0)
    torch.testing.assert_close(out, ramp, rtol=0, atol=1e-5)


def test_exposure_comes_before_clipping(device):
    exposure, *others = starting_tables(device)
    bright = torch.full((2, 2, 3), 2.0, device=device)
    out = isp.apply(bright, exposure - 2, *others, camera_idx=0, frame_idx=0)
    torch.testing.assert_close(out, bright / 4, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("shape", "options", "pattern"),
    [
        ((9, 3), {}, "needs both pixel_coords and resolution"),
        ((9, 3), {"pixel_coords": torch.zeros(9, 2)}, "needs both pixel_coords and resolution"),
        ((4, 6, 3), {"resolution": (4, 6)}, r"resolution is \[4, 6\], expected .* \[6, 4\]"),
        ((4, 6, 3), {"resolution": (0, 4)}, "expected a positive"),
        ((4, 6, 3), {"pixel_coords": torch.zeros(6, 4, 2)}, r"expected \[4, 6, 2\]"),
        ((4, 6, 3), {"pixel_coords": torch.zeros(4, 6, 2, requires_grad=True)}, "detach it"),
        ((1, 1, 4, 6, 3), {}, "rgb has shape"),
    ],
)
def test_bad_geometry(shape, options, pattern):
    with pytest.raises(ValueError, match=pattern):
        isp.apply(torch.zeros(shape), *camera_tables("cpu"), **BOTH, **options)


def test_an_argument_of_the_wrong_type_is_named():
    rgb, tables = radiance(4, 4, 3, device="cpu"), camera_tables("cpu")
    with pytest.raises(TypeError, match=r"isp.apply: frame_idx is 1.5, expected an integer"):
        isp.apply(rgb, *tables, frame_idx=1.5)
    with pytest.raises(TypeError, match=r"isp.apply: rgb is \[.*, expected a tensor"):
        isp.apply(rgb.tolist(), *tables)


def test_a_subclass_and_a_function_mode_see_the_call():
    class Tagged(torch.Tensor):
        pass

    class Recorder(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            self.last = func
            return func(*args, **(kwargs or {}))

    rgb, tables = radiance(4, 4, 3, device="cpu"), camera_tables("cpu")
    assert type(isp.apply(rgb.as_subclass(Tagged), *tables, frame_idx=0)) is Tagged
    with Recorder() as recorder:
        isp.apply(rgb, *tables, frame_idx=0)
    assert recorder.last is torch.ops.onepass.isp_apply.default


def test_compiles_once_for_all_frames(device):
    torch._dynamo.reset()
    tables, rgb = camera_tables(device, frames=6), radiance(9, 7, 3, device=device)
    compiled = torch.compile(isp.apply, backend="aot_eager", fullgraph=True, dynamic=True)
    upstream = torch.rand(rgb.shape)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for frame in (2, 5, 0, 1):
            options = {"camera_idx": frame % 2, "frame_idx": frame}
            actual = run(compiled, [rgb, *tables], upstream, **options)
            expected = run(isp.apply, [rgb, *tables], upstream, **options)
            assert all(map(torch.equal, actual, expected))


@pytest.mark.gpu
def test_a_graph_follows_its_frame_index():
    tables, rgb = camera_tables("cuda"), radiance(64, 64, 3, device="cuda")
    frame, graph = torch.tensor(0, device="cuda"), torch.cuda.CUDAGraph()
    upstream = torch.rand_like(rgb)
    with torch.cuda.graph(graph):
        results = run(isp.apply, [rgb, *tables], upstream, camera_idx=0, frame_idx=frame)
    for index in (3, -1, 1):
        frame.fill_(index)
        graph.replay()
        eager = [tensor.detach().requires_grad_() for tensor in (rgb, *tables)]
        expected = run(isp.apply, eager, upstream, camera_idx=0, frame_idx=index)
        assert all(map(torch.equal, results, expected))
