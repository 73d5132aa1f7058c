import copy

import pytest
import torch
from torch import nn

from contract_row import Row, replaced
from onepass.isp import PPISP
from support import (
    as_float64,
    assert_near,
    controller_parameters,
    golden_module,
)
from tests.isp import reference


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
        reference.controller(image, own_prior, parameters[16 * camera :][:16])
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


ROWS = [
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


@pytest.fixture
def controller(device):
    controller = PPISP(1, 1, device=device).controllers[0]
    with torch.no_grad():
        for parameter, larger in zip(
            controller.parameters(), controller_parameters(device), strict=True
        ):
            parameter.copy_(larger)
    return controller


def through_the_layers(controller, image, prior):
    """As an exporter would run them."""
    features = controller.cnn_encoder(image.permute(2, 0, 1)[None])[0]
    hidden = controller.mlp_trunk(torch.cat([features, prior]))
    return controller.exposure_head(hidden)[0], controller.color_head(hidden)


def results(predict, controller, *args):
    exposure, color = predict(controller, *args)
    loss = exposure + color @ torch.arange(8).to(color)
    return exposure, color, *torch.autograd.grad(loss, list(controller.parameters()))


# Fewer cells than bins, bins that overlap, leftover pixels, and several runs in a bin.
SIZES = [(3, 3), (3, 50), (50, 5), (8, 14), (15, 15), (47, 64), (101, 203), (540, 961)]


@pytest.mark.parametrize("size", SIZES, ids=str)
def test_it_equals_its_own_layers(size, controller, device):
    # On these grids the first two layers are exact in float32. Otherwise rounding would settle a
    # near tie in some pool or ReLU the other way, and so move a whole pixel's gradient.
    image, prior = torch.randint(-10, 54, (*size, 3)) / 32, torch.tensor([0.7])
    for tensor in controller.cnn_encoder[:4].parameters():
        tensor.data = (tensor.data * 64).round() / 64
    exact = copy.deepcopy(controller).cpu().double()
    expected = results(through_the_layers, exact, image.double(), prior.double())
    actual = results(nn.Module.__call__, controller, image.to(device), prior.to(device))
    for tensor, wanted in zip(actual, expected, strict=True):
        assert_near(tensor, wanted)


def test_it_matches_nvidia_ppisp(device):
    novel = golden_module("novel.", device)
    controller = PPISP.from_state_dict(golden_module("state."), device=device).controllers[0]
    exposure, color = controller(novel["rgb"], novel["exposure_prior"])
    torch.testing.assert_close(exposure, novel["exposure"], rtol=0, atol=1e-6)
    torch.testing.assert_close(color, novel["color"], rtol=0, atol=1e-6)


def test_no_prior_is_zero_and_a_batch_may_share_one(controller, device):
    images = torch.rand(3, 9, 12, 3, device=device)
    assert torch.equal(controller(images)[1], controller(images, torch.zeros(3, device=device))[1])
    each = torch.full((3,), 0.5, device=device, requires_grad=True)
    expected = controller(images, each)[0]
    (expected_grad,) = torch.autograd.grad(expected.sum(), each)
    for shape in ((), (1,)):
        shared = torch.full(shape, 0.5, dtype=torch.float64, device=device, requires_grad=True)
        exposure = controller(images, shared)[0]
        assert torch.equal(exposure, expected)
        (grad,) = torch.autograd.grad(exposure.sum(), shared)
        assert_near(grad.float(), expected_grad.sum().view(shape))


def test_backward_does_not_reach_the_renderer(controller, device):
    image = torch.rand(9, 9, 4, device=device, requires_grad=True) * 2
    image.grad_fn.register_prehook(lambda grads: pytest.fail("the image's graph ran"))
    controller(image)[0].backward()
    assert controller.cnn_encoder[0].weight.grad.any()


def test_a_changed_image_is_noticed(controller, device):
    image = torch.rand(9, 9, 3, device=device)
    exposure, _ = controller(image)
    image.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        exposure.backward()


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf, 1e38])
@pytest.mark.parametrize("pixel", [(0, 0), (4, 7), (29, 29)])
def test_a_bad_value_is_read_as_black(pixel, value, controller, device):
    image = torch.rand(30, 30, 3, device=device)
    image[pixel][1] = 0
    expected = results(nn.Module.__call__, controller, image)
    image[pixel][1] = value
    assert all(map(torch.equal, results(nn.Module.__call__, controller, image), expected))


def test_more_cameras_than_one_launch_describes(device):
    parameters = [tensor for _ in range(33) for tensor in controller_parameters(device)]
    cameras = torch.tensor([32, 0, 30, 29, 32], device=device)
    args = [torch.randn(5, device=device), torch.rand(5, 9, 9, 3, device=device), cameras]
    exact = [as_float64(arg) for arg in args + parameters]
    out, expected = call_controller(*args, *parameters), reference_controller(*exact)
    assert_near(out, expected)
    wanted = torch.autograd.grad(expected.sum(), exact[3:], materialize_grads=True)
    for grad, wanted_grad in zip(torch.autograd.grad(out.sum(), parameters), wanted, strict=True):
        assert_near(grad, wanted_grad)


def test_weights_in_half_precision(controller, device):
    image, prior = torch.rand(12, 12, 3, device=device), torch.ones(1, device=device)
    color = controller.bfloat16()(image, prior)[1]
    exact = [as_float64(tensor) for tensor in controller.parameters()]
    expected = reference.controller(as_float64(image), as_float64(prior), exact)[1]
    assert_near(color, expected)
    weight = controller.cnn_encoder[0].weight
    assert_near(
        *torch.autograd.grad(color.sum(), weight), *torch.autograd.grad(expected.sum(), exact[0])
    )


@pytest.mark.gpu
def test_no_feature_map_reaches_memory():
    controller, image = PPISP(1, 1).controllers[0], torch.rand(2160, 3840, 3, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    controller(image)[0].backward()
    # The smallest map, of 16 channels after the max pool, would take 56 MiB.
    assert torch.cuda.max_memory_allocated() - before < 4 * 2**20
