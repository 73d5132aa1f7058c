import copy
import dataclasses
import io
import math

import numpy as np
import pytest
import torch
from torch import nn

from onepass.isp import PPISP, PPISPConfig, apply, exif_exposures
from support import (
    as_float64,
    as_trained,
    assert_near,
    assert_same_state,
    golden_module,
    radiance,
    unsettled,
)
from tests.isp import reference

STAGES = "exposure", "vignetting", "color", "crf"
TABLES_ONLY = PPISPConfig(use_controller=False)
CONTROLLER_PHASE = PPISPConfig(controller_activation_ratio=0)


def tables(module):
    return list(module.parameters(recurse=False))


class Training:
    """The controller is ready from step 4."""

    def __init__(self, device, cameras=2, **settings):
        config = PPISPConfig(controller_activation_ratio=0.5, scheduler_warmup_steps=2, **settings)
        self.module = unsettled(PPISP(cameras, 4, config, device=device))
        self.optimizers = self.module.create_optimizers()
        (self.scheduler,) = self.module.create_schedulers(self.optimizers, 8)
        self.scene = torch.linspace(0.1, 0.6, 540, device=device).view(12, 15, 3).requires_grad_()

    def step(self, count=1, set_to_none=True, index=lambda number: number):
        for _ in range(count):
            for optimizer in self.optimizers:
                optimizer.zero_grad(set_to_none)
            self.scene.grad = None
            frame = self.scheduler.last_epoch % 4
            photo = self.module(self.scene, camera_idx=index(frame % 2), frame_idx=index(frame))
            ((photo - 0.4).square().mean() + self.module.get_regularization_loss()).backward()
            for optimizer in self.optimizers:
                optimizer.step()
            self.scheduler.step()
        return self

    def parts(self):
        return self.module, *self.optimizers, self.scheduler


def test_the_recorded_checkpoint_has_the_same_keys_in_the_same_order():
    shapes = [(key, value.shape) for key, value in PPISP(1, 6).state_dict().items()]
    assert shapes == [(key, value.shape) for key, value in golden_module("state.").items()]


def test_it_matches_nvidia_ppisp(device):
    module = PPISP.from_state_dict(golden_module("state."), device=device)
    regularizer, loss = golden_module("reg.", device), module.get_regularization_loss()
    assert_near(loss, regularizer["loss"], 1e-6)
    for stage, grad in zip(STAGES, torch.autograd.grad(loss, tables(module)), strict=True):
        assert_near(grad, regularizer[f"grad_{stage}"], 1e-6)

    novel = golden_module("novel.", device)
    out = module(novel["rgb"], camera_idx=0, exposure_prior=novel["exposure_prior"])
    torch.testing.assert_close(out, novel["out"], rtol=0, atol=1e-5)


def test_the_schedule_matches_nvidia_ppisp():
    module = PPISP(1, 6)
    optimizers = module.create_optimizers()
    (scheduler,) = module.create_schedulers(optimizers, 30000)
    rates = []
    for _ in range(2000):
        rates.append(scheduler.get_last_lr()[0])
        optimizers[0].step()
        scheduler.step()
    np.testing.assert_allclose(rates, golden_module("schedule.")["lr"], rtol=1e-12)
    assert module._ppisp_scheduler is scheduler
    assert module._controller_activation_step == 24000
    assert [(group["lr"], group["eps"]) for group in optimizers[1].param_groups] == [(1e-3, 1e-15)]


def test_it_is_made_on_the_gpu_where_there_is_one():
    devices = {parameter.device.type for parameter in PPISP(1, 1).parameters()}
    assert devices == {"cuda" if torch.cuda.is_available() else "cpu"}


def test_a_new_module_leaves_a_ramp_alone_and_clips_after_exposure(device):
    module = PPISP(1, 1, TABLES_ONLY, device=device)
    ramp = torch.linspace(0, 1, 256, device=device)[None, :, None].expand(2, -1, 3)
    torch.testing.assert_close(module(ramp, camera_idx=0, frame_idx=0), ramp, rtol=0, atol=1e-5)
    with torch.no_grad():
        module.exposure_params.fill_(-2)
    assert module(torch.full((1, 1, 3), 2.0, device=device), camera_idx=0, frame_idx=0).allclose(
        torch.tensor(0.5)
    )


def test_a_new_module_has_no_regulariser_gradient_for_adam_to_amplify(device):
    module = PPISP(3, 5, device=device)
    loss = module.get_regularization_loss()
    assert loss == 0
    assert not any(grad.any() for grad in torch.autograd.grad(loss, tables(module)))


@pytest.mark.parametrize("scale", [0.05, 5], ids=["inside huber's width", "beyond it"])
@pytest.mark.parametrize("term", range(6))
def test_each_weight_of_the_regulariser_has_its_own_term(term, scale, device):
    names = [field.name for field in dataclasses.fields(PPISPConfig)][3:9]
    # Like NVIDIA's, it leaves out a term with a negative weight.
    config = PPISPConfig(False, **dict.fromkeys(names, -1.0) | {names[term]: 0.7})
    module = PPISP(3, 5, config, device=device)
    for table in tables(module):
        nn.init.normal_(table, std=scale)
    exact = [as_float64(table) for table in tables(module)]
    expected = reference.regularizer(exact, [0.7 * (index == term) for index in range(6)])
    loss = module.get_regularization_loss()
    assert_near(loss, expected)
    wanted = torch.autograd.grad(expected, exact)
    for grad, wanted_grad in zip(torch.autograd.grad(loss, tables(module)), wanted, strict=True):
        assert_near(grad, wanted_grad)


@pytest.mark.parametrize("set_to_none", [True, False])
def test_distillation_trains_the_tables_and_then_only_the_controllers(set_to_none, device):
    training = Training(device)
    module, start = training.module, copy.deepcopy(training.module)
    training.step(4, set_to_none)
    assert training.scene.grad.any()
    assert_same_state(module.controllers, start.controllers)
    assert not any(map(torch.equal, tables(module), tables(start)))
    assert module.is_distilling

    middle = copy.deepcopy(module)
    training.step(1, set_to_none)
    assert training.scene.grad is None
    assert not any(table.grad is not None and table.grad.any() for table in tables(module))
    assert all(map(torch.equal, tables(module), tables(middle)))
    assert not any(
        map(torch.equal, module.controllers[0].parameters(), start.controllers[0].parameters())
    )
    assert all(parameter.grad is None for parameter in module.controllers[1].parameters())


def test_without_distillation_the_scene_and_the_lens_go_on_training(device):
    training = Training(device, controller_distillation=False).step(5)
    module = training.module
    assert (module.controller_is_ready, module.is_distilling) == (True, False)
    for tensor in training.scene, module.crf_params, module.controllers[0].color_head.bias:
        assert tensor.grad.any()


def test_a_ratio_of_one_warns_and_is_never_ready():
    with pytest.warns(UserWarning, match="will never train"):
        assert not PPISP(1, 1, PPISPConfig(controller_activation_ratio=1.0)).controller_is_ready


@pytest.mark.parametrize("frame", [None, -1, "tensor"])
def test_an_early_novel_view_runs_all_stages_with_zeros(frame, device):
    module = Training(device).module
    frame = torch.tensor([-1], device=device) if frame == "tensor" else frame
    rgb = radiance(6, 7, 3, device=device) * 1e-4  # so dark that a skipped colour stage would show
    exposure, vignetting, color, crf = tables(module)
    expected = apply(rgb, 0 * exposure, vignetting, 0 * color, crf, camera_idx=1, frame_idx=0)
    out = module(rgb, camera_idx=1, frame_idx=frame)
    assert torch.equal(out, expected)
    assert not torch.equal(out, apply(rgb, *tables(module), camera_idx=1))
    grads = torch.autograd.grad(out.sum(), [exposure, color, crf])
    assert [grad.any().item() for grad in grads] == [False, False, True]


def test_a_preview_before_the_scheduler_exists_does_not_end_training(device):
    module = PPISP(1, 2, device=device)
    module.freeze("crf")
    module(radiance(6, 6, 3, device=device), camera_idx=0)
    module.create_schedulers(module.create_optimizers(), 100)
    assert [table.requires_grad for table in tables(module)] == [True, True, True, False]


@pytest.mark.parametrize("steps", [0, 4], ids=["tables", "controllers"])
def test_a_mixed_batch_equals_its_images_one_by_one(steps, device, dtype):
    module = Training(device, cameras=3, controller_distillation=False).step(steps).module
    cameras, frames = [2, 0, -1, 2, 0, -1], [3, 1, 2, -1, 1, -1]
    rgb, priors = radiance(6, 9, 12, 4, device=device, dtype=dtype), torch.randn(6, device=device)
    indices = (torch.tensor(index, device=device) for index in (cameras, frames))
    batch = module(rgb, None, None, *indices, priors)
    singles = torch.stack(
        [
            module(image, None, None, *rest)
            for image, *rest in zip(rgb, cameras, frames, priors, strict=True)
        ]
    )
    assert batch.dtype == dtype
    leaves, upstream = [rgb, *module.parameters()], torch.rand_like(batch)
    grads = (
        torch.autograd.grad(out, leaves, upstream, materialize_grads=True)
        for out in (batch, singles)
    )
    for actual, expected in [(batch, singles), *zip(*grads, strict=True)]:
        assert_near(actual, expected)


def test_a_batch_from_one_camera_gets_a_prediction_for_each_image(device):
    module, rgb = as_trained(PPISP(2, 2, device=device)), radiance(3, 9, 9, 3, device=device)
    priors = torch.tensor([-9.0, 0, 9], device=device)
    expected = [
        module(image, camera_idx=1, exposure_prior=prior)
        for image, prior in zip(rgb, priors, strict=True)
    ]
    for camera in 1, np.int64(1), torch.tensor(1), torch.tensor([1], device=device):
        assert_near(module(rgb, camera_idx=camera, exposure_prior=priors), torch.stack(expected))


def test_a_module_in_half_precision(device):
    module = as_trained(unsettled(PPISP(1, 2, device=device))).bfloat16()
    rgb = radiance(9, 9, 3, device=device)
    out = module(rgb.bfloat16(), camera_idx=0)
    assert_near(out, module.float()(rgb.bfloat16().float(), camera_idx=0))


@pytest.mark.parametrize("steps", [0, 4], ids=["tables", "controllers"])
def test_bad_indices_are_errors_in_both_phases(steps, device):
    training = Training(device).step(steps)
    for indices, pattern in [
        ((0, 9), "frame_idx is 9, but there are 4 frames"),
        ((0, torch.tensor([-2])), "frame_idx is -2, but there are 4 frames"),
        ((2, 0), "camera_idx is 2, but there are 2 cameras"),
        ((-2, 0), "camera_idx is -2, but there are 2 cameras"),
    ]:
        with pytest.raises(IndexError, match=pattern):
            training.module(training.scene, None, None, *indices)


def test_a_batch_in_the_controller_phase_checks_its_frames():
    module, rgb = PPISP(2, 4, CONTROLLER_PHASE, device="cpu"), torch.rand(3, 6, 6, 3)
    with pytest.raises(ValueError, match=r"frame_idx is \[2\] .* expected one integer or \[3\]"):
        module(rgb, camera_idx=torch.tensor([0, 1, 0]), frame_idx=torch.tensor([0, 1]))


def test_the_controller_refuses_a_sample_of_rays():
    module = as_trained(PPISP(1, 1, device="cpu"))
    with pytest.raises(ValueError, match=r"rgb has shape \[50, 3\].* all of its rays"):
        module(torch.rand(50, 3), torch.rand(50, 2), (64, 48), 0)


@pytest.mark.parametrize("saved_at", [1, 3, 4, 6])
def test_a_resumed_run_is_identical(saved_at, device):
    unbroken, file = Training(device).step(saved_at), io.BytesIO()
    torch.save([part.state_dict() for part in unbroken.parts()], file)
    file.seek(0)
    resumed = Training(device)
    for part, state in zip(resumed.parts(), torch.load(file, weights_only=True), strict=True):
        part.load_state_dict(state)
    assert_same_state(resumed.step(3).module, unbroken.step(3).module)


def test_controllers_can_be_turned_off(device):
    training = Training(device).step(6)
    state, scene = training.module.state_dict(), training.scene
    expected = PPISP.from_state_dict(state, TABLES_ONLY, device=device)(scene, camera_idx=1)
    module = PPISP.from_state_dict(state, device=device)
    assert not torch.equal(module(scene, camera_idx=1), expected)
    module.config.use_controller = False
    assert torch.equal(module(scene, camera_idx=1), expected)
    assert PPISP(1, 1).config.use_controller, "modules share their default config"


def test_a_checkpoint_with_no_controllers_gives_a_module_with_none():
    module = PPISP.from_state_dict(PPISP(2, 3, TABLES_ONLY).state_dict())
    assert (module.num_cameras, module.num_frames, len(module.controllers)) == (2, 3, 0)
    assert len(module.create_optimizers()) == 1


@pytest.mark.parametrize("stage", STAGES)
def test_a_frozen_stage_keeps_its_values_until_unfrozen(stage, device):
    training = Training(device).step(1)
    module, start = training.module, copy.deepcopy(training.module)
    module.freeze(stage)
    training.step(2, set_to_none=False)
    assert list(map(torch.equal, tables(module), tables(start))) == [own == stage for own in STAGES]
    module.unfreeze(stage)
    training.step(1)
    assert not any(map(torch.equal, tables(module), tables(start)))


def test_a_table_may_be_parametrised():
    module, rgb = PPISP(1, 1, TABLES_ONLY, device="cpu"), torch.full((1, 1, 3), 0.25)
    nn.utils.parametrize.register_parametrization(module, "exposure_params", nn.Sigmoid())
    assert_near(module(rgb, frame_idx=0), rgb * 2**0.5)


def test_an_unknown_stage_is_named():
    with pytest.raises(ValueError, match=r"'colour'.* expected .*'color'"):
        PPISP(1, 1).freeze("exposure", "colour")


def test_exposures_start_from_exif(device):
    stops = exif_exposures([1 / 100, 1 / 50, 1 / 100, 1 / 100], [100, 100, 400, 100], [4, 4, 4, 8])
    torch.testing.assert_close(stops, torch.tensor([0, 1, 2, -2]) - 0.25)
    module = PPISP(1, 4, TABLES_ONLY, device=device)
    module.set_exposures(stops)
    photo = module(
        torch.full((4, 1, 1, 3), 0.1, device=device), frame_idx=torch.arange(4, device=device)
    )
    assert_near(photo[:, 0, 0, 0], 0.1 * stops.exp2(), 1e-4)
    module.set_exposures([-3.0, None, -5.0, math.nan])
    assert module.exposure_params.tolist() == [1, 0, -1, 0]


def test_missing_exif_values_count_as_average():
    stops = exif_exposures([0.01, None, 0.04], [None] * 3, [0, 0, math.nan])
    torch.testing.assert_close(stops, torch.tensor([-1.0, 0, 1]))
    with pytest.raises(ValueError, match=r"iso\[1\] is -100"):
        exif_exposures([1, 1], [100, -100], [2, 2])
    with pytest.raises(ValueError, match="f_number has 1 values, expected 2"):
        exif_exposures([1, 1], [100, 100], [2])
    with pytest.raises(ValueError, match="stops has 1 values, expected 2"):
        PPISP(1, 2).set_exposures([0.0])


@pytest.mark.parametrize(
    "config",
    [TABLES_ONLY, PPISPConfig(), CONTROLLER_PHASE, PPISPConfig(True, False, 0)],
    ids=["tables", "new", "distillation", "controller and scene"],
)
def test_it_compiles_whole(config, device):
    torch._dynamo.reset()
    module, rgb = unsettled(PPISP(2, 3, config, device=device)), radiance(9, 12, 3, device=device)

    def step(rgb):
        return module(rgb, camera_idx=1, frame_idx=2), module.get_regularization_loss()

    assert all(
        map(torch.equal, torch.compile(step, fullgraph=True, backend="aot_eager")(rgb), step(rgb))
    )


@pytest.mark.gpu
@pytest.mark.parametrize("indices", ["numbers", "tensors"])
@pytest.mark.parametrize("steps", [1, 5], ids=["tables", "controllers"])
def test_a_step_never_waits_for_the_gpu(steps, indices):
    numbers = torch.arange(4, device="cuda") if indices == "tensors" else range(4)
    training, done_sleeping = Training("cuda"), torch.cuda.Event()
    training.step(steps + 1, index=numbers.__getitem__)
    torch.cuda._sleep(1_000_000_000)
    done_sleeping.record()
    training.step(1, index=numbers.__getitem__)
    assert not done_sleeping.query()


@pytest.mark.gpu
@pytest.mark.parametrize("config", [TABLES_ONLY, PPISPConfig()], ids=["tables", "controller"])
def test_a_graph_follows_its_image_and_indices(config):
    module, graph = as_trained(unsettled(PPISP(2, 4, config))), torch.cuda.CUDAGraph()
    rgb, indices = torch.rand(30, 40, 3, device="cuda"), torch.zeros(2, dtype=torch.int64).cuda()
    with torch.no_grad():
        with torch.cuda.graph(graph):
            out = module(rgb, None, None, *indices)
        for camera, frame in (1, 3), (0, -1), (-1, 2):
            rgb.uniform_()
            indices.copy_(torch.tensor([camera, frame]))
            graph.replay()
            assert torch.equal(out, module(rgb, None, None, camera, frame))
