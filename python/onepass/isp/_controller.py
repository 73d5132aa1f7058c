from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from onepass._native import ops


class Controller(nn.Module):
    """Predicts the exposure and colour values that one camera would choose for a view.

    The layers only own the weights, in the places where exporters look for them; `forward` is one
    fused operator.
    """

    def __init__(self, device: torch.device | str | None = None) -> None:
        super().__init__()
        self.cnn_encoder = nn.Sequential(
            nn.Conv2d(3, 16, 1, device=device),
            nn.MaxPool2d(3, 3),
            nn.ReLU(),
            nn.Conv2d(16, 32, 1, device=device),
            nn.ReLU(),
            nn.Conv2d(32, 64, 1, device=device),
            nn.AdaptiveAvgPool2d((5, 5)),
            nn.Flatten(),
        )
        self.mlp_trunk = nn.Sequential()
        for inputs in (1601, 128, 128):
            self.mlp_trunk.extend([nn.Linear(inputs, 128, device=device), nn.ReLU()])
        self.exposure_head = nn.Linear(128, 1, device=device)
        self.color_head = nn.Linear(128, 8, device=device)

    def forward(self, rgb: Tensor, prior_exposure: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """An image [H, W, C] gives a scalar and [8]; a batch [B, H, W, C] gives [B] and [B, 8]."""
        exposure, color, _ = ops.isp_controller.default(
            rgb, prior_exposure, layer_tensors([self]), None, 0
        )
        return (exposure, color) if rgb.dim() == 4 else (exposure.squeeze(0), color.squeeze(0))


def layer_tensors(controllers: Iterable[Any]) -> list[Tensor]:
    """Unlike parameters(), this follows parametrisations and replaced weights."""
    tensors: list[Tensor] = []
    for controller in controllers:
        conv1, _, _, conv2, _, conv3, _, _ = controller.cnn_encoder
        dense1, _, dense2, _, dense3, _ = controller.mlp_trunk
        heads = controller.exposure_head, controller.color_head
        for layer in (conv1, conv2, conv3, dense1, dense2, dense3, *heads):
            tensors += layer.weight, layer.bias
    return tensors


def predict_for_each(
    controllers: nn.ModuleList, images: Tensor, cameras: Tensor, prior: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Runs each image through its own camera's controller, without reading `cameras` back."""
    tensors = layer_tensors(controllers)
    exposure, color, _ = ops.isp_controller.default(images, prior, tensors, cameras, -1)
    return exposure, color
