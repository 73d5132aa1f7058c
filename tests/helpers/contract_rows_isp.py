"""The contract suite's rows for the camera model."""

from functools import partial

import torch

import onepass
from benchmarks import plain_torch
from contract_row import Row, assert_all_blocks_equal, repeated, replaced
from support import assert_near, camera_tables, controller_parameters, radiance


def make_camera(size, device, dtype):
    rgb = radiance(size, 13, 11, 3, device=device, dtype=dtype)
    cameras = torch.arange(size, device=device) % 2
    return [rgb, *camera_tables(device), cameras, torch.tensor(2, device=device)]


def call_camera(function, rgb, exposure, vignetting, color, crf, cameras, frame):
    return function(rgb, exposure, vignetting, color, crf, camera_idx=cameras, frame_idx=frame)


def reference_camera(function, rgb, *tables_and_indices):
    *tables, cameras, frame = tables_and_indices
    return torch.stack(
        [
            function(image, *tables, camera_idx=int(camera), frame_idx=int(frame))
            for image, camera in zip(rgb, cameras, strict=True)
        ]
    )


def bad_camera(args):
    rgb, exposure, vignetting, color, crf, cameras, _ = args
    return [
        (replaced(args, 0, rgb[..., :2]), ValueError, r"rgb has shape \[5, 13, 11, 2\], expected"),
        (replaced(args, 0, rgb.double()), TypeError, "rgb has dtype float64, expected float32"),
        (replaced(args, 1, exposure[:, None]), ValueError, r"exposure .* \[4, 1\], expected \[fra"),
        (replaced(args, 2, vignetting[..., :4]), ValueError, r"vignetting .* \[cameras, 3, 5\]"),
        (replaced(args, 3, color[:3]), ValueError, r"color .* \[3, 8\], expected \[4, 8\]"),
        (replaced(args, 4, crf[:1]), ValueError, r"crf .* \[1, 3, 4\], expected \[2, 3, 4\]"),
        (replaced(args, 4, crf.to("meta")), ValueError, "crf is on meta, expected .* like rgb"),
        (replaced(args, 5, cameras[:3]), ValueError, r"camera_idx has shape \[3\], .*\[5\]"),
        (replaced(args, 5, cameras.float()), TypeError, "camera_idx has dtype float32, expected"),
        (replaced(args, 5, -2), IndexError, "camera_idx is -2, but there are 2 cameras"),
        (replaced(args, 6, 9), IndexError, "frame_idx is 9, but there are 4 frames"),
        (replaced(args, 6, torch.tensor(4)), IndexError, "frame_idx is 4, but there are 4"),
    ]


def huge_camera(function, elements, device):
    tables = camera_tables(device)
    block = radiance(1021, 1031, 3, device=device, dtype=torch.bfloat16)

    def run(rgb):
        # One image, not a batch: the offsets within it are what could wrap. A frame's stages do
        # not depend on the position, so every block must come out the same.
        out = function(rgb, *tables, frame_idx=1)
        edge = torch.autograd.graph.get_gradient_edge(out)
        return out.detach(), lambda: torch.autograd.grad([edge], [rgb, tables[2]], [rgb])

    expected, backward = run(block)
    expected_grad, expected_color = backward()
    rgb = repeated(block.detach(), elements).flatten(0, 1).requires_grad_()
    out, backward = run(rgb)
    assert_all_blocks_equal(out.view(-1, *block.shape), expected)
    del out
    grad, grad_color = backward()
    assert_all_blocks_equal(grad.view(-1, *block.shape), expected_grad)
    blocks = len(rgb) // len(block)
    assert (grad_color / blocks - expected_color).norm() < 1e-3 * expected_color.norm()
    del grad

    # And as a batch with all four stages.
    with torch.no_grad():
        both = {"camera_idx": 1, "frame_idx": 1}
        out = function(rgb.view(-1, *block.shape), *tables, **both)
        assert_all_blocks_equal(out, function(block, *tables, **both))


def camera_row(name, function, reference):
    return Row(
        f"isp.{name}",
        (f"isp_{name}", f"isp_{name}_backward"),
        make_camera,
        partial(call_camera, function),
        partial(reference_camera, reference),
        bad_camera,
        partial(huge_camera, function),
    )


WEIGHTS = 0.9, 0.3, 0.5, 0.2, 7.0, 0.4


def make_regularizer(size, device, dtype):
    tables = camera_tables(device, frames=size, cameras=size)
    return [(table.detach() + 0.2).to(dtype).requires_grad_() for table in tables]


def call_regularizer(*tables):
    return torch.ops.onepass.isp_regularizer(*tables, WEIGHTS)


def bad_regularizer(args):
    exposure, vignetting, color, crf = args
    return [
        (replaced(args, 0, exposure.double()), TypeError, "exposure has dtype float64, expected"),
        (replaced(args, 1, vignetting[:, :2]), ValueError, r"vignetting .* \[cameras, 3, 5\]"),
        (replaced(args, 2, color[:3]), ValueError, r"color .* \[3, 8\], expected \[5, 8\]"),
        (replaced(args, 3, crf.to("meta")), ValueError, "crf is on meta, expected .* exposure"),
    ]


def huge_regularizer(elements, device):
    _, vignetting, _, crf = make_regularizer(2, device, torch.bfloat16)
    frames = elements // 8 + 3
    color = torch.zeros(frames, 8, device=device, dtype=torch.bfloat16)
    color[-1] = 2.0**26  # all of the mean is in the last row
    exposure = color.new_full((), 0.5).expand(frames)
    loss = call_regularizer(exposure, vignetting, color.requires_grad_(), crf)
    mean = torch.full((1, 8), 2.0**26 / frames, device=device, requires_grad=True)
    expected = call_regularizer(exposure[:1], vignetting, mean, crf)
    torch.testing.assert_close(loss, expected, rtol=1e-6, atol=0)
    (grad,) = torch.autograd.grad(loss, color)
    assert_near(grad[-1:], torch.autograd.grad(expected, mean)[0] / frames)
    assert all(torch.equal(part, grad[:1].expand_as(part)) for part in grad.split(2**24))


def make_controller(size, device, dtype):
    prior = torch.randn(size).to(device, dtype).requires_grad_()
    rgb = torch.rand(size, 20, 25, 3).to(device, dtype)
    cameras = torch.arange(size, device=device) % 2
    return [prior, rgb, cameras, *controller_parameters(device), *controller_parameters(device)]


def call_controller(prior, rgb, cameras, *parameters):
    exposure, color, _ = torch.ops.onepass.isp_controller(rgb, prior, parameters, cameras, -1)
    return torch.cat([exposure[:, None], color], dim=1)


def reference_controller(prior, rgb, cameras, *parameters):
    predictions = [
        plain_torch.controller(image, own_prior, parameters[16 * camera :][:16])
        for image, own_prior, camera in zip(rgb, prior, cameras.tolist(), strict=True)
    ]
    return torch.stack([torch.cat([exposure[None], color]) for exposure, color in predictions])


def bad_controller(args):
    prior, rgb, cameras, weight, *_ = args
    return [
        (replaced(args, 0, prior[:3]), ValueError, r"exposure_prior has shape \[3\], .*\[5\]"),
        (replaced(args, 0, prior.long()), TypeError, "exposure_prior has dtype int64, expected"),
        (replaced(args, 0, prior.to("meta")), ValueError, "exposure_prior is on meta, expected"),
        (replaced(args, 1, rgb[:, :2]), ValueError, r"rgb has shape \[5, 2, 25, 3\], .*3 or more"),
        (replaced(args, 1, rgb.double()), TypeError, "rgb has dtype float64, expected float32"),
        (replaced(args, 2, cameras[:3]), ValueError, r"camera_idx has shape \[3\], .*\[5\]"),
        (replaced(args, 2, torch.tensor(2)), IndexError, "camera_idx is 2, but there are 2"),
        (replaced(args, 3, weight[:8]), ValueError, r"parameters\[0\] .* expected \[16, 3, 1, 1\]"),
        (args[:-1], ValueError, "there are 31 parameters, expected 16 for each camera"),
    ]


def huge_controller(elements, device):
    parameters = controller_parameters(device)
    cameras = torch.zeros(1, dtype=torch.int32, device=device)

    def run(rgb):
        out = call_controller(torch.ones(1, device=device), rgb, cameras, *parameters)
        return out, *torch.autograd.grad(out.sum(), parameters)

    # Each fifth of the image repeats its own strip, so the bins have the strips' means.
    strips = torch.rand(5, 1, 3, 1005, 3, device=device, dtype=torch.bfloat16)
    strips *= torch.arange(1, 6, device=device).view(5, 1, 1, 1, 1)
    rgb = strips.expand(-1, elements // strips.numel() * 11 // 10, -1, -1, -1).reshape(-1, 1005, 3)
    for actual, expected in zip(run(rgb), run(strips.view(15, 1005, 3)), strict=True):
        assert_near(actual, expected)


ISP_ROWS = [
    camera_row("apply", onepass.isp.apply, plain_torch.camera),
    camera_row("invert", onepass.isp.invert, plain_torch.inverse_camera),
    Row(
        "regularizer",
        ("isp_regularizer", "isp_regularizer_backward"),
        make_regularizer,
        call_regularizer,
        lambda *tables: plain_torch.regularizer(tables, WEIGHTS),
        bad_regularizer,
        huge_regularizer,
        loss_like=True,
    ),
    Row(
        "controller",
        ("isp_controller", "isp_controller_backward"),
        make_controller,
        call_controller,
        reference_controller,
        bad_controller,
        huge_controller,
        loss_like=True,
    ),
]
