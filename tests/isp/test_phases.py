"""What the module trains, and when it asks its controllers for exposure and colour."""

import copy
import io
import lzma
import pickle

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.checkpoint import checkpoint

from onepass.isp import PPISP, PPISPConfig, apply
from support import GOLDEN, as_trained, assert_near, assert_same_state, radiance, unsettled

HANDOVER = 4

# torch's own check of the order of steps does not survive a copy of the optimiser.
pytestmark = pytest.mark.filterwarnings("ignore:Seems like `optimizer.step")


def tables(module):
    return list(module.parameters(recurse=False))


def with_own_values(module, rgb, camera, frame):
    return apply(rgb, *tables(module), camera_idx=camera, frame_idx=frame)


def with_values(module, rgb, camera, exposure, color):
    _, vignetting, _, crf = tables(module)
    return apply(rgb, exposure[None], vignetting, color[None], crf, camera_idx=camera, frame_idx=0)


def with_zeros(module, rgb, camera):
    return with_values(module, rgb, camera, rgb.new_zeros(()), rgb.new_zeros(8))


def with_prediction(module, rgb, camera):
    return with_values(module, rgb, camera, *module.controllers[camera](rgb))


class Training:
    def __init__(self, device, make_optimizers=PPISP.create_optimizers, **schedule):
        config = PPISPConfig(controller_activation_ratio=0.5, scheduler_warmup_steps=2)
        self.module = unsettled(PPISP(2, 4, config, device=device))
        self.optimizers = make_optimizers(self.module)
        (self.scheduler,) = self.module.create_schedulers(self.optimizers, 2 * HANDOVER, **schedule)
        self.scene = radiance(12, 15, 3, device=device)

    def step(self, count=1, loss_of=PPISP.loss):
        for _ in range(count):
            for optimizer in self.optimizers:
                optimizer.zero_grad(set_to_none=False)
            frame = self.scheduler.last_epoch % 4
            photo = self.scene.detach() * (0.5 + frame / 2)
            loss_of(
                self.module, self.scene, photo, camera_idx=frame % 2, frame_idx=frame
            ).backward()
            for optimizer in self.optimizers:
                optimizer.step()
            self.scheduler.step()
        return self


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("index", [int, torch.tensor])
def test_a_new_module_with_no_scheduler_trains(fused, index, device):
    module = PPISP(2, 100, PPISPConfig(ppisp_lr=0.02), device=device)
    optimizers, render = module.create_optimizers(), radiance(16, 20, 3, device=device)
    photo, losses = 1.5 * render.detach(), []
    where = {"camera_idx": 1, "frame_idx": 42 if index is int else index(42, device=device)}
    for step in range(20):
        loss = module.loss(render, photo, **where) if fused else None
        loss = loss if fused else (module(render, **where) - photo).abs().mean()
        loss.backward()
        losses.append(loss.item())
        assert step > 0 or all(tensor.grad.any() for tensor in (render, *tables(module)))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert losses[-1] < 0.4 * losses[0]
    assert not module.controller_is_ready
    assert not module.is_distilling


def test_a_ratio_of_zero_trains_the_controller_with_no_scheduler(device):
    module = PPISP(1, 2, PPISPConfig(controller_activation_ratio=0), device=device)
    rgb, optimizer = radiance(12, 15, 3, device=device), module.create_optimizers()[1]
    module.loss(rgb, 2 * rgb.detach(), camera_idx=0, frame_idx=1).backward()
    optimizer.step()
    assert module.controllers[0].has_trained
    assert rgb.grad is module.exposure_params.grad is None


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def loaded_inside_a_model(module):
    loaded = as_trained(PPISP(module.num_cameras, module.num_frames, device="cpu"))
    nn.Sequential(loaded).load_state_dict(nn.Sequential(module).state_dict())
    return loaded


COPIES = {
    "itself": lambda module: module,
    "checkpoint": lambda module: PPISP.from_state_dict(through_a_file(module.state_dict())),
    "bare tensors": lambda module: PPISP.from_state_dict(dict(module.state_dict())),
    "inside a model": loaded_inside_a_model,
    "deepcopy": copy.deepcopy,
    "pickle": lambda module: pickle.loads(pickle.dumps(module)),
    "bfloat16": lambda module: copy.deepcopy(module).bfloat16().float(),
}


@pytest.mark.parametrize("source", ["calibration", *COPIES])
def test_loaded_exposures_are_not_overridden(source, device, tmp_path):
    module = PPISP(1, 2, device=device)
    module.set_exposures([-1, 1])
    if source == "calibration":
        module.save_calibration(tmp_path / "saved.json", ["a.jpg", "b.jpg"])
        module = PPISP(1, 2, device=device)
        module.load_calibration(tmp_path / "saved.json", ["a.jpg", "b.jpg"])
    else:
        module = COPIES[source](module).to(device)
    grey = torch.full((12, 15, 3), 0.25, device=device)
    for frame, level in (0, 0.125), (1, 0.5), (None, 0.25):
        out = module(grey, camera_idx=0, frame_idx=frame)
        assert_near(out, torch.full_like(grey, level), 2e-3 if source == "bfloat16" else 1e-4)


@pytest.mark.parametrize("how", COPIES)
@pytest.mark.parametrize("steps", [0, 2, HANDOVER, HANDOVER + 1, HANDOVER + 2])
def test_a_novel_view_is_predicted_once_its_cameras_controller_has_trained(steps, how, device):
    training = Training(device).step(steps)
    module, rgb = COPIES[how](training.module).to(device).eval(), training.scene
    for camera in range(2):
        has_trained = steps > HANDOVER + camera
        assert module.controllers[camera].has_trained == has_trained
        expected = (with_prediction if has_trained else with_zeros)(module, rgb, camera)
        for index in camera, torch.tensor([camera], device=device):
            assert torch.equal(module(rgb, camera_idx=index), expected)


def test_any_optimiser_may_train_the_controller(device):
    training = Training(device, lambda module: [torch.optim.AdamW(module.parameters())])
    assert not any(own.has_trained for own in training.step(HANDOVER).module.controllers)
    assert all(own.has_trained for own in training.step(2).module.controllers)


def test_a_schedule_that_runs_on_its_own_trains_no_controller(device):
    training = Training(device).step()
    for _ in range(2 * HANDOVER):
        training.scheduler.step()
    module, rgb = training.module.eval(), training.scene
    assert torch.equal(module(rgb, camera_idx=0), with_zeros(module, rgb, 0))


def test_an_untrained_controller_learns_nothing_from_a_novel_view(device):
    module, rgb = PPISP(1, 1, device=device), radiance(12, 15, 3, device=device)
    prior = torch.ones(1, device=device, requires_grad=True)
    module(rgb, camera_idx=0, exposure_prior=prior).sum().backward()
    module.loss(rgb, rgb.detach() / 2, camera_idx=0, exposure_prior=prior).backward()
    assert not any(tensor.grad.any() for tensor in (prior, *module.controllers.parameters()))
    assert rgb.grad.any()


def test_what_a_controller_cannot_read_is_rendered_where_none_is_needed(device):
    module, rays = unsettled(PPISP(1, 2, device=device)), radiance(50, 3, device=device)
    where = {"pixel_coords": torch.rand(50, 2, device=device), "resolution": (64, 48)}
    without = PPISP.from_state_dict(module.state_dict(), {"use_controller": False}, device=device)
    assert torch.equal(module(rays, camera_idx=0, **where), without(rays, camera_idx=0, **where))
    where |= {"camera_idx": 0, "frame_idx": torch.tensor([1], device=device)}
    assert torch.equal(as_trained(module)(rays, **where), without(rays, **where))


@pytest.mark.parametrize("mode", ["eval", "no_grad", "inference_mode", "loaded", "new schedule"])
def test_a_trained_module_gives_its_frames_their_own_values(mode, device):
    training = Training(device).step(HANDOVER + 2)
    module, rgb = training.module.train(mode != "eval"), training.scene.detach()
    if mode in ("loaded", "new schedule"):
        module = PPISP.from_state_dict(module.state_dict(), device=device)
    if mode == "new schedule":
        module.create_schedulers(module.create_optimizers(), 100)
    own, novel = with_own_values(module, rgb, 1, 3), with_prediction(module, rgb, 1)
    with getattr(torch, mode if mode in ("no_grad", "inference_mode") else "enable_grad")():
        for frame, expected in (3, own), (torch.tensor(3, device=device), own), (None, novel):
            where = {"camera_idx": 1, "frame_idx": frame}
            assert torch.equal(module(rgb, **where), expected)
            assert torch.equal(
                module.loss(rgb, rgb, return_details=True, **where)[1].image, expected
            )
    assert module.controller_is_ready


@pytest.mark.parametrize("cameras", [1, [1, 1, 1]])
def test_a_batch_may_mix_known_and_novel_views(cameras, device):
    module = Training(device).step(HANDOVER + 2).module.eval()
    rgb, frames = radiance(3, 12, 15, 3, device=device), torch.tensor([2, -1, 0], device=device)
    cameras = cameras if cameras == 1 else torch.tensor(cameras, device=device)
    expected = [with_own_values(module, rgb[0], 1, 2), with_prediction(module, rgb[1], 1)]
    expected = torch.stack([*expected, with_own_values(module, rgb[2], 1, 0)])
    where = {"camera_idx": cameras, "frame_idx": frames}
    assert_near(module(rgb, **where), expected)
    assert_near(module.loss(rgb, rgb.detach(), return_details=True, **where)[1].image, expected)


@pytest.mark.parametrize("reentrant", [True, False])
def test_activation_checkpointing_trains_the_controller_alike(reentrant, device):
    training = Training(device).step(HANDOVER)
    module, grads = training.module, []

    def render(rgb):
        return module(rgb, camera_idx=0, frame_idx=2)

    for run in render, lambda rgb: checkpoint(render, rgb, use_reentrant=reentrant):
        module.zero_grad()
        run(training.scene).square().sum().backward()
        grads.append(module.controllers[0].exposure_head.bias.grad)
    assert torch.equal(*grads)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_previews_change_nothing(mode, device):
    watched = Training(device)
    plain, module = copy.deepcopy(watched), watched.module
    for _ in range(2 * HANDOVER):
        with mode():
            for frame in None, 1:
                module(watched.scene, camera_idx=0, frame_idx=frame)
                module.loss(watched.scene, watched.scene.detach(), camera_idx=1, frame_idx=frame)
        assert all(parameter.requires_grad for parameter in module.parameters())
        assert_same_state(watched.step().module, plain.step().module)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copied_run_has_phases_of_its_own(duplicate, device):
    original = Training(device).step(2)
    copied = duplicate(original).step(HANDOVER - 2)
    settled = copy.deepcopy(tables(copied.module))
    assert all(map(torch.equal, tables(copied.step(2).module), settled))
    assert not original.module.controller_is_ready
    assert_same_state(original.step(HANDOVER).module, copied.module)


@pytest.mark.parametrize("use_buffers", [False, True])
@pytest.mark.parametrize("decay", [None, 0.9, 0])
def test_an_averaged_model_made_early_follows_the_controller(decay, use_buffers, device):
    training = Training(device)
    rule = None if decay is None else get_ema_multi_avg_fn(decay)
    averaged = AveragedModel(training.module, multi_avg_fn=rule, use_buffers=use_buffers)
    for step in range(2 * HANDOVER):
        averaged.update_parameters(training.step().module)
        expected = with_prediction if step >= HANDOVER else with_zeros
        out = averaged(training.scene, camera_idx=0)
        assert torch.equal(out, expected(averaged.module, training.scene, 0))
    if decay == 0:
        for frame in None, 2:
            where = {"camera_idx": 0, "frame_idx": frame}
            module = training.module.eval()
            assert_near(averaged.eval()(training.scene, **where), module(training.scene, **where))


@pytest.mark.parametrize("capturable", [False, True])
def test_a_run_saved_by_release_0_1_goes_on(capturable, device):
    """For each phase the file has the four state dicts, and the release's next three steps."""
    content = lzma.decompress((GOLDEN / "release_0_1" / "ppisp_run.pt.xz").read_bytes())
    stored = torch.load(io.BytesIO(content), weights_only=True)
    for phase in stored["phases"]:
        config = PPISPConfig(controller_activation_ratio=0.5, scheduler_warmup_steps=2)
        module = PPISP(1, 2, config, device=device)
        optimizers = module.create_optimizers()
        (scheduler,) = module.create_schedulers(optimizers, 8, capturable=capturable)
        for part, state in zip((module, *optimizers, scheduler), phase["states"], strict=True):
            part.load_state_dict(state)
        torch.testing.assert_close(module.state_dict(), phase["states"][0], check_device=False)
        assert module.controllers[0].has_trained, "nothing says otherwise"
        scene = stored["scene"].to(device)
        for expected in phase["losses"]:
            frame = scheduler.last_epoch % 2
            loss = module.loss(scene, scene * (0.5 + frame), camera_idx=0, frame_idx=frame)
            loss.backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            scheduler.step()
            assert_near(loss, expected)
        assert_near(module(scene, camera_idx=0), phase["novel_view"])
        for table, expected in zip(tables(module), phase["tables"], strict=True):
            assert_near(table, expected)


def test_the_optimisers_checkpoints_carry_their_options(device):
    before, after = (PPISP(1, 2, device=device).create_optimizers() for _ in range(2))
    for saved, loaded in zip(before, after, strict=True):
        saved.max_grad_norm = 0.5
        loaded.load_state_dict(saved.state_dict())
        assert loaded.max_grad_norm == 0.5
