from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from onepass._arguments import check_constant, wrong_type


@dataclass
class PPISPConfig:
    """The settings of a `PPISP`. Names, order and defaults are those of NVIDIA's."""

    use_controller: bool = True
    controller_distillation: bool = True
    """Whether the controller trains alone, with the tables frozen and the image detached."""
    controller_activation_ratio: float = 0.8
    """The share of the steps after which the controller trains.

    At 1 or more it never does. At 0 it does from the start, even with no scheduler.
    """

    # The weights of the regulariser's terms.
    exposure_mean: float = 1.0
    vig_center: float = 0.02
    vig_channel: float = 0.1
    vig_non_pos: float = 0.01
    color_mean: float = 1.0
    crf_channel: float = 0.1

    # Adam, for the tables and for the controllers.
    ppisp_lr: float = 0.002
    ppisp_eps: float = 1e-15
    ppisp_betas: tuple[float, float] = (0.9, 0.999)
    controller_lr: float = 0.001
    controller_eps: float = 1e-15
    controller_betas: tuple[float, float] = (0.9, 0.999)

    # The tables' schedule. As in NVIDIA's, the first two have no effect.
    scheduler_type: str = "linear_exp"
    scheduler_base_lr: float = 0.002
    scheduler_warmup_steps: int = 500
    scheduler_start_factor: float = 0.01
    scheduler_decay_max_steps: int = 30000
    scheduler_final_factor: float = 0.01
    """What the rate is multiplied by in each `scheduler_decay_max_steps` after the warm-up."""

    @classmethod
    def for_fitted_start(cls, **changes: Any) -> "PPISPConfig":  # noqa: ANN401
        """For `fit_start` and a `LightMeter`: no controllers, and a freer lens and response.

        The usual weights keep a camera that starts at zero from going astray. They also keep it
        from a real lens's falloff, which levels off towards the corners.
        """
        loosened = {
            "vig_non_pos": 1e-4,
            "vig_center": 2e-3,
            "vig_channel": 1e-3,
            "crf_channel": 1e-3,
        }
        return cls(**{"use_controller": False, **loosened, **changes})

    def __setattr__(self, name: str, value: object) -> None:
        op = "isp.PPISPConfig"
        if name in _NUMBERS:
            check_constant(op, name, value)
        elif name in _PAIRS:
            if not isinstance(value, Sequence) or len(value) != 2:
                raise wrong_type(op, name, value, "two numbers")
            for position, beta in enumerate(value):
                check_constant(op, f"{name}[{position}]", beta)
        super().__setattr__(name, value)


_NUMBERS = {field.name for field in fields(PPISPConfig) if field.type in (float, int)}
_PAIRS = {field.name for field in fields(PPISPConfig) if isinstance(field.default, tuple)}

ConfigLike = PPISPConfig | Mapping[str, Any] | None


def as_config(config: ConfigLike) -> PPISPConfig:
    if isinstance(config, PPISPConfig):
        return config
    if config is not None and not isinstance(config, Mapping):
        raise wrong_type(
            "isp.PPISP", "config", config, "a PPISPConfig, a dict of its fields or None"
        )
    return PPISPConfig(**(config or {}))
