import math
from collections.abc import Sequence
from typing import SupportsFloat

import torch
from torch import Tensor

Settings = Sequence[SupportsFloat | None]


def _centred_stops(name: str, values: Settings, frames: int) -> Tensor:
    if len(values) != frames:
        raise ValueError(f"{name} has {len(values)} values, expected {frames} like shutter_seconds")
    numbers = [math.nan if value is None else float(value) for value in values]
    for frame, number in enumerate(numbers):
        if number < 0 or number == math.inf:
            raise ValueError(f"{name}[{frame}] is {number}, expected a positive number or None")
    stops = torch.tensor([number or math.nan for number in numbers], dtype=torch.float64).log2()
    return (stops - stops.nanmean()).nan_to_num()


def exif_exposures(shutter_seconds: Settings, iso: Settings, f_number: Settings) -> Tensor:
    """Each frame's log2(shutter * ISO / f-number^2), less the mean over the frames.

    The result suits `PPISP.set_exposures`, and its elements `exposure_prior`. A value that is None,
    NaN or 0, as a manual lens records its f-number, counts as the average of the other frames'.
    """
    frames = len(shutter_seconds)
    return (
        _centred_stops("shutter_seconds", shutter_seconds, frames)
        + _centred_stops("iso", iso, frames)
        - 2 * _centred_stops("f_number", f_number, frames)
    ).float()
