"""Pixels that are NaN, infinite or masked."""

import math

import pytest
import torch
from torch.nn.functional import l1_loss, mse_loss

from onepass.isp import PPISP, PPISPConfig, apply, invert, photometric_loss, ssim
from support import LAYOUTS, assert_near, camera_tables, radiance, unsettled
from tests.isp import reference

BAD_VALUES = pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, 3e38])
PHASES = {
    "tables": PPISPConfig(),
    "distillation": PPISPConfig(controller_activation_ratio=0),
    "controller and scene": PPISPConfig(True, False, controller_activation_ratio=0),
}
WHERE = {"camera_idx": 1, "frame_idx": 2}


@pytest.fixture(params=PHASES)
def module(request, device):
    return unsettled(PPISP(2, 4, PHASES[request.param], device=device))


def spoilt(tensor, place, value):
    copied = tensor.detach().clone()
    copied[place] = value
    return copied.requires_grad_(tensor.requires_grad)


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def after_forward(compare):
    return lambda module, rgb, photo: compare(module(rgb, **WHERE), photo)


LOSSES = {
    "fused": lambda module, rgb, photo: module.loss(rgb, photo, **WHERE),
    "photometric": after_forward(photometric_loss),
    "L1": after_forward(l1_loss),
    "MSE": after_forward(mse_loss),
    "PSNR": after_forward(lambda out, photo: mse_loss(out, photo).log10()),
}


@BAD_VALUES
@pytest.mark.parametrize("image", ["render", "photo"])
@pytest.mark.parametrize("loss", LOSSES)
def test_the_module_survives_one_bad_pixel(module, loss, image, value, device):
    images = {"render": radiance(40, 50, 3, device=device)}
    images["photo"] = 1.5 * images["render"].detach()
    images[image] = spoilt(images[image], (20, 30, 1), value)
    LOSSES[loss](module, *images.values()).backward()
    torch.optim.Adam(module.parameters()).step()
    assert all(parameter.isfinite().all() for parameter in module.parameters())
    if loss != "PSNR":  # whose gradient is NaN at every pixel
        trained = module.controllers[1].exposure_head.bias
        assert (trained if module.controller_is_ready else module.exposure_params).grad.any()


@pytest.mark.parametrize("function", [apply, invert])
@pytest.mark.parametrize("where", [WHERE, {"camera_idx": 0}, {"frame_idx": 0}], ids=str)
@pytest.mark.parametrize("bad", ["rgb", "upstream", "pixel_coords", "unused rgb"])
@pytest.mark.parametrize("channels", [3, 4])
def test_the_other_pixels_still_count(function, where, bad, channels, device, dtype):
    """The bad ones lie in several tiles, one of them the short last one."""
    rgb, tables = radiance(2, 91, 101, channels, device=device, dtype=dtype), camera_tables(device)
    place = [0, 1, 1, 1], [0, 3, 3, 90], [0, 40, 41, 100], slice(3)
    upstream, coords = torch.rand_like(rgb), None
    if bad == "pixel_coords":
        coords = reference.pixel_centres(91, 101, tables[0]).repeat(2, 1, 1, 1)

    def gradients(rgb, upstream, coords):
        out = function(rgb, *tables, pixel_coords=coords, **where)
        return torch.autograd.grad(out, [rgb, *tables], upstream)

    unused = spoilt(upstream, place, 0)
    expected = gradients(rgb, unused, coords)
    grad_rgb, *grad_tables = gradients(
        spoilt(rgb, place, math.nan) if "rgb" in bad else rgb,
        {"rgb": upstream, "upstream": spoilt(upstream, place, math.nan)}.get(bad, unused),
        None if coords is None else spoilt(coords, place, math.nan),
    )
    assert_identical(grad_tables, list(expected[1:]))
    if bad in ("rgb", "upstream"):
        assert grad_rgb[place].isnan().all()
        grad_rgb[place] = 0
    assert_identical(grad_rgb, expected[0])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_many_bad_pixels_in_a_large_image_of_any_layout(layout, device):
    rgb, tables = radiance(540, 961, 3, device=device), camera_tables(device)
    is_bad = torch.rand(540, 961, device=device) < 1e-3
    upstream = layout(spoilt(torch.rand_like(rgb), is_bad, 0))

    def gradients(rgb):
        rgb = layout(rgb.detach()).requires_grad_()
        return torch.autograd.grad(apply(rgb, *tables, **WHERE), [rgb, *tables], upstream)

    assert_identical(gradients(spoilt(rgb, is_bad, math.inf)), gradients(rgb))


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, 3e38, 0.9, 0])
@pytest.mark.parametrize("padding", ["valid", "same"])
def test_a_masked_pixel_has_no_effect_at_all(module, value, padding, device):
    rgb, photo = radiance(2, 30, 40, 3, device=device), torch.rand(2, 30, 40, 3, device=device)
    mask = torch.rand(2, 30, 40, device=device) > 0.1

    def results(rgb, photo):
        loss = module.loss(rgb, photo, mask=mask, padding=padding, **WHERE)
        return loss, torch.autograd.grad(loss, [rgb, *module.parameters()], materialize_grads=True)

    expected = results(rgb, photo)
    assert_identical(results(spoilt(rgb, ~mask, value), spoilt(photo, ~mask, value)), expected)
    assert not expected[1][0][~mask].any()


def test_a_mask_does_not_darken_what_the_controller_sees(device):
    module = PPISP(2, 4, PHASES["distillation"], device=device)
    grey = torch.full((30, 40, 3), 0.5, device=device)
    mask = torch.rand(30, 40, device=device) < 0.1
    _, details = module.loss(grey, grey, mask=mask, return_details=True, **WHERE)
    assert_near(details.image, module(grey, **WHERE), 1e-6)


def test_a_mask_that_keeps_nothing_trains_nothing(module, device):
    rgb = spoilt(radiance(20, 20, 3, device=device), (3, 4), math.nan)
    mask = torch.zeros(20, 20, dtype=torch.bool, device=device)
    loss = module.loss(rgb, rgb.detach(), mask=mask, **WHERE)
    assert loss == module.get_regularization_loss()
    leaves = [rgb, *module.controllers.parameters()]
    assert not any(grad.any() for grad in torch.autograd.grad(loss, leaves, materialize_grads=True))


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_bad_pixel_stays_alone_in_the_picture(module, value, device):
    rgb = spoilt(radiance(20, 20, 3, device=device), (3, 4), value)
    assert torch.equal(module(rgb, **WHERE).isfinite(), rgb.isfinite())


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_prior_that_is_not_finite_counts_as_absent(module, value, device):
    rgb = radiance(20, 20, 3, device=device)
    assert torch.equal(module(rgb, exposure_prior=value, **WHERE), module(rgb, **WHERE))


def test_a_grad_scaler_still_sees_a_float16_overflow(module, device):
    rgb = radiance(14, 19, 3, device=device, dtype=torch.float16).detach()
    scaler, optimizer = torch.amp.GradScaler(device, 2.0**30), torch.optim.Adam(module.parameters())
    scaler.scale(module(rgb, **WHERE).float().square().mean()).backward()
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2.0**29


def mask_of(shape, device):
    rows, columns = torch.meshgrid(torch.arange(200), torch.arange(200), indexing="ij")
    masks = {
        "square": (rows >= 70) & (rows < 130) & (columns >= 70) & (columns < 130),
        "stripes": (columns % 32 >= 29) & (rows >= 5) & (rows < 195),  # clear of the padding
        "scattered": torch.rand(200, 200) < 0.09,
    }
    return masks[shape].to(device)


@pytest.mark.parametrize("padding", ["valid", "same"])
@pytest.mark.parametrize(
    ("shape", "most"), [("square", 0.03), ("stripes", 0.03), ("scattered", 0.15)]
)
def test_ssim_scores_what_a_small_mask_keeps(shape, most, padding, device):
    first, second = torch.rand(2, 200, 200, 3, device=device)
    options = {"mask": mask_of(shape, device), "padding": padding}
    # Scattered pixels leave a window only two or three that matter, which may agree by chance.
    assert abs(ssim(first, second, **options)) < most
    assert ssim(first, second.where(~options["mask"][..., None], first), **options) == 1


@pytest.mark.parametrize("shape", ["square", "stripes", "scattered"])
def test_a_mask_adds_no_edges_to_flat_images(shape, device):
    dark, light = (torch.full((200, 200, 3), level, device=device) for level in (0.2, 0.6))
    assert_near(ssim(dark, light, mask=mask_of(shape, device)), ssim(dark, light), 2e-4)


@pytest.mark.parametrize("padding", ["valid", "same"])
def test_a_mask_that_keeps_everything_changes_nothing(padding, device):
    pred, target = radiance(2, 37, 135, 3, device=device), torch.rand(37, 135, 3, device=device)
    masks = None, torch.ones(37, 135, dtype=torch.bool, device=device)
    losses = [photometric_loss(pred, target, mask=mask, padding=padding) for mask in masks]
    assert_near(*losses)
    assert_near(*(torch.autograd.grad(loss, pred)[0] for loss in losses))
