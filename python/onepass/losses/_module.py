from typing import Any

from torch import Tensor, nn


class LossModule(nn.Module):
    """Holds a loss's options as attributes. As in torch, `weight` is a buffer."""

    weight: Tensor | None

    def __init__(self, weight: Tensor | None, **options: object) -> None:
        super().__init__()
        self.register_buffer("weight", weight)
        self._option_names = ("weight", *options)
        for name, value in options.items():
            setattr(self, name, value)

    def _options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._option_names}
