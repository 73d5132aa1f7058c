"""The contract suite's rows for the photometric loss, alone and behind the camera model."""

import torch

import onepass
from benchmarks import plain_torch
from contract_row import Row, assert_all_blocks_equal, replaced
from contract_rows_isp import WEIGHTS
from support import assert_near, camera_tables, controller_parameters, radiance

ops = torch.ops.onepass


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
        return ops.isp_photometric(*images, 0.2, "same", with_gradient)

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
        grad = ops.isp_photometric_backward(expected, gradient, views[0])
        assert_all_blocks_equal(grad, (gradient[0] * expected).bfloat16())


def make_step(size, device, dtype):
    rgb, target = make_pair(size, device, dtype)
    # With no images there are no tables either, so that the regulariser is zero too.
    tables = camera_tables(device, frames=size, cameras=size)
    frames = torch.arange(size, device=device)
    return [rgb, *tables, frames // 2, frames.flip(0), target]


def call_step(rgb, exposure, vignetting, color, crf, cameras, frames, target, *controller):
    prior, *parameters = controller or [None]
    camera = rgb, exposure, vignetting, color, crf, None, cameras, frames, -1, -1, []
    return ops.isp_camera_loss(*camera, parameters, prior, target, None, 0.3, "same", WEIGHTS)[0]


def reference_step(rgb, exposure, vignetting, color, crf, cameras, frames, target, *controller):
    photos = []
    for image, (camera, frame) in enumerate(zip(cameras.tolist(), frames.tolist(), strict=True)):
        own = exposure[frame], color[frame]
        if controller and camera >= 0:
            prior, weights = controller[0][image], controller[1 + 16 * camera :][:16]
            own = plain_torch.controller(rgb[image].detach(), prior, weights)
        tables = own[0][None], vignetting, own[1][None], crf
        camera = camera if camera >= 0 else None
        photos.append(plain_torch.camera(rgb[image], *tables, camera_idx=camera, frame_idx=0))
    loss = plain_torch.photometric_loss(
        torch.stack(photos), target, ssim_weight=0.3, padding="same"
    )
    return loss + plain_torch.regularizer((exposure, vignetting, color, crf), WEIGHTS)


def bad_step(args):
    rgb, exposure, *_, cameras, _, target = args[:8]
    return [
        (
            replaced(args, 0, rgb[0, 0]),
            ValueError,
            r"rgb has shape \[19, 3\], expected \[\.\.\., H",
        ),
        (replaced(args, 1, exposure[:, None]), ValueError, r"exposure .* expected \[frames\]"),
        (replaced(args, 5, cameras[:3]), ValueError, r"camera_idx has shape \[3\], .*\[5\]"),
        (replaced(args, 6, torch.tensor(5)), IndexError, "frame_idx is 5, but there are 5"),
        (replaced(args, 7, target[..., :1]), ValueError, r"target .* \[5, 13, 19, 3\] like rgb"),
    ]


def huge_step(elements, device):
    """A GPU has room for the photo and two gradients. A CPU checks the photo and the loss."""
    rgb = radiance(509, 1031, 3, device=device)
    target = torch.randint(256, rgb.shape, device=device, dtype=torch.uint8)
    tables = camera_tables(device)
    count = elements // rgb.numel() + 2

    def run(images):
        camera = images, *tables, None, None, None, 1, 2, []
        loss, _, photo, *_ = ops.isp_camera_loss(
            *camera, [], None, target, None, 0.2, "same", WEIGHTS
        )
        return loss, photo

    expected, expected_photo = run(rgb)
    images = rgb.detach().expand(count, -1, -1, -1).requires_grad_()
    with torch.set_grad_enabled(device == "cuda"):
        loss, photo = run(images)
    assert_near(loss, expected)
    assert_all_blocks_equal(photo, expected_photo)
    del photo
    if device == "cuda":
        grad, *by_tables = torch.autograd.grad(loss, [images, *tables])
        expected_grad, *expected_by_tables = torch.autograd.grad(expected, [rgb, *tables])
        assert_near(grad[0] * count, expected_grad)
        assert_all_blocks_equal(grad, grad[0])
        for actual, wanted in zip(by_tables, expected_by_tables, strict=True):
            assert_near(actual, wanted, 1e-3)


def make_predicted_step(size, device, dtype):
    args = make_step(size, device, dtype)
    args[5] = torch.arange(size, device=device) % 3 - 1  # a third keep their frame's values
    prior = torch.randn(size).to(device).requires_grad_()
    return [*args, prior, *controller_parameters(device), *controller_parameters(device)]


OPERATORS = "isp_camera_loss", "isp_camera_loss_backward"

LOSS_ROWS = [
    Row(
        "photometric_loss",
        ("isp_photometric", "isp_photometric_backward"),
        make_pair,
        masked(onepass.isp.photometric_loss),
        masked(plain_torch.photometric_loss),
        bad_pair,
        huge_pair,
        loss_like=True,
        gpu_gib=26,
    ),
    Row(
        "camera_loss",
        OPERATORS,
        make_step,
        call_step,
        reference_step,
        bad_step,
        huge_step,
        loss_like=True,
        gpu_gib=34,
    ),
    # Its large sizes are those of the row above and of the controller's.
    Row(
        "camera_loss with controllers",
        OPERATORS,
        make_predicted_step,
        call_step,
        reference_step,
        bad_step,
        check_huge=None,
        loss_like=True,
    ),
]
