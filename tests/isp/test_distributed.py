"""Two ranks over gloo against one process, across the start of the controller phase."""

import itertools

import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

from onepass.isp import PPISP, PPISPConfig
from ranks import run_ranks
from support import assert_near, unsettled

STEPS = 8
SETTINGS = list(itertools.product([True, False], repeat=2))  # distillation, find_unused_parameters


def train(device, distillation, finds_unused, rank=None):
    """A step has two images, from two of three cameras: one for each rank, or both here."""
    torch.manual_seed(0)
    # Adam's default eps would turn the rounding of a near-zero gradient into a whole step.
    config = PPISPConfig(
        True, distillation, 0.5, scheduler_warmup_steps=2, ppisp_eps=1e-6, controller_eps=1e-6
    )
    module = unsettled(PPISP(3, 6, config, device="cpu")).to(device)
    start = {key: value.clone() for key, value in module.state_dict().items()}
    images, photos = torch.rand(2, 6, 12, 15, 3).mul(0.7).to(device)
    optimizers = module.create_optimizers()
    (scheduler,) = module.create_schedulers(optimizers, STEPS)
    model = module
    if rank is not None:
        model = DistributedDataParallel(module, find_unused_parameters=finds_unused)

    def loss_of(frame):
        camera = frame % 3
        if rank is None and not finds_unused:
            # An index tensor gives idle controllers zeros, as DDP does by default.
            camera = torch.tensor([camera, camera], device=device)
            out = model(images[frame].expand(2, -1, -1, -1), camera_idx=camera, frame_idx=frame)
        else:
            out = model(images[frame], camera_idx=camera, frame_idx=frame)
        return (out - photos[frame]).square().mean()

    for step in range(STEPS):
        if step == 2:
            module.freeze("vignetting")
        frames = [(2 * step + own) % 6 for own in ((0, 1) if rank is None else (rank,))]
        (sum(map(loss_of, frames)) / len(frames) + module.get_regularization_loss()).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        scheduler.step()
    return {key: (value - start[key]).cpu() for key, value in module.state_dict().items()}


class Scene(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        torch.manual_seed(0)
        self.camera = unsettled(PPISP(2, 2, device="cpu")).to(device)
        self.images = torch.rand(2, 2, 12, 15, 3).mul(0.7).to(device)

    def forward(self, frame):
        return self.camera.loss(*self.images[frame], camera_idx=frame, frame_idx=frame)


def fused_gradients(device, rank=None):
    """Of two steps of `PPISP.loss`, the second in the controller phase."""
    scene = Scene(device)
    model = scene if rank is None else DistributedDataParallel(scene)
    optimizers = scene.camera.create_optimizers()
    (scheduler,) = scene.camera.create_schedulers(optimizers, 2)
    for _ in range(2):
        ((model(0) + model(1)) / 2 if rank is None else model(rank)).backward()
        optimizers[0].step()
        scheduler.step()
    return [parameter.grad.cpu() for parameter in scene.parameters()]


def save_results(device, folder):
    rank = distributed.get_rank()
    torch.save([train(device, *setting, rank) for setting in SETTINGS], folder / f"{rank}.pt")
    torch.save(fused_gradients(device, rank), folder / f"fused{rank}.pt")


def test_two_ranks_train_as_one_process_does(device, tmp_path):
    run_ranks(save_results, 2, device, tmp_path)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    fused = torch.load(tmp_path / "fused0.pt")
    for actual, expected in zip(fused, fused_gradients(device), strict=True):
        assert_near(actual, expected, 1e-4)
    for setting, changes in zip(SETTINGS, first, strict=True):
        for key, expected in train(device, *setting).items():
            assert expected.any(), key
            assert_near(changes[key], expected, 1e-3)
