from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from onepass._arguments import check_tensor
from onepass._native import ops
from onepass.isp._arguments import as_prior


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

    def mark_untrained(self) -> None:
        """Zeroes the heads' biases, which the first step of training moves.

        The record is then part of the weights, so it follows them through any checkpoint, copy or
        running average, and the kernels can read it without the host waiting for them.
        """
        for head in self.exposure_head, self.color_head:
            nn.init.zeros_(head.bias)

    @property
    def has_trained(self) -> bool:
        """On a GPU, this waits for it."""
        return bool(self.exposure_head.bias.any() | self.color_head.bias.any())

    def forward(
        self, rgb: Tensor, prior_exposure: float | Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """An image [H, W, C] gives a scalar and [8]; a batch [B, H, W, C] gives [B] and [B, 8]."""
        op = "isp.PPISP's controller"
        check_tensor(op, "rgb", rgb)
        prior = as_prior(op, "prior_exposure", prior_exposure, rgb)
        exposure, color, _ = ops.isp_controller.default(rgb, prior, layer_tensors([self]), None, 0)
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
