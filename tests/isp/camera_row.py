"""What the contract rows of the camera model and of its inverse share."""

from functools import partial

import torch

from contract_row import Row, assert_all_blocks_equal, repeated, replaced
from support import camera_tables, radiance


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
