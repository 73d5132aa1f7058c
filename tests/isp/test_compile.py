"""How often torch.compile compiles the module and the photometric loss."""

import copy

import pytest
import torch
from torch._guards import CompileContext

import ppisp
from onepass.isp import PPISP, PPISPConfig, photometric_loss
from support import as_trained, assert_near, assert_same_state, radiance, unsettled


def compiled(function, backend="aot_eager", **options):
    """Also returns the set of its compilations. torch may call the backend twice within one."""
    torch._dynamo.reset()
    compilations = set()

    def counting_backend(graph, inputs):
        compilations.add(CompileContext.current_compile_id())
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    return torch.compile(
        function, backend=counting_backend, fullgraph=True, **options
    ), compilations


def fused(module, rgb, photo, frame):
    return module.loss(rgb, photo, camera_idx=0, frame_idx=frame)


def in_parts(module, rgb, photo, frame):
    out = module(rgb, camera_idx=0, frame_idx=frame)
    return photometric_loss(out, photo) + module.get_regularization_loss()


def train(module, loss_of, rgb, frames, capturable):
    optimizers = module.create_optimizers()
    (scheduler,) = module.create_schedulers(optimizers, 24, capturable=capturable)
    for step in range(24):
        loss_of(module, rgb, 1.5 * rgb.detach(), frames[step % 12]).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        scheduler.step()
    return module


@pytest.mark.parametrize("loss_of", [fused, in_parts])
@pytest.mark.parametrize("frames", ["one number", "tensors", "numbers"])
@pytest.mark.parametrize(
    ("kind", "capturable"), [(PPISP, False), (PPISP, True), (ppisp.PPISP, False)]
)
def test_a_run_compiles_once_for_each_phase(kind, capturable, frames, loss_of, device):
    module = unsettled(kind(1, 14, PPISPConfig(controller_activation_ratio=0.5), device=device))
    function, compilations = compiled(loss_of, dynamic=True if frames == "numbers" else None)
    rgb = radiance(12, 15, 3, device=device)
    frames = {
        "one number": [1] * 12,
        "tensors": torch.arange(12, device=device),
        "numbers": range(2, 14),
    }[frames]
    expected = train(copy.deepcopy(module), loss_of, rgb, frames, capturable)
    assert_same_state(train(module, function, rgb, frames, capturable), expected)
    assert len(compilations) == 2


def test_a_compiled_module_follows_a_loaded_schedule(device):
    module, rgb = unsettled(PPISP(1, 2, device=device)), radiance(12, 15, 3, device=device)
    (scheduler,) = module.create_schedulers(module.create_optimizers(), 10)
    function, _ = compiled(module)
    for steps in 0, 9, 3:
        scheduler.load_state_dict(scheduler.state_dict() | {"last_epoch": steps})
        assert module.is_distilling == (steps == 9)
        where = {"camera_idx": 0, "frame_idx": 1}
        assert torch.equal(function(rgb, **where), module(rgb, **where))


@pytest.mark.parametrize("frame", [1, None, "tensor"])
def test_a_new_module_compiles_whole_and_notices_a_trained_controller(frame, device):
    module, rgb = unsettled(PPISP(1, 2, device=device)), radiance(12, 15, 3, device=device)
    where = {"camera_idx": 0, "frame_idx": torch.tensor(-1) if frame == "tensor" else frame}
    function, compilations = compiled(module)
    for _ in range(2):
        outs = function(rgb, **where), module(rgb, **where)
        assert torch.equal(*outs)
        assert torch.equal(*(torch.autograd.grad(out.sum(), rgb)[0] for out in outs))
        as_trained(module)
    assert len(compilations) == 1


@pytest.mark.parametrize("given_as", ["number", "tensor", "attribute"])
@pytest.mark.parametrize("through", ["photometric_loss", "PPISP.loss"])
def test_a_changing_ssim_weight_compiles_once(through, given_as, device):
    module, rgb = unsettled(PPISP(1, 2, device=device)), radiance(12, 15, 3, device=device)
    photo = torch.rand_like(rgb)

    def loss_of(rgb, weight):
        weight = module.weight if weight is None else weight
        if through == "photometric_loss":
            return photometric_loss(rgb, photo, ssim_weight=weight)
        return module.loss(rgb, photo, camera_idx=0, frame_idx=1, ssim_weight=weight)

    function, compilations = compiled(loss_of, "inductor")
    for step in range(12):
        module.weight = weight = 0.05 + step / 13
        given = {"number": weight, "tensor": torch.tensor(weight, device=device)}.get(given_as)
        losses = function(rgb, given), loss_of(rgb, weight)
        assert torch.equal(*losses)
        assert torch.equal(*(torch.autograd.grad(loss, rgb)[0] for loss in losses))
    # torch takes any number for a constant until it has seen it change.
    assert len(compilations) == (1 if given_as == "tensor" else 2)


def test_changing_numbers_share_one_dynamic_graph(device):
    module = PPISP(1, 2, PPISPConfig(controller_activation_ratio=0), device=device)
    rgb = radiance(12, 15, 3, device=device).detach()

    def loss_of(weight, prior):
        return module.loss(rgb, rgb / 2, camera_idx=0, ssim_weight=weight, exposure_prior=prior)

    function, compilations = compiled(loss_of, "inductor", dynamic=True)
    for step in range(12):
        assert_near(function(0.05 + step / 13, step - 0.5), loss_of(0.05 + step / 13, step - 0.5))
    assert len(compilations) == 1


def test_a_compiled_loss_names_a_number_out_of_range(device):
    function, _ = compiled(photometric_loss, dynamic=True)
    pred, target = torch.rand(2, 12, 15, 3, device=device)
    function(pred, target, ssim_weight=0.5)
    with pytest.raises((ValueError, RuntimeError), match=r"ssim_weight is 1\.5"):
        function(pred, target, ssim_weight=1.5)


@pytest.mark.gpu
def test_a_graph_follows_ssim_weight_and_a_bad_one_gives_nan():
    pred, target = torch.rand(2, 20, 20, 3, device="cuda")
    weight, graph = torch.zeros((), device="cuda"), torch.cuda.CUDAGraph()
    photometric_loss(pred, target, ssim_weight=weight)
    with torch.cuda.graph(graph):
        loss = photometric_loss(pred, target, ssim_weight=weight)
    weight.fill_(0.7)
    graph.replay()
    assert loss == photometric_loss(pred, target, ssim_weight=0.7)
    weight.fill_(1.5)
    graph.replay()
    assert loss.isnan()
