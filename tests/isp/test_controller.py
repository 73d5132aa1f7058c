import copy

import pytest
import torch
from torch import nn

from benchmarks import plain_torch
from contract_rows_isp import call_controller, reference_controller
from onepass.isp import PPISP
from support import as_float64, assert_near, controller_parameters, golden_module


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
    expected = plain_torch.controller(as_float64(image), as_float64(prior), exact)[1]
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
