"""Known changes to photos, in formulas that owe nothing to onepass's camera model."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

GAMMA = 2.2


def falloff(pixel_coords: Tensor, size: tuple[int, int], corner: float) -> Tensor:
    """The cos⁴ law, for a lens that passes the share `corner` of the light to its corners."""
    half = pixel_coords.new_tensor(size) / 2
    squared_radius = (pixel_coords - half).square().sum(-1) / half.square().sum()
    return (squared_radius.mul(corner**-0.5 - 1) + 1).pow(-2)


def expose(light: Tensor, stops: float, red: float, blue: float) -> Tensor:
    """The bytes of a photo of linear light. `red` and `blue` are stops relative to green."""
    gains = (light.new_tensor([red, 0, blue]) + stops).exp2()
    return (255 * (light * gains).clamp(0, 1) ** (1 / GAMMA)).round().byte()
