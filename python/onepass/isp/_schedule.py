"""The tables' learning rate: a linear warm-up, then an exponential decay.

A schedule also knows the *handover*, the step at which the controllers start to train. It keeps
`has_reached_handover` up to date for torch.compile, which would compile again for each value of the
step count.
"""

from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ExponentialLR, LinearLR, LRScheduler, SequentialLR

from onepass._torch_private import LAST_RATES_KEY, SCHEDULERS_KEY
from onepass.isp._config import PPISPConfig
from onepass.optim._step import is_captured


class HostSchedule(SequentialLR):
    def __init__(self, optimizer: Optimizer, config: PPISPConfig, handover: int) -> None:
        warm_up = LinearLR(
            optimizer, config.scheduler_start_factor, total_iters=config.scheduler_warmup_steps
        )
        decay = ExponentialLR(
            optimizer, config.scheduler_final_factor ** (1 / config.scheduler_decay_max_steps)
        )
        super().__init__(optimizer, [warm_up, decay], [config.scheduler_warmup_steps])
        self._handover = handover
        self.has_reached_handover = handover <= self.last_epoch

    def step(self) -> None:  # type: ignore[override]
        super().step()
        self.has_reached_handover = self._handover <= self.last_epoch

    def state_dict(self) -> dict[str, Any]:
        """It has the keys of NVIDIA's. The handover belongs to the run that loads it."""
        state = super().state_dict()
        del state["_handover"], state["has_reached_handover"]
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self.has_reached_handover = self._handover <= self.last_epoch


class DeviceSchedule(LRScheduler):
    """The same rates and saved state, but `step` runs on the device, where a graph can replay it.

    The rate is the lower of a rising line and a falling curve, which cross where the warm-up ends.
    Those two and the step count advance together, by one multiplication and addition.
    """

    _handover = 0  # for a pickle that has none

    def __init__(self, optimizer: Optimizer, config: PPISPConfig, handover: int) -> None:
        if config.scheduler_warmup_steps < 1 or config.scheduler_final_factor > 1:
            raise ValueError(
                f"scheduler_warmup_steps is {config.scheduler_warmup_steps} and "
                f"scheduler_final_factor {config.scheduler_final_factor}, but a capturable "
                "schedule needs at least 1 and at most 1"
            )
        self.optimizer, self._handover = optimizer, handover
        groups = optimizer.param_groups
        state = HostSchedule(optimizer, config, handover).state_dict()
        # The count, the line and the curve for each group, then their factors and their increments.
        self._recurrence = groups[0]["params"][0].new_empty(3, 3, len(groups), dtype=torch.float64)
        self._rates = self._recurrence.new_empty(len(groups), dtype=torch.float32)
        self._was_captured = False
        self.load_state_dict(state)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._make_views()  # pickle gives each view a storage of its own

    def _make_views(self) -> None:
        self._values, self._factors, self._increments = self._recurrence
        _, self._line, self._curve = self._values
        for group, rate in zip(self.optimizer.param_groups, self._rates, strict=True):
            group["lr"] = rate

    @property
    def last_epoch(self) -> int:  # type: ignore[override]
        """Only the device knows how often a graph has run, so after a capture this waits for it."""
        if self._was_captured and not is_captured(self._rates.device):
            self._set_steps(int(self._values[0, 0]))
        return self._known_steps

    @property
    def has_reached_handover(self) -> bool:
        return self._handover <= self.last_epoch if self._was_captured else self._is_handed_over

    def _set_steps(self, steps: int) -> None:
        self._known_steps, self._is_handed_over = steps, self._handover <= steps

    def step(self) -> None:  # type: ignore[override]
        torch.addcmul(self._increments, self._values, self._factors, out=self._values)
        torch.minimum(self._line, self._curve, out=self._rates)
        if is_captured(self._rates.device):
            self._was_captured = True
        else:
            self._set_steps(self._known_steps + 1)

    def get_last_lr(self) -> list[float | torch.Tensor]:
        return list(torch.minimum(self._line, self._curve).tolist())

    def state_dict(self) -> dict[str, Any]:
        steps, now = self.last_epoch, {LAST_RATES_KEY: self.get_last_lr()}
        warm_up, decay = self._saved[SCHEDULERS_KEY]
        length = warm_up["total_iters"]
        parts = [
            warm_up | now | {"last_epoch": min(steps, length - 1)},
            decay | now | {"last_epoch": max(steps - length, -1)},
        ]
        return self._saved | now | {"last_epoch": steps, SCHEDULERS_KEY: parts}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        warm_up, decay = state_dict[SCHEDULERS_KEY]
        steps, length = state_dict["last_epoch"], warm_up["total_iters"]
        start, gamma = warm_up["start_factor"], decay["gamma"]
        self.base_lrs = list(warm_up["base_lrs"])
        base = torch.tensor(self.base_lrs, dtype=torch.float64)
        one, slope = torch.ones_like(base), base * (1 - start) / length
        values = steps * one, base * start + steps * slope, base * gamma ** (steps - length)
        rows = *values, one, one, gamma * one, one, slope, 0 * one
        self._recurrence.copy_(torch.stack(rows).view_as(self._recurrence))
        self._make_views()
        torch.minimum(self._line, self._curve, out=self._rates)
        self._saved = dict(state_dict)
        self._set_steps(int(steps))
