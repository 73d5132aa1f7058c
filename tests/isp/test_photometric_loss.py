import pytest
import torch
from torch.autograd import forward_ad

from contract_row import Row, assert_all_blocks_equal
from onepass.isp import photometric_loss, ssim
from support import (
    LAYOUTS,
    as_float64,
    assert_near,
    golden_module,
    radiance,
)
from tests.isp import reference

PADDINGS = pytest.mark.parametrize("padding", ["valid", "same"])


def make_pair(size, device, dtype):
    pred = radiance(size, 13, 19, 3, device=device, dtype=dtype)
    return [pred, torch.rand(size, 13, 19, 3).to(device, dtype)]


def masked(function):
    return lambda pred, target: function(pred, target, mask=target[..., 0] > 0.125)


def bad_pair(args):
    pred, target = args
    return [
        ([pred[..., :2], target], ValueError, r"pred has shape \[5, 13, 19, 2\], .* channels last"),
        ([pred.double(), target], TypeError, "pred has dtype float64, expected float32"),
        ([pred[:, :10], target[:, :10]], ValueError, r"pred .* \[5, 10, 19, 3\], .* 11 or more"),
        ([pred, target[:, :12]], ValueError, r"target .* \[5, 12, 19, 3\], expected \[5, 13, 19"),
        ([pred, target[:2]], ValueError, r"target has shape \[2, 13, 19, 3\], expected \[5,"),
        ([pred, target.int()], TypeError, "target has dtype int32, expected .* or uint8"),
        ([pred, target.to("meta")], ValueError, "target is on meta, expected .* like pred"),
        ([pred, target.clone().requires_grad_()], ValueError, "target requires a gradient"),
    ]


def with_far_rows(image, elements):
    """The last rows start past `elements`."""
    stride = elements // (len(image) - 20)
    rows = image.new_empty(len(image), stride)[:, : image[0].numel()]
    return rows.view(image.shape).copy_(image)


def huge_pair(elements, device):
    """The float32 gradient takes all the memory allowed, so reading and writing take turns."""
    pred = radiance(509, 1031, 3, device=device, dtype=torch.bfloat16).detach()
    target = torch.randint(256, pred.shape, device=device, dtype=torch.uint8)
    mask = target[..., 0] > 30

    def run(*images, with_gradient):
        return torch.ops.onepass.isp_photometric(*images, 0.2, "same", with_gradient)

    expected, expected_gradient = run(pred, target, mask, with_gradient=True)
    spread = [with_far_rows(tensor, elements) for tensor in (pred, target, mask)]
    assert run(*spread, with_gradient=False)[0] == expected
    del spread

    count = elements // pred.numel() + 2
    views = [tensor.expand(count, *tensor.shape) for tensor in (pred, target, mask)]
    gradient = run(*views, with_gradient=True)[1]
    assert_near(gradient[0] * count, expected_gradient)
    assert_all_blocks_equal(gradient, gradient[0])
    if device == "cuda":
        grad = torch.ops.onepass.isp_photometric_backward(expected, gradient, views[0])
        assert_all_blocks_equal(grad, (gradient[0] * expected).bfloat16())


ROWS = [
    Row(
        "photometric_loss",
        ("isp_photometric", "isp_photometric_backward"),
        make_pair,
        masked(photometric_loss),
        masked(reference.photometric_loss),
        bad_pair,
        huge_pair,
        loss_like=True,
        gpu_gib=26,
    ),
]


def pair(*shape, device):
    pred = torch.rand(*shape, 3)
    target = (pred + 0.3 * torch.randn_like(pred)).clamp(0, 1)
    return pred.to(device).requires_grad_(), target.to(device)


def with_gradient(function, pred, *args, **options):
    value = function(pred, *args, **options)
    return value.detach(), torch.autograd.grad(value, pred)[0]


def assert_matches_float64(pred, target, mask=None, tolerance=None, **options):
    actual = with_gradient(photometric_loss, pred, target, mask=mask, **options)
    mask = None if mask is None else mask.cpu()
    expected = with_gradient(
        reference.photometric_loss, as_float64(pred), target.cpu(), mask=mask, **options
    )
    for result, wanted in zip(actual, expected, strict=True):
        assert_near(result, wanted, tolerance)


@PADDINGS
def test_ssim_matches_fused_ssim(device, padding):
    golden = golden_module("ssim.", device)
    pred, target = (golden[name].permute(0, 2, 3, 1) for name in ("pred", "target"))
    value, grad = with_gradient(ssim, pred.requires_grad_(), target, padding=padding)
    assert_near(value, golden[padding].reshape(()), 2e-6)
    assert_near(grad.permute(0, 3, 1, 2), golden[f"grad_{padding}"])


@PADDINGS
@pytest.mark.parametrize("masks", [False, True])
@pytest.mark.parametrize(
    "shape", [(11, 11), (12, 108), (14, 109), (2, 129, 128), (263, 219), (2100, 11), (11, 700)]
)
def test_sizes_around_those_of_tiles(device, shape, masks, padding):
    mask = (torch.rand(shape) > 0.2).to(device) if masks else None
    assert_matches_float64(*pair(*shape, device=device), mask, padding=padding)


def test_more_tiles_than_run_at_once(device):
    assert_matches_float64(*pair(150, 45, 20, device=device))


@pytest.mark.parametrize("shape", [(1, 1), (1, 30), (30, 1), (10, 10)])
def test_a_small_image_needs_same_padding(device, shape):
    pred, target = pair(*shape, device=device)
    assert_matches_float64(pred, target, padding="same")
    with pytest.raises(ValueError, match=r'11 or more, .* use padding="same"'):
        photometric_loss(pred, target)


@pytest.mark.parametrize("weight", [0, 0.5, 1])
def test_the_weight_mixes_the_terms(device, weight):
    assert_matches_float64(*pair(20, 23, device=device), ssim_weight=weight)


@pytest.mark.parametrize("layout", [torch.clone, *LAYOUTS])
def test_bytes_give_the_bits_of_their_floats(device, dtype, layout):
    pred = pair(2, 16, 24, device=device)[0].to(dtype)
    target = torch.randperm(pred.numel()).view(pred.shape).byte()
    mask = torch.rand(2, 16, 24, device=device) > 0.2
    actual = with_gradient(photometric_loss, pred, layout(target.to(device)), mask=layout(mask))
    expected = with_gradient(
        photometric_loss, pred, (target / 255).to(device), mask=7 * mask.byte()
    )
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("shared", [(), (1,), (3,), (2, 1), (2, 3)])
def test_any_batch_may_share_its_target_and_mask(device, shared):
    pred = pair(2, 3, 12, 15, device=device)[0]
    target = torch.rand(*shared, 12, 15, 3, device=device)
    assert_matches_float64(pred, target, target[..., 0] > 0.2)


def test_nothing_under_the_mask_matters(device):
    pred, target = pair(30, 40, device=device)
    mask = torch.rand(30, 40, device=device) > 0.3
    expected = with_gradient(photometric_loss, pred, target, mask=mask)
    spoilt = [image.detach().where(mask[..., None], torch.nan) for image in (pred, target)]
    actual = with_gradient(photometric_loss, spoilt[0].requires_grad_(), spoilt[1], mask=mask)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert not actual[1][~mask].any()


def test_a_mask_that_keeps_nothing_gives_zero(device):
    mask = torch.zeros(20, 20, dtype=torch.bool, device=device)
    loss, grad = with_gradient(photometric_loss, *pair(20, 20, device=device), mask=mask)
    assert loss == 0
    assert not grad.any()


@PADDINGS
def test_equal_images_give_exactly_zero(device, padding):
    pred = pair(20, 130, device=device)[0]
    loss, grad = with_gradient(photometric_loss, pred, pred.detach(), padding=padding)
    assert loss == 0
    assert not grad.any()
    assert ssim(pred, pred.detach(), padding=padding) == 1


@pytest.mark.parametrize("level", [0.002, 0.5, 0.998])
def test_flat_areas_near_convergence_keep_their_digits(device, level):
    # In float32 the usual formula is wrong here by percents, or more.
    pred, target = (level + 1e-3 * torch.randn(2, 40, 40, 3)).to(device)
    assert_matches_float64(pred.requires_grad_(), target, tolerance=1e-3, ssim_weight=1)


def test_a_nan_reaches_the_loss_and_only_its_own_windows(device):
    pred, target = pair(60, 150, device=device)
    pred.detach()[30, 108, 1] = torch.nan
    loss, grad = with_gradient(photometric_loss, pred, target)
    reached = torch.zeros_like(grad, dtype=torch.bool)
    reached[20:41, 98:119, 1] = True
    assert loss.isnan()
    assert torch.equal(grad.isnan(), reached)


def test_very_bright_flat_images_stay_finite(device):
    pred = torch.linspace(1, 3000, 500, device=device).view(-1, 1, 1, 1).repeat(1, 11, 11, 3)
    loss, grad = with_gradient(photometric_loss, pred.requires_grad_(), pred.detach() + 0.01)
    assert loss.item() == pytest.approx(0.008, rel=0.02)
    assert grad.isfinite().all()


def test_half_precision_is_rounded_after_the_scale(device):
    pred, target = pair(600, 600, device=device)
    pred = pred.detach().half().requires_grad_()
    (grad,) = torch.autograd.grad(2**16 * photometric_loss(pred, target), pred)
    assert_near(grad, 2**16 * with_gradient(photometric_loss, pred.float(), target)[1])


def test_subnormal_halves_are_read_where_the_cpu_flushes_subnormal_floats():
    pred = (5e-5 * torch.rand(11, 11, 3)).half()
    expected = photometric_loss(pred.float(), torch.zeros(11, 11, 3), ssim_weight=0)
    if not torch.set_flush_denormal(True):
        pytest.skip("this CPU cannot flush subnormals")
    try:
        actual = photometric_loss(pred, torch.zeros(11, 11, 3), ssim_weight=0)
    finally:
        torch.set_flush_denormal(False)
    assert actual == expected > 0


def test_no_grad_gives_the_same_bits_and_keeps_no_gradient(device):
    pred, target = pair(140, 230, device=device)
    with torch.no_grad():
        loss, gradient = torch.ops.onepass.isp_photometric(pred, target, None, 0.2, "valid")
    assert loss == photometric_loss(pred, target)
    assert gradient.numel() == 0


def test_the_loss_may_be_changed_in_place(device):
    pred, target = pair(20, 20, device=device)
    loss = photometric_loss(pred, target)
    loss *= 2
    expected = 2 * with_gradient(photometric_loss, pred, target)[1]
    assert torch.equal(torch.autograd.grad(loss, pred)[0], expected)


@pytest.mark.parametrize(
    ("options", "exception", "pattern"),
    [
        ({"padding": "full"}, ValueError, 'padding is "full", expected "same" or "valid"'),
        ({"ssim_weight": 20}, ValueError, "ssim_weight is 20, expected 0 to 1"),
        ({"ssim_weight": float("nan")}, ValueError, "ssim_weight is nan"),
        ({"ssim_weight": None}, TypeError, "ssim_weight is None"),
        ({"mask": torch.ones(12, 15)}, TypeError, "mask has dtype float32, expected bool"),
        ({"mask": torch.ones(12, 15, 1).bool()}, ValueError, r"mask .* expected \[12, 15\]"),
        ({"mask": torch.ones(1, 15).bool()}, ValueError, r"mask .* expected \[12, 15\]"),
        ({"mask": torch.ones(12, 15).bool().to("meta")}, ValueError, "mask is on meta"),
    ],
)
def test_bad_options_are_named(options, exception, pattern):
    with pytest.raises(exception, match=pattern):
        photometric_loss(*pair(12, 15, device="cpu"), **options)


def test_channels_first_is_refused():
    with pytest.raises(ValueError, match=r"isp.ssim: pred has shape \[1, 3, 20, 20\], .* last"):
        ssim(torch.rand(1, 3, 20, 20), torch.rand(1, 3, 20, 20))


def test_a_forward_mode_tangent_of_the_target_is_refused():
    pred, target = torch.rand(2, 12, 12, 3)
    with forward_ad.dual_level(), pytest.raises(ValueError, match="target requires a gradient"):
        ssim(pred, forward_ad.make_dual(target, torch.ones_like(target)))
