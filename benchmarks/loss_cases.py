"""The photometric loss, and all that follows the render in a step of Gaussian splatting."""

import copy
from collections.abc import Callable, Iterator
from functools import cache, partial

import torch
from torch import Tensor

from benchmarks import peers
from benchmarks.harness import COMPILED, EAGER, OURS, Case, Step
from benchmarks.module_cases import REGULARIZER_WEIGHTS, trained_module
from onepass.isp import PPISP, PPISPConfig, photometric_loss
from tests.isp import reference as isp_reference

FRAME = 7


def render_and_photo(device: torch.device, width: int, height: int) -> list[Tensor]:
    render = torch.empty(1, height, width, 3, device=device).uniform_(0.1, 0.6)
    photo = render + 0.2 * torch.rand_like(render) - 0.1
    return [render.requires_grad_(), photo]


def photometric(
    device: torch.device, width: int, height: int, *, is_masked_bytes: bool = False
) -> Case:
    def make_inputs() -> list[Tensor | None]:
        render, photo = render_and_photo(device, width, height)
        if is_masked_bytes:
            return [render, (255 * photo).byte(), torch.rand_like(photo[..., 0]) > 0.1]
        return [render, photo, None]

    def as_step(function: Callable[..., Tensor]) -> Step:
        def step(render: Tensor, photo: Tensor, mask: Tensor | None) -> list[Tensor]:
            loss = function(render, photo, mask=mask)
            return [loss.detach(), *torch.autograd.grad(loss, render)]

        return step

    functions: peers.Peers = {OURS: photometric_loss}
    if not is_masked_bytes:
        functions |= peers.PHOTOMETRIC if device.type == "cuda" else {}
        functions[EAGER] = isp_reference.photometric_loss
        functions[COMPILED] = torch.compile(isp_reference.photometric_loss, dynamic=False)
    plain = as_step(isp_reference.photometric_loss)
    return Case(
        f"photometric loss {width}x{height}{', uint8 and mask' if is_masked_bytes else ''}",
        width * height * 12,
        2 + 4 / 12 if is_masked_bytes else 3,
        make_inputs,
        lambda render, *others: plain(render.double(), *others),
        2e-2,  # cuDNN's convolutions default to TF32
        {name: as_step(function) for name, function in functions.items()},
    )


class PostRender:
    """The camera model, the loss, the regulariser, backward, both optimisers and the schedule."""

    def __init__(
        self, kind: type[PPISP], device: torch.device, distils: bool, **schedule: bool
    ) -> None:
        config = PPISPConfig(controller_activation_ratio=0 if distils else 0.8)
        self.module = kind.from_state_dict(trained_module(device).state_dict(), config).to(device)
        self.optimizers = self.module.create_optimizers()
        (self.scheduler,) = self.module.create_schedulers(self.optimizers, 10**9, **schedule)

    def __call__(self, render: Tensor, photo: Tensor, frame: int | Tensor = FRAME) -> list[Tensor]:
        """Returns the loss, and the render's gradient if it gets one."""
        module = self.module
        render.grad = None
        if isinstance(module, PPISP):
            loss = module.loss(render, photo, camera_idx=0, frame_idx=frame)
        else:
            out = module(render[0], camera_idx=0, frame_idx=frame)[None]
            loss = peers.with_fused_ssim(out, photo) + module.get_regularization_loss()
        loss.backward()
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()
        self.scheduler.step()
        return [tensor for tensor in (loss.detach(), render.grad) if tensor is not None]


def post_render_modules(device: torch.device) -> dict[str, type[PPISP]]:
    return peers.modules(device) if peers.PHOTOMETRIC else {OURS: PPISP}


def post_render(device: torch.device, width: int, height: int, *, distils: bool) -> Case:
    def reference(render: Tensor, photo: Tensor) -> list[Tensor]:
        module, rgb = copy.deepcopy(trained_module(device)).double(), render.double()
        tables: list[Tensor] = list(module.parameters(recurse=False))
        penalty, frame = isp_reference.regularizer(tables, REGULARIZER_WEIGHTS), FRAME
        if distils:
            weights = list(module.controllers.parameters())
            exposure, color = isp_reference.controller(rgb[0], rgb.new_zeros(1), weights)
            tables[0], tables[2], frame = exposure[None], color[None], 0
        out = isp_reference.camera(rgb[0], *tables, camera_idx=0, frame_idx=frame)
        loss = isp_reference.photometric_loss(out[None], photo) + penalty
        return [loss.detach(), *(() if distils else torch.autograd.grad(loss, rgb))]

    def as_step(kind: type[PPISP]) -> Step:
        step = cache(partial(PostRender, kind, device, distils))
        return lambda *inputs: step()(*inputs)

    return Case(
        f"post-render step {width}x{height}{', controller phase' if distils else ''}",
        width * height * 12,
        3,
        partial(render_and_photo, device, width, height),
        reference,
        2e-2,  # L1's slope flips wherever rounding changes a difference's sign
        {name: as_step(kind) for name, kind in post_render_modules(device).items()},
    )


def loss_cases(device: torch.device) -> Iterator[Case]:
    yield photometric(device, 1920, 1080)
    if device.type == "cuda":
        yield photometric(device, 1920, 1080, is_masked_bytes=True)
        yield photometric(device, 3840, 2160)
    for distils in (False, True):
        yield post_render(device, 1920, 1080, distils=distils)
