"""One camera's page of the report. Every curve comes from the kernels that training uses."""

from collections.abc import Sequence

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from onepass.isp._apply import apply
from onepass.isp._module import LINEAR_RESPONSE

_CHANNELS = {"red": "#d1372e", "green": "#2a9142", "blue": "#2b63c9"}
_NO_FRAMES = torch.zeros(0), torch.zeros(0, 8)


def _shortened(text: str, length: int) -> str:
    text = "".join(letter if letter.isprintable() else " " for letter in text)
    return text if len(text) <= length else "…" + text[1 - length :]


def _through_camera(
    rgb: Tensor, vignetting: Tensor, crf: Tensor, positions: Tensor | None = None
) -> Tensor:
    """`positions` are relative to the centre, in units of the sensor's longer side."""
    coords = torch.zeros_like(rgb[..., :2]) if positions is None else positions + 0.5
    tables = _NO_FRAMES[0], vignetting, _NO_FRAMES[1], crf
    return apply(rgb, *tables, camera_idx=0, pixel_coords=coords, resolution=(1, 1))


def _falloff(vignetting: Tensor, positions: Tensor) -> Tensor:
    white = torch.ones(*positions.shape[:-1], 3)
    return _through_camera(white, vignetting, torch.tensor([[LINEAR_RESPONSE] * 3]), positions)


def _recoloured(colours: Tensor, color: Tensor) -> Tensor:
    """[frames, colours, 3]"""
    frames = len(color)
    tables = torch.zeros(frames), torch.zeros(0, 3, 5), color, torch.zeros(0, 3, 4)
    return apply(colours.expand(frames, 1, -1, 3), *tables, frame_idx=torch.arange(frames))[:, 0]


def _over_frames(axes: Axes, names: Sequence[str], title: str, lines: dict[str, Tensor]) -> None:
    axes.set(title=title, xlabel="frame", ylabel="stops")
    axes.axhline(0, color="0.6", linewidth=0.8)
    for label, values in lines.items():
        colour = _CHANNELS.get(label.split()[0], "0.15")
        marker = "o" if len(names) <= 100 else ""
        axes.plot(values, color=colour, label=label, marker=marker, markersize=3, linewidth=1)
    low, high = axes.get_ylim()
    axes.set_ylim(min(low, -0.02), max(high, 0.02))  # or rounding noise would fill the plot
    ticks = MaxNLocator(7, integer=True).tick_values(0, max(len(names) - 1, 1))
    places = [int(tick) for tick in ticks if 0 <= tick < len(names)]
    axes.set_xticks(places, [_shortened(names[place], 16) for place in places], parse_math=False)
    if not names:
        axes.text(0.5, 0.7, "This camera took no frames", ha="center", transform=axes.transAxes)


def _channel_curves(axes: Axes, x: Tensor, curves: Tensor) -> None:
    styles = "-", "--", "-."  # so that equal channels all show
    for (name, colour), style, curve in zip(_CHANNELS.items(), styles, curves.T, strict=True):
        axes.plot(x, curve, style, color=colour, label=name)
    axes.legend(frameon=False)


def _draw_white_balance(axes: Axes, names: Sequence[str], color: Tensor) -> None:
    red, green, blue = _recoloured(torch.ones(1, 3), color)[:, 0].log2().T
    lines = {"red over green": red - green, "blue over green": blue - green}
    _over_frames(axes, names, "Colour drift of grey", lines)
    axes.legend(frameon=False, ncols=2, loc="lower right", bbox_to_anchor=(1, 0.98))


def _draw_chromaticities(axes: Axes, color: Tensor) -> None:
    sources = torch.cat([torch.eye(3), torch.full((1, 3), 1 / 3)])
    moved = _recoloured(sources, color)
    # The usual triangle: blue at the left, red at the right and green at the top.
    corners = torch.tensor([[1.0, 0.0], [0.5, 0.75**0.5], [0.0, 0.0]])
    axes.fill(*corners.T, facecolor="0.96", edgecolor="0.6", linewidth=0.8)
    for point, colour in enumerate([*_CHANNELS.values(), "0.35"]):
        x, y = (moved[:, point] @ corners).T
        axes.scatter(x, y, s=9, color=colour, alpha=0.6, linewidths=0)
    axes.scatter(*(sources @ corners).T, marker="+", color="black", linewidths=0.8)
    axes.set(title="Where each frame moves the primaries and grey", aspect="equal")
    axes.set_axis_off()


def _draw_falloff(axes: Axes, vignetting: Tensor) -> None:
    radius = torch.linspace(0, 0.5**0.5, 200)
    centred = torch.cat([torch.zeros(1, 3, 2), vignetting[..., 2:]], dim=-1)
    _channel_curves(axes, radius, _falloff(centred, torch.stack([radius, 0 * radius], dim=-1)))
    axes.axvline(13**0.5 / 6, color="0.6", linewidth=0.8)
    axes.text(
        13**0.5 / 6 - 0.008, 0.03, "corner of a 3:2 photo", rotation=90, ha="right", color="0.4"
    )
    axes.set(title="Vignetting", xlabel="distance from the lens's centre, in longer sides")
    axes.set(ylabel="share of the light", xlim=(0, 0.5**0.5), ylim=(0, 1.05))


def _draw_flat_field(axes: Axes, vignetting: Tensor) -> None:
    side = torch.linspace(-0.5, 0.5, 200)
    field = _falloff(vignetting, torch.stack(torch.meshgrid(side, side, indexing="xy"), dim=-1))
    axes.imshow((field.nan_to_num() ** (1 / 2.2)).numpy(), extent=(-0.5, 0.5, 0.5, -0.5))
    axes.scatter(
        vignetting[0, :, 0], vignetting[0, :, 1], marker="+", s=70, color=list(_CHANNELS.values())
    )
    axes.set(title="A white wall, and each channel's centre", xlim=(-0.5, 0.5), ylim=(0.5, -0.5))
    axes.set(xlabel="x, in longer sides", ylabel="y")


def _draw_response(axes: Axes, crf: Tensor) -> None:
    ramp = torch.linspace(0, 1, 400) ** 2  # denser where the curve is steepest
    axes.plot((0, 1), (0, 1), color="0.75", linewidth=0.8)
    _channel_curves(
        axes, ramp, _through_camera(ramp[:, None].expand(-1, 3), torch.zeros(1, 3, 5), crf)
    )
    axes.set(title="Response", xlabel="light", ylabel="pixel value", xlim=(0, 1), ylim=(0, 1))


def draw_page(
    title: str,
    names: Sequence[str],
    exposure: Tensor,
    vignetting: Tensor,
    color: Tensor,
    crf: Tensor,
) -> Figure:
    """The tables hold this camera's row, and its frames' rows in the order to draw."""
    page = Figure(figsize=(14, 10), layout="constrained")
    frames = f"{len(names)} frame{'' if len(names) == 1 else 's'}"
    page.suptitle(f"{_shortened(title, 90)}: {frames}", fontsize=16, parse_math=False)
    grid = page.add_gridspec(3, 3, height_ratios=(1, 1, 1.6))
    _over_frames(page.add_subplot(grid[0, :2]), names, "Exposure", {"exposure": exposure})
    _draw_white_balance(page.add_subplot(grid[1, :2]), names, color)
    _draw_chromaticities(page.add_subplot(grid[:2, 2]), color)
    _draw_falloff(page.add_subplot(grid[2, 0]), vignetting)
    _draw_flat_field(page.add_subplot(grid[2, 1]), vignetting)
    _draw_response(page.add_subplot(grid[2, 2]), crf)
    return page
