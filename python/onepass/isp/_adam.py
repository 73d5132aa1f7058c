"""onepass's Adam, as the PPISP module's phases need it."""

from collections.abc import Callable
from typing import Any

import torch

from onepass import optim


class Adam(optim.Adam):
    _is_idle: Callable[[], bool] | None = None
    """While this holds, steps do nothing."""

    # Even with the zeros that `zero_grad` or DDP may leave on them.
    _leaves_frozen = True
    _rate_advice = "pass capturable=True to create_schedulers"
    _warm_up_advice = (
        "take one step of this phase, with each camera that the graph uses, before capture"
    )

    def state_dict(self) -> dict[str, Any]:
        """It has the settings that NVIDIA's PPISP saves, with numbers for rates."""
        saved = torch.optim.Adam.state_dict(self)
        for group in saved["param_groups"]:
            group["lr"] = float(group["lr"])
        return saved

    def _update(self) -> None:
        if not (self._is_idle and self._is_idle()):
            super()._update()
