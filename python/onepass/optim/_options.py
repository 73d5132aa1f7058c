"""The options that onepass adds to torch's Adam: their defaults, checks and saved form."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from functools import cached_property
from typing import Any

from onepass._arguments import as_flag, as_integer, as_number

_RECORD_PREFIX = "onepass "


@dataclass(frozen=True)
class Options:
    """`None` is the default of each. Making one checks it."""

    max_grad_norm: float | None = None
    skip_nonfinite: bool | None = None
    stochastic_rounding: bool | None = None
    seed: int | None = None
    master_weights: bool | None = None

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if value is not None:
                object.__setattr__(self, name, _checked(name, value))
        if self.stochastic_rounding and self.master_weights:
            raise ValueError("onepass.optim: choose stochastic_rounding or master_weights")

    @cached_property
    def skips(self) -> bool:
        if self.skip_nonfinite is None:
            return self.max_grad_norm is not None
        return self.skip_nonfinite

    @cached_property
    def needs_norm(self) -> bool:
        return self.skips or self.max_grad_norm is not None

    @cached_property
    def precision(self) -> tuple[bool, bool, bool]:
        """Whether bfloat16 has masters, float16 has masters, and the rest rounds at random."""
        return (
            self.master_weights is True,
            self.master_weights is not False,
            self.stochastic_rounding is not False,
        )

    @cached_property
    def signed_seed(self) -> int:
        # As torch.manual_seed does, this takes signed and unsigned seeds.
        return ((self.seed or 0) + 2**63) % 2**64 - 2**63

    def overridden_by(self, chosen: Mapping[str, Any]) -> "Options":
        """Choosing one way to keep small updates drops a checkpoint's choice of the other."""
        ways = "stochastic_rounding", "master_weights"
        is_chosen = any(chosen.get(way) for way in ways)
        dropped = {way: None for way in ways if is_chosen and getattr(self, way)}
        return replace(self, **{**dropped, **chosen})

    def to_record(self) -> str | None:
        """What a checkpoint keeps, unless every option has its default."""
        own = {name: value for name, value in asdict(self).items() if value is not None}
        return _RECORD_PREFIX + json.dumps(own) if own else None

    @classmethod
    def from_record(cls, record: str) -> "Options":
        try:
            return cls(**json.loads(record.removeprefix(_RECORD_PREFIX)))
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"onepass.optim: the checkpoint's options, {record!r}, are damaged or from a newer "
                f"release: {error}"
            ) from error


NAMES = frozenset(field.name for field in fields(Options))


def _checked(name: str, value: Any) -> float:  # noqa: ANN401
    if name == "max_grad_norm":
        limit = float(as_number("optim", name, value))
        if not limit > 0:
            raise ValueError(
                f"onepass.optim: max_grad_norm is {value}, expected more than 0, "
                "or None for no clipping"
            )
        return limit
    if name == "seed":
        return as_integer("optim", name, value)
    return as_flag("optim", name, value)
