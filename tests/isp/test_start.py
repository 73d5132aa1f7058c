"""The fitted start and the light meter, on photos whose camera is known."""

import math

import pytest
import torch
from torch.nn.functional import interpolate

from onepass.isp import PPISP, LightMeter, PPISPConfig, Sightings, apply, fit_start

SIDE, CELL = 6, 8  # a photo shows 6 by 6 cells of one colour each, with a point in the middle
WORLD = 9


def survey(device):
    """Sixteen overlapping photos of a flat world, and the camera that took them."""
    light = 0.05 + 0.35 * torch.rand(WORLD, WORLD, 3)
    truth = PPISP(1, 16, PPISPConfig.for_fitted_start(), device="cpu").requires_grad_(False)
    truth.set_exposures(torch.rand(16) * 2)
    truth.color_params.normal_(std=0.3)
    truth.vignetting_params[..., 2] = -0.9
    truth.crf_params[..., 2] = -0.8
    centres = torch.cartesian_prod(*[(torch.arange(SIDE) + 0.5) * CELL] * 2).flip(1)
    shots = []
    for frame in range(16):
        window = slice(frame // 4, frame // 4 + SIDE), slice(frame % 4, frame % 4 + SIDE)
        render = light[window].repeat_interleave(CELL, 0).repeat_interleave(CELL, 1)
        photo = (255 * truth(render, camera_idx=0, frame_idx=frame)).round().byte()
        points = torch.arange(WORLD**2).view(WORLD, WORLD)[window].flatten()
        shots.append((photo.to(device), points, centres))
    return truth, shots


def test_the_fit_explains_the_photos_and_outvotes_a_wrong_tag(device):
    truth, shots = survey(device)
    recorded = truth.exposure_params + 5
    recorded[3] += 1
    frames = [
        Sightings(*shot, exposure_prior=own) for shot, own in zip(shots, recorded, strict=True)
    ]
    camera = PPISP(1, 16, PPISPConfig.for_fitted_start(), device=device)
    light = fit_start(camera, frames, torch.full((WORLD**2 + 1, 3), 0.5))

    for frame, (photo, points, centres) in enumerate(shots):
        columns, rows = centres.long().T
        shown = camera(light[points].to(device), centres.to(device), (48, 48), 0, frame)
        assert (255 * shown - photo[rows, columns]).abs().mean() < 2
    fitted = camera.exposure_params.detach().cpu()
    assert torch.stack([fitted, truth.exposure_params]).corrcoef()[0, 1] > 0.99
    corner, middle = camera(torch.full((49, 49, 3), 0.3, device=device), camera_idx=0)[
        [0, 24], [0, 24]
    ]
    assert (corner < 0.85 * middle).all()
    assert (light[-1] > 0.05).all()  # which no photo shows
    assert all(table.grad is None for table in camera.parameters())


def test_with_no_points_it_starts_from_exif_and_a_usual_gamma(device):
    nothing = torch.zeros(9, 9, 3), torch.zeros(0).long(), torch.zeros(0, 2)
    camera = PPISP(1, 2, device=device)
    colors = torch.tensor([[0.2, 0.5, 0.9]])
    light = fit_start(camera, [Sightings(*nothing, exposure_prior=own) for own in (1, 3)], colors)
    assert camera.exposure_params.tolist() == [-1, 1]
    torch.testing.assert_close(light, colors**2.2)


def test_patches_that_say_nothing_are_left_out(device):
    photo, mask = torch.full((20, 40, 3), 0.5), torch.ones(20, 40, dtype=torch.bool)
    photo[:, :8], photo[:, 8:16, 1], mask[:, 16:24] = 0, 1, False
    positions = torch.tensor([[x, 10] for x in (4, 12, 20, 30, 40, -3, math.nan)])
    seen = Sightings(photo.to(device), torch.arange(7), positions, mask=mask.to(device))
    assert (seen.points.tolist(), seen.colors.tolist()) == ([3], [[0.5] * 3])
    assert seen.places.tolist() == [[0.75, 0.5]]


def test_the_fit_names_bad_input():
    photo, points, positions = torch.full((9, 9, 3), 0.5), torch.tensor([2]), torch.full((1, 2), 4)
    camera, colors = PPISP(1, 1, device="cpu"), torch.rand(3, 3)
    good = Sightings(photo, points, positions)
    with pytest.raises(ValueError, match=r"photo is \[3, 9, 9\]"):
        Sightings(photo.permute(2, 0, 1), points, positions)
    with pytest.raises(ValueError, match=r"positions is \[2, 1\] .* expected \[1, 2\]"):
        Sightings(photo, points, positions.T)
    with pytest.raises(ValueError, match="2 Sightings for 1 frames"):
        fit_start(camera, [good, good], colors)
    with pytest.raises(ValueError, match="from 0 to 1"):
        fit_start(camera, [good], colors + 200)
    with pytest.raises(IndexError, match="frame 0 shows a point that is no row of the 2"):
        fit_start(camera, [good], colors[:2])
    with pytest.raises(IndexError, match="camera_idx 1, but there are 1"):
        fit_start(camera, [Sightings(photo, points, positions, camera_idx=1)], colors)


def renders(count, device):
    zones = torch.rand(count, 3, 4, 4) * 2 ** (-3 * torch.rand(count, 1, 1, 1))
    return interpolate(zones, (24, 32), mode="bilinear").permute(0, 2, 3, 1).to(device)


def test_the_meter_learns_each_cameras_habit(device):
    """The first camera exposes for a mean of 0.2. The second is set by hand, as EXIF records."""
    views, cameras = renders(60, device), [0, 1] * 25
    automatic, recorded = (0.2 / views.mean((1, 2, 3))).log2(), torch.randn(60, device=device)
    module = PPISP(2, 50, device=device).requires_grad_(False)
    module.exposure_params[::2], module.exposure_params[1::2] = automatic[:50:2], recorded[1:50:2]
    module.color_params[1::2] = 0.25
    meter = LightMeter(
        module, iter(views[:50]), frame_cameras=cameras, exposure_priors=recorded[:50]
    )

    errors = [meter.predict(views[i], 0, recorded[i])[0] - automatic[i] for i in range(50, 60)]
    assert torch.cat(errors).abs().median() < 0.05 * automatic.std()
    exposure, color = meter.predict(views[55], 1, 4.0)
    assert [*exposure.tolist(), *color[0].tolist()] == pytest.approx([4, *[0.25] * 8])
    tables = exposure, module.vignetting_params, color, module.crf_params
    expected = apply(views[55], *tables, camera_idx=1, frame_idx=0)
    assert torch.equal(meter(views[55], camera_idx=1, exposure_prior=4), expected)
    assert meter.predict(views[55] * 0, 0)[0] < automatic.max() + 1


def test_the_meter_of_one_frame_repeats_it():
    module, (view, other) = PPISP(1, 1, device="cpu"), renders(2, "cpu")
    module.exposure_params.data += 0.5
    assert LightMeter(module, [view]).predict(other)[0].tolist() == [0.5]


def test_the_meter_names_bad_input():
    module, views = PPISP(2, 2, device="cpu"), renders(2, "cpu")
    with pytest.raises(ValueError, match="2 cameras; pass frame_cameras"):
        LightMeter(module, views)
    with pytest.raises(ValueError, match="1 renders for 2 frames"):
        LightMeter(module, views[:1], frame_cameras=[0, 0])
    with pytest.raises(ValueError, match="not finite"):
        LightMeter(module, views * math.nan, frame_cameras=[0, 0])
    with pytest.raises(IndexError, match="camera_idx is 1, which took no frame"):
        LightMeter(module, views, frame_cameras=[0, 0])(views[0], camera_idx=1)
