"""The work that is measured through the PPISP module, and the camera model's inverse."""

import copy
from collections.abc import Callable, Iterator, Sequence
from functools import cache

import torch
from torch import Tensor

from benchmarks import peers
from benchmarks.harness import EAGER, OURS, Case, Step
from onepass.isp import PPISP, PPISPConfig, invert
from tests.isp import reference as isp_reference

REGULARIZER_WEIGHTS = 1.0, 0.02, 0.1, 0.01, 1.0, 0.1  # the defaults


@cache
def trained_module(device: torch.device) -> PPISP:
    module = PPISP(1, 300, device=device)
    with torch.no_grad():
        for table in module.parameters(recurse=False):
            table.add_(0.2 * torch.randn_like(table))
        module.vignetting_params[..., 2] -= 0.6
        # With biases of 0 the controller would count as untrained.
        module.get_parameter("controllers.0.exposure_head.bias").add_(0.05)
    return module


def _for_each_module(
    device: torch.device, work: Callable[..., Sequence[Tensor]], config: PPISPConfig
) -> dict[str, Step]:
    def as_step(kind: type[PPISP]) -> Step:
        state = trained_module(device).state_dict
        module = cache(lambda: kind.from_state_dict(state(), config).to(device))
        return lambda *inputs: work(module(), *inputs)

    return {name: as_step(kind) for name, kind in peers.modules(device).items()}


def novel_view(device: torch.device, width: int, height: int, *, backward: bool) -> Case:
    """With `backward`, a step of the controller's training."""

    def make_inputs() -> list[Tensor]:
        rgb = torch.empty(height, width, 3, device=device).uniform_(0.1, 0.6)
        return [rgb, torch.randn(1, device=device), torch.rand_like(rgb)]

    def run(view: Callable[[], Tensor], module: PPISP, upstream: Tensor) -> list[Tensor]:
        with torch.set_grad_enabled(backward):
            out = view()
        weights = list(module.controllers.parameters())
        return [out.detach(), *(torch.autograd.grad(out, weights, upstream) if backward else ())]

    def work(module: PPISP, rgb: Tensor, prior: Tensor, upstream: Tensor) -> list[Tensor]:
        return run(lambda: module(rgb, camera_idx=0, exposure_prior=prior), module, upstream)

    def plain(module: PPISP, rgb: Tensor, prior: Tensor, upstream: Tensor) -> list[Tensor]:
        def view() -> Tensor:
            weights = list(module.controllers.parameters())
            exposure, color = isp_reference.controller(rgb, prior, weights)
            lens = module.vignetting_params.detach(), module.crf_params.detach()
            tables = exposure[None], lens[0], color[None], lens[1]
            return isp_reference.camera(rgb, *tables, camera_idx=0, frame_idx=0)

        return run(view, module, upstream)

    def reference(*inputs: Tensor) -> list[Tensor]:
        return plain(copy.deepcopy(trained_module(device)).double(), *(x.double() for x in inputs))

    return Case(
        f"{'controller forward and backward' if backward else 'novel view'} {width}x{height}",
        width * height * 12,
        6 if backward else 3,
        make_inputs,
        reference,
        2e-2,  # cuDNN's convolutions default to TF32
        _for_each_module(device, work, PPISPConfig(controller_activation_ratio=0))
        | {EAGER: lambda *inputs: plain(trained_module(device), *inputs)},
    )


def regularizer(device: torch.device) -> Case:
    def with_gradients(loss: Tensor, tables: Sequence[Tensor]) -> list[Tensor]:
        return [loss.detach(), *torch.autograd.grad(loss, tables, upstream())]

    def work(module: PPISP) -> list[Tensor]:
        tables = list(module.parameters(recurse=False))
        return with_gradients(module.get_regularization_loss(), tables)

    def reference() -> list[Tensor]:
        tables = [table.double() for table in trained_module(device).parameters(recurse=False)]
        return with_gradients(
            isp_reference.regularizer(tables, REGULARIZER_WEIGHTS).float(), tables
        )

    upstream = cache(lambda: torch.ones((), device=device))
    return Case(
        "regulariser forward and backward 300 frames",
        (300 * 9 + 27) * 4,
        3,
        list,
        reference,
        1e-4,
        _for_each_module(device, work, PPISPConfig()),
    )


def inverse(device: torch.device, width: int, height: int) -> Case:
    def as_step(function: Callable[..., Tensor], dtype: torch.dtype = torch.float32) -> Step:
        def step(photo: Tensor) -> list[Tensor]:
            tables = (
                t.detach().to(dtype) for t in trained_module(device).parameters(recurse=False)
            )
            return [function(photo.to(dtype), *tables, camera_idx=0, frame_idx=7)]

        return step

    return Case(
        f"invert {width}x{height}",
        width * height * 12,
        2,
        lambda: [torch.rand(height, width, 3, device=device)],
        as_step(isp_reference.inverse_camera, torch.float64),
        1e-5,
        {OURS: as_step(invert), EAGER: as_step(isp_reference.inverse_camera)},
    )


def module_cases(device: torch.device) -> Iterator[Case]:
    yield novel_view(device, 1920, 1080, backward=False)
    yield novel_view(device, 1920, 1080, backward=True)
    yield regularizer(device)
    yield inverse(device, 1920, 1080)
