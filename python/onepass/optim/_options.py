"""The options that onepass adds to torch's Adam: their defaults, checks and saved form."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from functools import cache, cached_property
from typing import Any

from onepass._arguments import as_flag, as_integer, as_number
from onepass._native import _C

_RECORD_PREFIX = "onepass "
# Of 8-bit moments and low bytes, as docs/optimizer-state.md defines them.
_FORMAT = 1
_BITS = {"state_bits": 8, "weight_bits": 24}

# Pairs of values that ask for different ways to keep small updates.
_CONFLICTS = [
    (("stochastic_rounding", True), ("master_weights", True)),
    (("weight_bits", 24), ("master_weights", True)),
    (("weight_bits", 24), ("stochastic_rounding", False)),
]

# Equal settings give the same object. It stays out of Options, which must be picklable.
_precision = cache(_C.Precision)


@dataclass(frozen=True)
class Options:
    """`None` is the default of each. Making one checks it."""

    max_grad_norm: float | None = None
    skip_nonfinite: bool | None = None
    stochastic_rounding: bool | None = None
    seed: int | None = None
    master_weights: bool | None = None
    state_bits: int | None = None
    weight_bits: int | None = None

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if value is not None:
                object.__setattr__(self, name, _checked(name, value))
        for pair in _CONFLICTS:
            if all(getattr(self, name) == value for name, value in pair):
                ways = (name if value is True else f"{name}={value}" for name, value in pair)
                raise ValueError(f"onepass.optim: choose {' or '.join(ways)}")

    @cached_property
    def skips(self) -> bool:
        if self.skip_nonfinite is None:
            return self.max_grad_norm is not None
        return self.skip_nonfinite

    @cached_property
    def needs_norm(self) -> bool:
        return self.skips or self.max_grad_norm is not None

    @property
    def is_packed(self) -> bool:
        return self.state_bits is not None or self.weight_bits is not None

    @property
    def precision(self) -> _C.Precision:
        return _precision(
            self.master_weights is True,
            self.master_weights is not False,
            self.stochastic_rounding is not False,
            self.weight_bits == 24,
            self.state_bits == 8,
        )

    @cached_property
    def signed_seed(self) -> int:
        # As torch.manual_seed does, this takes signed and unsigned seeds.
        return ((self.seed or 0) + 2**63) % 2**64 - 2**63

    def overridden_by(self, chosen: Mapping[str, Any]) -> "Options":
        """Choosing one way to keep small updates drops a checkpoint's choice of another."""
        dropped = {
            other: None
            for pair in _CONFLICTS
            for (name, value), (other, others_value) in (pair, pair[::-1])
            if chosen.get(name) == value and getattr(self, other) == others_value
        }
        return replace(self, **{**dropped, **chosen})

    def to_record(self) -> str | None:
        """What a checkpoint keeps, unless every option has its default."""
        own = {name: value for name, value in asdict(self).items() if value is not None}
        if self.is_packed:
            own["format"] = _FORMAT
        return _RECORD_PREFIX + json.dumps(own) if own else None

    @classmethod
    def from_record(cls, record: str) -> "Options":
        try:
            saved = {**json.loads(record.removeprefix(_RECORD_PREFIX))}
            version = saved.pop("format", None)
            if version != _FORMAT and (version is not None or cls(**saved).is_packed):
                raise ValueError(f"its state has format {version}, expected {_FORMAT}")
            return cls(**saved)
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
    if name in _BITS:
        if as_integer("optim", name, value) != _BITS[name]:
            raise ValueError(f"onepass.optim: {name} is {value}, expected {_BITS[name]} or None")
        return _BITS[name]
    return as_flag("optim", name, value)
