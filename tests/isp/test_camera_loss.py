"""The contract rows of the operator behind PPISP.loss, which test_training_step.py uses."""

import torch

from contract_row import Row, assert_all_blocks_equal, replaced
from support import REGULARIZER_WEIGHTS, assert_near, camera_tables, controller_parameters, radiance
from tests.isp import reference


def make_step(size, device, dtype):
    rgb = radiance(size, 13, 19, 3, device=device, dtype=dtype)
    target = torch.rand(size, 13, 19, 3).to(device, dtype)
    # With no images there are no tables either, so that the regulariser is zero too.
    tables = camera_tables(device, frames=size, cameras=size)
    frames = torch.arange(size, device=device)
    return [rgb, *tables, frames // 2, frames.flip(0), target]


def call_step(rgb, exposure, vignetting, color, crf, cameras, frames, target, *controller):
    prior, *parameters = controller or [None]
    camera = rgb, exposure, vignetting, color, crf, None, cameras, frames, -1, -1, []
    return torch.ops.onepass.isp_camera_loss(
        *camera, parameters, prior, target, None, 0.3, "same", REGULARIZER_WEIGHTS
    )[0]


def reference_step(rgb, exposure, vignetting, color, crf, cameras, frames, target, *controller):
    photos = []
    for image, (camera, frame) in enumerate(zip(cameras.tolist(), frames.tolist(), strict=True)):
        own = exposure[frame], color[frame]
        if controller and camera >= 0:
            prior, weights = controller[0][image], controller[1 + 16 * camera :][:16]
            own = reference.controller(rgb[image].detach(), prior, weights)
        tables = own[0][None], vignetting, own[1][None], crf
        camera = camera if camera >= 0 else None
        photos.append(reference.camera(rgb[image], *tables, camera_idx=camera, frame_idx=0))
    loss = reference.photometric_loss(torch.stack(photos), target, ssim_weight=0.3, padding="same")
    return loss + reference.regularizer((exposure, vignetting, color, crf), REGULARIZER_WEIGHTS)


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
        loss, _, photo, *_ = torch.ops.onepass.isp_camera_loss(
            *camera, [], None, target, None, 0.2, "same", REGULARIZER_WEIGHTS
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


ROWS = [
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
