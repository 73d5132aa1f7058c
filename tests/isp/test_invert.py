import pytest
import torch

from onepass.isp import PPISP, apply, invert
from support import as_float64, assert_near, camera_tables, golden_module, radiance
from tests.isp import reference
from tests.isp.camera_row import camera_row

BOTH = {"camera_idx": 1, "frame_idx": 2}
INDICES = [BOTH, {"camera_idx": 0}, {"frame_idx": 3}, {}]


ROWS = [camera_row("invert", invert, reference.inverse_camera)]


def assert_round_trip(rgb, tables, **options):
    photo = apply(rgb, *tables, **options)
    is_kept = ((photo > 0) & (photo < 1)).all(-1) | ("camera_idx" not in options)
    assert is_kept.float().mean() > 0.3
    assert (invert(photo, *tables, **options) - rgb)[is_kept].abs().max() <= 1e-4


@pytest.mark.parametrize("indices", INDICES, ids=str)
@pytest.mark.parametrize("seed", range(4))
def test_a_round_trip_from_black_to_white(indices, seed, device):
    torch.manual_seed(seed)
    # Squared, for many values next to black, where the colour stage's 1e-5 matters.
    rgb = torch.rand(200, 300, 3).square().mul(1.3).to(device)
    rgb[:20] *= 1e-4
    assert_round_trip(rgb, camera_tables(device), **indices)


@pytest.mark.parametrize("frame", range(6))
def test_a_round_trip_through_the_recorded_checkpoint(frame, device):
    module = PPISP.from_state_dict(golden_module("state."), device=device)
    tables = list(module.parameters(recurse=False))
    assert_round_trip(torch.rand(300, 400, 3).to(device), tables, camera_idx=0, frame_idx=frame)


def test_rays_and_extra_channels(device):
    rays, coords = torch.rand(500, 5).to(device) * 0.6, torch.rand(500, 2).to(device) * 40
    options = {"pixel_coords": coords, "resolution": (50, 40), **BOTH}
    tables = camera_tables(device)
    assert_round_trip(rays, tables, **options)
    assert torch.equal(invert(rays, *tables, **options)[:, 3:], rays[:, 3:])


@pytest.mark.parametrize("indices", INDICES[:3], ids=str)
def test_gradients_on_both_arms_and_beside_clipped_channels(indices, device):
    photo = 0.05 + 0.9 * torch.rand(21, 34, 3)
    if "camera_idx" in indices:
        photo[::3, :, 0], photo[:, ::4, 2] = 1, 0
    args = [photo.to(device).requires_grad_(), *camera_tables(device)]
    exact, upstream = [as_float64(arg) for arg in args], torch.rand(21, 34, 3)
    out, expected = invert(*args, **indices), reference.inverse_camera(*exact, **indices)
    assert_near(out, expected)
    grads = torch.autograd.grad(out, args, upstream.to(device))
    wanted = torch.autograd.grad(expected, exact, upstream.double(), materialize_grads=True)
    for grad, wanted_grad in zip(grads, wanted, strict=True):
        assert_near(grad, wanted_grad)


def test_clipped_values_come_back_as_the_limits_with_no_gradient(device):
    photo = torch.tensor([[[-1.0, 0, 0], [1, 1, 7]]], device=device, requires_grad=True)
    exposure, vignetting, color, crf = camera_tables(device)
    out = invert(photo, exposure, 0 * vignetting, color, crf, camera_idx=0)
    assert out.tolist() == [[[0, 0, 0], [1, 1, 1]]]
    assert not any(grad.any() for grad in torch.autograd.grad(out.sum(), [photo, crf]))


def test_black_and_unlit_pixels_stay_finite(device):
    tables = camera_tables(device)
    with torch.no_grad():
        tables[1][..., 2] = -10  # no light reaches the corners
    photo = radiance(16, 16, 3, device=device)
    with torch.no_grad():
        photo[8, 8] = 0
    out = invert(photo, *tables, **BOTH)
    assert not out[0, 0].any()
    assert not out[8, 8].any()
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(out.sum(), [photo, *tables]))


@pytest.mark.parametrize("raw", [-100, 100])
@pytest.mark.parametrize("value", range(4))
def test_extreme_response_values_stay_finite(value, raw, device):
    tables = camera_tables(device)
    with torch.no_grad():
        tables[3][..., value] = raw
    photo = torch.linspace(0, 1, 768, device=device).view(16, 16, 3).requires_grad_()
    out = invert(photo, *tables, **BOTH)
    assert all(t.isfinite().all() for t in (out, *torch.autograd.grad(out.sum(), [photo, *tables])))


def test_a_nan_pixel_stays_nan_and_alone(device):
    photo = radiance(5, 7, 3, device=device).detach()
    photo[2, 3, 1] = torch.nan
    is_nan = invert(photo, *camera_tables(device), **BOTH).isnan()
    assert is_nan[2, 3].all()
    assert is_nan.sum() == 3
