"""The camera's formulas in plain torch, for the modules that share them.

In float64 they are the tests' reference; in float32, what benchmarks compare against. They share
no derivation with the kernels: the homography comes from a linear solve, gradients from autograd.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

# Blue, red, green and neutral: the chromaticity, then (p, q, r) of the offset's matrix.
_COLOUR_POINTS = (
    (0.0, 0.0, 0.0480542, -0.0043631, 0.0481283),
    (1.0, 0.0, 0.0580570, -0.0179872, 0.0431061),
    (0.0, 1.0, 0.0433336, -0.0180537, 0.0580500),
    (1 / 3, 1 / 3, 0.0128369, -0.0034654, 0.0128158),
)


def _homography(color: Tensor) -> Tensor:
    x, y, p, q, r = color.new_tensor(_COLOUR_POINTS).unbind(1)
    first, second = color.view(4, 2).unbind(1)
    u, v = x + p * first + q * second, y + q * first + r * second
    one, zero = torch.ones_like(x), torch.zeros_like(x)
    rows_u = torch.stack([x, y, one, zero, zero, zero, -u * x, -u * y], dim=1)
    rows_v = torch.stack([zero, zero, zero, x, y, one, -v * x, -v * y], dim=1)
    entries = torch.linalg.solve_ex(torch.cat([rows_u, rows_v]), torch.cat([u, v]))[0]
    return torch.cat([entries, one[:1]]).view(3, 3)


def _falloff(vignetting: Tensor, coords: Tensor, resolution: Sequence[int]) -> Tensor:
    width, height = resolution
    centre_x, centre_y, alpha1, alpha2, alpha3 = vignetting.unbind(1)
    dx = (coords[..., :1] - width / 2) / max(width, height) - centre_x
    dy = (coords[..., 1:] - height / 2) / max(width, height) - centre_y
    radius2 = dx * dx + dy * dy
    falloff = 1 + radius2 * (alpha1 + radius2 * (alpha2 + radius2 * alpha3))
    return falloff.clamp(0, 1)


def _recolour(rgb: Tensor, color: Tensor) -> Tensor:
    intensity = rgb.sum(-1, keepdim=True)
    mapped = torch.cat([rgb[..., :2], intensity], dim=-1) @ _homography(color).T
    red, green, total = (mapped * (intensity / (mapped[..., 2:] + 1e-5))).unbind(-1)
    return torch.stack([red, green, total - red - green], dim=-1)


def _curve(crf: Tensor) -> tuple[Tensor, ...]:
    toe, shoulder = (0.3 + functional.softplus(crf[:, :2])).unbind(1)
    gamma = 0.1 + functional.softplus(crf[:, 2])
    centre = crf[:, 3].sigmoid()
    return toe, shoulder, gamma, centre, shoulder * centre / torch.lerp(toe, shoulder, centre)


def _respond(rgb: Tensor, crf: Tensor) -> Tensor:
    toe, shoulder, gamma, centre, height = _curve(crf)
    is_inside = (rgb > 0) & (rgb < 1)
    value = torch.where(is_inside, rgb, 0.5)
    on_toe = value <= centre
    base = torch.where(on_toe, value / centre, (1 - value) / (1 - centre))
    power = torch.where(base > 1e-6, base, base.detach()) ** torch.where(on_toe, toe, shoulder)
    curve = torch.where(on_toe, height * power, 1 - (1 - height) * power)
    return torch.where(is_inside, curve**gamma, rgb.detach().clamp(0, 1))


def pixel_centres(height: int, width: int, like: Tensor) -> Tensor:
    columns = torch.arange(width, dtype=like.dtype, device=like.device)
    rows = torch.arange(height, dtype=like.dtype, device=like.device)
    return torch.stack(torch.meshgrid(columns, rows, indexing="xy"), dim=-1) + 0.5


def camera(
    rgb: Tensor,
    exposure: Tensor,
    vignetting: Tensor,
    color: Tensor,
    crf: Tensor,
    *,
    camera_idx: int | None = None,
    frame_idx: int | None = None,
    pixel_coords: Tensor | None = None,
    resolution: Sequence[int] | None = None,
) -> Tensor:
    """`onepass.isp.apply` for three channels and one pair of indices."""
    if frame_idx is not None:
        rgb = rgb * exposure[frame_idx].exp2()
    if camera_idx is not None:
        if pixel_coords is None:
            pixel_coords = pixel_centres(rgb.shape[-3], rgb.shape[-2], rgb)
        resolution = resolution or (rgb.shape[-2], rgb.shape[-3])
        rgb = rgb * _falloff(vignetting[camera_idx], pixel_coords, resolution)
    if frame_idx is not None:
        rgb = _recolour(rgb, color[frame_idx])
    if camera_idx is not None:
        rgb = _respond(rgb, crf[camera_idx])
    return rgb


def inverse_camera(
    photo: Tensor, *tables: Tensor, camera_idx: int | None = None, frame_idx: int | None = None
) -> Tensor:
    """`onepass.isp.invert` for one image of three channels."""
    exposure, vignetting, color, crf = tables
    rgb = photo
    if camera_idx is not None:
        toe, shoulder, gamma, centre, height = _curve(crf[camera_idx])
        is_inside = (photo > 0) & (photo < 1)
        curve = torch.where(is_inside, photo, 0.5) ** (1 / gamma)
        on_toe = centre * (curve / height) ** (1 / toe)
        on_shoulder = 1 - (1 - centre) * ((1 - curve) / (1 - height)) ** (1 / shoulder)
        rgb = torch.where(curve <= height, on_toe, on_shoulder)
        rgb = torch.where(is_inside, rgb, photo.detach().clamp(0, 1))
    if frame_idx is not None:
        mapped = torch.cat([rgb[..., :2], rgb.sum(-1, keepdim=True)], dim=-1)
        unmapped = mapped @ _homography(color[frame_idx]).inverse().T
        # Finds by iteration the scale that the colour stage applied.
        scale = unmapped[..., 2:] / mapped[..., 2:]
        for _ in range(8):
            scale = unmapped[..., 2:] / (mapped[..., 2:] + 1e-5 * scale)
        red, green, total = (unmapped / scale).unbind(-1)
        rgb = torch.stack([red, green, total - red - green], dim=-1) / exposure[frame_idx].exp2()
    if camera_idx is not None:
        rows, columns = photo.shape[:2]
        rgb = rgb / _falloff(
            vignetting[camera_idx], pixel_centres(rows, columns, photo), (columns, rows)
        )
    return rgb


def regularizer(tables: Sequence[Tensor], weights: Sequence[float]) -> Tensor:
    """`PPISP.get_regularization_loss`, with the weights in the order of `PPISPConfig`."""

    def huber(values: Tensor, width: float) -> Tensor:
        return functional.smooth_l1_loss(values, torch.zeros_like(values), beta=width)

    exposure, vignetting, color, crf = tables
    _, _, p, q, r = color.new_tensor(_COLOUR_POINTS).unbind(1)
    first, second = color.mean(0).view(4, 2).unbind(1)
    terms = (
        huber(exposure.mean(), 0.1),
        vignetting[..., :2].square().sum(-1).mean(),
        vignetting.var(1, correction=0).mean(),
        vignetting[..., 2:].relu().mean(),
        huber(torch.cat([p * first + q * second, q * first + r * second]), 0.005),
        crf.var(1, correction=0).mean(),
    )
    return torch.stack(terms) @ color.new_tensor(weights)


def seen_by_controller(rgb: Tensor, mask: Tensor | None) -> Tensor:
    """In `PPISP.loss`, what a mask leaves out has the mean colour of the rest of its image."""
    if mask is None:
        return rgb
    kept = mask[..., None].expand_as(rgb)
    total, count = (x.sum((-3, -2), keepdim=True) for x in (rgb.where(kept, 0), kept))
    return rgb.where(kept, total / count.clamp(min=1))


def controller(image: Tensor, prior: Tensor, parameters: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """A controller's exposure and colour for one image, layer by layer."""
    conv1, conv2, conv3, *trunk, exposure_head, color_head = zip(
        parameters[::2], parameters[1::2], strict=True
    )
    maps = functional.conv2d(image[..., :3].permute(2, 0, 1).detach(), *conv1)
    maps = functional.conv2d(functional.max_pool2d(maps, 3).relu(), *conv2).relu()
    features = functional.adaptive_avg_pool2d(functional.conv2d(maps, *conv3), (5, 5))
    hidden = torch.cat([features.flatten(), prior.reshape(1)])
    for layer in trunk:
        hidden = functional.linear(hidden, *layer).relu()
    return functional.linear(hidden, *exposure_head)[0], functional.linear(hidden, *color_head)


def _masked_pair(pred: Tensor, target: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    target = target.to(pred.dtype) / 255 if target.dtype == torch.uint8 else target.to(pred.dtype)
    if mask is not None:
        pred, target = pred.where(mask[..., None], 0), target.where(mask[..., None], 0)
    return pred, target.expand_as(pred)


def ssim(
    pred: Tensor, target: Tensor, *, mask: Tensor | None = None, padding: str = "valid"
) -> Tensor:
    x, y = (
        image.reshape(-1, *pred.shape[-3:]).permute(0, 3, 1, 2)
        for image in _masked_pair(pred, target, mask)
    )
    offsets = torch.arange(-5, 6, dtype=pred.dtype, device=pred.device)
    weights = (-offsets.square() / (2 * 1.5**2)).softmax(0).expand(3, 1, 1, 11)

    def blur(image: Tensor) -> Tensor:
        across = functional.conv2d(image, weights, padding=padding, groups=3)
        return functional.conv2d(across, weights.mT, padding=padding, groups=3)

    mean, counts = blur, None
    if mask is not None:
        # A window counts if its centre is kept, and averages over its kept pixels and the padding.
        kept = mask.expand(pred.shape[:-1]).reshape(-1, 1, *x.shape[2:]).expand_as(x)
        counts = kept if padding == "same" else kept[..., 5:-5, 5:-5]
        share = (1 - blur((~kept).to(x.dtype))).where(counts, 1)

        def mean(image: Tensor) -> Tensor:
            return blur(image) / share

    mean_x, mean_y = mean(x), mean(y)
    product, squares = mean_x * mean_y, mean_x.square() + mean_y.square()
    covariance, variances = mean(x * y) - product, mean(x * x) + mean(y * y) - squares
    c1, c2 = 0.01**2, 0.03**2
    scores = (2 * product + c1) * (2 * covariance + c2) / ((squares + c1) * (variances + c2))
    if counts is None:
        return scores.mean()
    return 1 - ((1 - scores) * counts).sum() / counts.sum().clamp(min=1)


def photometric_loss(
    pred: Tensor,
    target: Tensor,
    *,
    ssim_weight: float = 0.2,
    mask: Tensor | None = None,
    padding: str = "valid",
) -> Tensor:
    errors = torch.sub(*_masked_pair(pred, target, mask)).abs()
    l1 = errors.mean() if mask is None else errors[mask.expand(pred.shape[:-1])].mean()
    similarity = ssim(pred, target, mask=mask, padding=padding)
    return (1 - ssim_weight) * l1 + ssim_weight * (1 - similarity)
