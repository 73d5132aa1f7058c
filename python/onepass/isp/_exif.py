import math
from collections.abc import Sequence, Sized
from typing import SupportsFloat

import torch
from torch import Tensor

from onepass._arguments import as_number

Settings = Sequence[SupportsFloat | None]

_OP = "isp.exif_exposures"

# EXIF's usual tag has 16 bits, and holds this for any ISO from here up.
_SATURATED_ISO = 65535


def _count(name: str, values: object) -> int:
    if not isinstance(values, Sized):
        raise TypeError(f"onepass.{_OP}: {name} is {values!r}, expected a value for each frame")
    return len(values)


def _stops(name: str, values: Settings, frames: int, unknown: tuple[float, ...] = (0,)) -> Tensor:
    """NaN where a value is unknown, unless all that are known are the same."""
    if _count(name, values) != frames:
        raise ValueError(f"{name} has {len(values)} values, expected {frames} like shutter_seconds")
    numbers = [
        math.nan if value is None else as_number(_OP, f"{name}[{frame}]", value)
        for frame, value in enumerate(values)
    ]
    for frame, number in enumerate(numbers):
        if number < 0 or number == math.inf:
            raise ValueError(f"{name}[{frame}] is {number}, expected a positive number or None")
    numbers = [math.nan if number in unknown else number for number in numbers]
    stops = torch.tensor(numbers, dtype=torch.float64).log2()
    return stops if len(stops[~stops.isnan()].unique()) > 1 else torch.zeros_like(stops)


def exif_exposures(shutter_seconds: Settings, iso: Settings, f_number: Settings) -> Tensor:
    """Each frame's log2(shutter * ISO / f-number^2), less the mean over the frames.

    The result suits `PPISP.set_exposures`, and its elements `exposure_prior`. A value is unknown if
    it is None, NaN or 0, as a manual lens records its f-number, or an ISO of 65535, which EXIF
    records for any higher one too. A setting that is the same wherever it is known is left out. If
    it differs, the frames that lack it are compared only with one another, around a mean of 0.
    """
    frames = _count("shutter_seconds", shutter_seconds)
    terms = torch.stack(
        [
            _stops("shutter_seconds", shutter_seconds, frames),
            _stops("iso", iso, frames, unknown=(0, _SATURATED_ISO)),
            -2 * _stops("f_number", f_number, frames),
        ]
    )
    stops = terms.nansum(0)
    lacks = sum(term.isnan() * 2**bit for bit, term in enumerate(terms))
    for alike in (lacks == kind for kind in range(2 ** len(terms))):
        stops[alike] -= stops[alike].mean()
    return stops.float()
