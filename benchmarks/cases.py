"""The work that is measured."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

import onepass
from benchmarks import optimizers, peers
from benchmarks.harness import COMPILED, EAGER, OURS, Case, Step
from benchmarks.loss_cases import loss_cases
from benchmarks.module_cases import module_cases
from tests.isp import reference as isp_reference
from tests.losses import reference as loss_reference

F32, BF16 = torch.float32, torch.bfloat16


def _short(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _steps(
    as_step: Callable[[Callable[..., Any]], Step], functions: peers.Peers
) -> dict[str, Step]:
    return {name: as_step(function) for name, function in functions.items()}


def camera(
    device: torch.device,
    width: int,
    height: int,
    dtype: torch.dtype = F32,
    layout: Literal["RGB", "RGB of RGBD, with coordinates"] = "RGB",
) -> Case:
    is_packed = layout == "RGB"

    def make_inputs() -> list[Tensor | None]:
        image = torch.empty(height, width, 3 if is_packed else 4, device=device)
        rgb = image.uniform_(0.1, 0.6).to(dtype)[..., :3]
        shapes = (100,), (2, 3, 5), (100, 8), (2, 3, 4)
        tables = [0.2 * torch.randn(shape, device=device) for shape in shapes]
        tables[1][..., 2] -= 0.6
        coords = None if is_packed else isp_reference.pixel_centres(height, width, image)
        upstream = torch.rand(height, width, 3, device=device).to(dtype)
        return [upstream, coords, *(tensor.requires_grad_() for tensor in (rgb, *tables))]

    def as_step(apply: Callable[..., Tensor]) -> Step:
        def step(upstream: Tensor, coords: Tensor | None, *leaves: Tensor) -> list[Tensor]:
            out = apply(*leaves, pixel_coords=coords, camera_idx=1, frame_idx=7)
            return [out.detach(), *torch.autograd.grad(out, leaves, upstream)]

        return step

    def reference(*inputs: Tensor | None) -> Sequence[Tensor]:
        return as_step(isp_reference.camera)(*(x if x is None else x.double() for x in inputs))

    functions: peers.Peers = {OURS: onepass.isp.apply}
    if dtype == F32 and device.type == "cuda":
        functions |= peers.CAMERA
    if dtype == F32 and is_packed:
        functions[EAGER] = isp_reference.camera
        functions[COMPILED] = torch.compile(isp_reference.camera, dynamic=False)
    return Case(
        f"camera {width}x{height} {_short(dtype)} {layout}",
        width * height * 3 * dtype.itemsize,
        # The slice and its coordinates are 24 bytes a pixel to read, not 12.
        5 if is_packed else 7,
        make_inputs,
        reference,
        2e-3 if dtype == F32 else 5e-3,
        _steps(as_step, functions),
    )


def cross_entropy(
    device: torch.device,
    tokens: int,
    classes: int,
    dtype: torch.dtype = BF16,
    *,
    backward: bool = True,
    **options: float | Tensor,
) -> Case:
    def make_inputs() -> list[Tensor]:
        logits = torch.randn(tokens, classes, device=device, dtype=dtype).requires_grad_(backward)
        return [logits, torch.randint(classes, (tokens,), device=device)]

    def as_step(function: Callable[..., Tensor]) -> Step:
        def step(logits: Tensor, target: Tensor) -> list[Tensor]:
            loss = function(logits, target, **options)
            return [loss.detach(), *(torch.autograd.grad(loss, logits) if backward else ())]

        return step

    functions: peers.Peers = {OURS: onepass.losses.cross_entropy}
    if not options:
        functions |= peers.CROSS_ENTROPY if device.type == "cuda" else {}
        functions[EAGER] = loss_reference.cross_entropy
        if dtype != F32:
            functions[f"{EAGER}, no upcast"] = torch.nn.functional.cross_entropy
        functions[COMPILED] = torch.compile(loss_reference.cross_entropy, dynamic=False)
    details = [_short(dtype), *options, *([] if backward else ["forward"])]
    return Case(
        f"cross-entropy {tokens}x{classes} {' '.join(details)}",
        tokens * classes * dtype.itemsize,
        3 if backward else 1,
        make_inputs,
        as_step(loss_reference.cross_entropy),
        1e-4 if dtype == F32 else 1e-2,
        _steps(as_step, functions),
    )


def llama_sizes(layers: int = 16, vocabulary: int = 128_256, hidden: int = 2048) -> list[int]:
    """The sizes of a Llama's parameters. The defaults give Llama-3.2-1B's 146."""
    attention = [hidden * hidden, hidden * hidden // 4, hidden * hidden // 4, hidden * hidden]
    layer = [*attention, *[4 * hidden * hidden] * 3, hidden, hidden]
    return [vocabulary * hidden, *layer * layers, hidden]


def _list_case(
    work: str, device: torch.device, sizes: Sequence[int], dtype: torch.dtype
) -> Callable[..., Case]:
    return partial(
        Case,
        name=f"{work} {len(sizes)} tensors {sum(sizes) / 1e6:,.0f}M {_short(dtype)}",
        pass_bytes=sum(sizes) * dtype.itemsize,
        make_inputs=lambda: [[torch.randn(size, device=device, dtype=dtype) for size in sizes]],
    )


def norm(device: torch.device, sizes: Sequence[int], dtype: torch.dtype) -> Case:
    def by_dot_products(tensors: Sequence[Tensor]) -> Tensor:
        return torch.stack([tensor @ tensor for tensor in tensors]).sum().sqrt()

    functions: peers.Peers = {
        OURS: onepass.multi_tensor.l2_norm,
        EAGER: lambda tensors: torch.stack(torch._foreach_norm(tensors)).norm(),
    }
    functions |= peers.NORM if device.type == "cuda" else {"torch.dot": by_dot_products}
    return _list_case("norm", device, sizes, dtype)(
        floor_passes=1,
        reference=lambda tensors: [torch.stack([t.double().norm() for t in tensors]).norm()],
        # Wide enough for torch, which sums long runs in float32 and rounds to the tensors' dtype.
        tolerance=1e-2,
        contenders=_steps(lambda function: lambda tensors: [function(tensors)], functions),
    )


def scale(device: torch.device, sizes: Sequence[int], dtype: torch.dtype) -> Case:
    factor = 1 + 2**-6  # changes every bfloat16, yet repeats do not overflow

    def as_step(function: Callable[..., object]) -> Step:
        def step(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
            function(tensors, factor)
            return tensors

        return step

    functions: peers.Peers = {OURS: onepass.multi_tensor.scale_, EAGER: torch._foreach_mul_}
    functions |= peers.SCALE if device.type == "cuda" else {}
    return _list_case("scale", device, sizes, dtype)(
        floor_passes=2,
        reference=lambda tensors: [tensor * factor for tensor in tensors],
        tolerance=0,
        contenders=_steps(as_step, functions),
    )


def clipped_adamw(device: torch.device, sizes: Sequence[int], dtype: torch.dtype) -> Case:
    def as_step(make: optimizers.Maker) -> Step:
        def step(weights: list[Tensor], made: list[optimizers.ClippedStep]) -> list[Tensor]:
            if not made:
                made.append(make(weights))
            return made[0]()

        return step

    makers = optimizers.makers(dtype)
    return _list_case("clip + AdamW", device, sizes, dtype)(
        floor_passes=8,
        make_inputs=lambda: [optimizers.weights_with_gradients(sizes, device, dtype), []],
        reference=lambda weights, _: optimizers.first_step(weights),
        # Wide enough for torch's norm.
        tolerance=2e-2,
        contenders={name: as_step(make) for name, make in makers.items()},
    )


def all_cases(device: torch.device) -> Iterator[Case]:
    yield from module_cases(device)
    yield from loss_cases(device)
    if device.type == "cuda":
        yield camera(device, 3840, 2160)
        yield camera(device, 1920, 1080)
        yield camera(device, 3840, 2160, BF16)
        yield camera(device, 3840, 2160, layout="RGB of RGBD, with coordinates")
        for classes in (128_256, 32_000, 50_257, 262_144):
            yield cross_entropy(device, 8192, classes)
        yield cross_entropy(device, 8192, 128_256, backward=False)
        weight = 0.5 + torch.rand(128_256, device=device)
        yield cross_entropy(
            device, 8192, 128_256, label_smoothing=0.1, z_loss=1e-4, logit_scale=2.0
        )
        yield cross_entropy(device, 8192, 128_256, softcap=30.0)
        yield cross_entropy(device, 8192, 128_256, weight=weight, label_smoothing=0.1)
        sizes = llama_sizes()
    else:
        yield camera(device, 1920, 1080)
        for dtype in (BF16, F32):
            yield cross_entropy(device, 2048, 32_000, dtype)
        sizes = llama_sizes(vocabulary=32_000, hidden=1024)
    for case in (norm, scale, clipped_adamw):
        for dtype in (F32, BF16):
            yield case(device, sizes, dtype)
