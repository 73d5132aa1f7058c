"""The Gaussians, in the names and units of gsplat's strategies and of a 3DGS `.ply`."""

import math
from typing import Any

import torch
from scipy.spatial import KDTree
from torch import Tensor

from examples.splatting import torch_renderer
from examples.splatting.scene import Scene, View
from onepass.integrations.gsplat import rasterization
from onepass.splatting import Gaussians

SH_DEGREE = 3
_SH_CONSTANT = 0.5 / math.sqrt(math.pi)


def from_points(scene: Scene, colors: Tensor) -> dict[str, Tensor]:
    """A faint ball on each point, about as wide as the gap to its neighbours."""
    points, count = scene.points.cpu(), len(scene.points)
    distances = torch.tensor(KDTree(points).query(points, k=[2, 3, 4])[0])
    gaps = distances.square().mean(1).sqrt().clamp(min=1e-6 * scene.radius)
    values = {
        "means": points,
        "scales": gaps.log()[:, None].repeat(1, 3),
        "quats": torch.randn(count, 4),
        "opacities": torch.full((count,), 0.1).logit(),
        "sh0": (colors[:, None] - 0.5) / _SH_CONSTANT,
        "shN": torch.zeros(count, (SH_DEGREE + 1) ** 2 - 1, 3),
    }
    return {name: value.to(scene.points) for name, value in values.items()}


def learning_rates(scene: Scene) -> dict[str, float]:
    """Those of the 3DGS paper."""
    return {
        "means": 1.6e-4 * scene.radius,
        "scales": 5e-3,
        "quats": 1e-3,
        "opacities": 5e-2,
        "sh0": 2.5e-3,
        "shN": 2.5e-3 / 20,
    }


def render(gaussians: Gaussians, view: View, sh_degree: int) -> tuple[Tensor, dict[str, Any]]:
    """[H, W, 3] radiance, and what densifying needs to know of the projection."""
    pose, lens = view.world_to_camera, view.lens
    if not pose.is_cuda:
        return torch_renderer.rasterize(
            gaussians["means"],
            gaussians["quats"],
            *gaussians.activated(),
            lambda visible: gaussians.colors(pose, visible, sh_degree),
            pose,
            lens.matrix,
            *lens.size,
            lens.model,
        )
    images, _, info = rasterization(
        gaussians,
        pose[None],
        lens.matrix[None],
        *lens.size,
        sh_degree=sh_degree,
        camera_model=lens.model,
    )
    return images.squeeze(0), info  # the backward of images[0] would copy the gradient
