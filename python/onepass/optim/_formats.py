"""Converts plain tensors to and from the formats of src/onepass/multi_tensor/byte_formats.h.

It works a slice at a time, so that nothing of a tensor's size is ever held in float32. Unlike a
step, it rounds to nearest, and values that came from codes go back unchanged.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

BLOCK = 32
"""This many adjacent codes share a scale."""

_SLICE = 2**20
_TOO_LARGE = 2.0**127
_CODE_PLACE = 2**20  # what the last bit of a code is worth in the bits of a float32


class Encoded(NamedTuple):
    codes: Tensor
    scales: Tensor


def blocks_in(elements: int) -> int:
    return -(-elements // BLOCK)


def _top_exponent(is_signed: bool) -> int:
    return 15 if is_signed else 31


def largest_scale(is_signed: bool) -> int:
    """With any larger one, a code could stand for infinity."""
    return 254 - _top_exponent(is_signed)


def _slices(elements: int) -> Iterator[slice]:
    return (slice(start, start + _SLICE) for start in range(0, elements, _SLICE))


def _scales_of(part: slice) -> slice:
    return slice(part.start // BLOCK, part.stop // BLOCK)


def _as_blocks(flat: Tensor) -> Tensor:
    return torch.nn.functional.pad(flat, (0, -len(flat) % BLOCK)).view(-1, BLOCK)


def _times_two_to_the(values: Tensor, power: Tensor) -> Tensor:
    """In two halves, since the whole factor may not fit in float32."""
    for half in power // 2, power - power // 2:
        values = values * ((127 + half) << 23).view(torch.float32)
    return values


def _encode_blocks(values: Tensor, is_signed: bool) -> Encoded:
    magnitudes = values.abs()
    largest = magnitudes.amax(1, keepdim=True).view(torch.int32)
    scales = (((largest + _CODE_PLACE - 1) >> 23) - _top_exponent(is_signed)).clamp(min=0)
    if is_signed:
        bits = _times_two_to_the(magnitudes, -scales).view(torch.int32)
    else:
        bits = (magnitudes.view(torch.int32) - (scales << 23)).clamp(min=0)
    codes = (bits + _CODE_PLACE // 2) >> 20
    return Encoded((codes + 128).where(values.signbit(), codes) if is_signed else codes, scales)


def encode(moments: Sequence[tuple[Tensor, bool]], device: torch.device) -> list[Encoded]:
    """Takes one weight's moments, each with whether it is signed. Gives flat codes and scales.

    As in a step, an element with a moment that is not finite has all of them cleared.
    """
    sources = [values.detach().reshape(-1) for values, _ in moments]
    elements = len(sources[0])
    sizes = elements, blocks_in(elements)
    results = [
        Encoded(*(torch.empty(size, dtype=torch.uint8, device=device) for size in sizes))
        for _ in moments
    ]
    for part in _slices(elements):
        parts = [_as_blocks(source[part].to(device).float()) for source in sources]
        fits = torch.stack([values.abs() < _TOO_LARGE for values in parts]).all(0)
        for result, values, (_, is_signed) in zip(results, parts, moments, strict=True):
            codes, scales = _encode_blocks(values.where(fits, 0), is_signed)
            result.codes[part] = codes.view(-1)[: elements - part.start]
            result.scales[_scales_of(part)] = scales.view(-1)
    return results


def decode(encoded: Encoded, is_signed: bool, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Gives flat values. They are exact in bfloat16."""
    all_codes, all_scales = (tensor.reshape(-1) for tensor in encoded)
    result = torch.empty(len(all_codes), dtype=dtype, device=device)
    for part in _slices(len(result)):
        codes = _as_blocks(all_codes[part].to(device).int())
        scales = all_scales[_scales_of(part), None].to(device).int()
        if is_signed:
            values = _times_two_to_the(((codes & 127) << 20).view(torch.float32), scales)
            values = values.where(codes < 128, -values)
        else:
            values = ((codes << 20) + (scales << 23)).view(torch.float32)
        result[part] = values.view(-1)[: len(result) - part.start]
    return result


def low_bytes_of(master: Tensor, device: torch.device) -> Tensor:
    """What a float32 weight has beyond its nearest bfloat16, flat."""
    source = master.detach().reshape(-1)
    result = torch.empty(len(source), dtype=torch.int8, device=device)
    for part in _slices(len(source)):
        exact = source[part].to(device).float()
        rest = exact.view(torch.int32) - exact.bfloat16().float().view(torch.int32)
        result[part] = ((rest + 128) >> 8).clamp(-128, 127)
    return result


def master_of(weight: Tensor, low_bytes: Tensor) -> Tensor:
    """The 24-bit weight in float32, flat."""
    result, source = weight.detach().reshape(-1).float(), low_bytes.reshape(-1)
    for part in _slices(len(result)):
        # Just short of half a place, or the master could round to the weight's neighbour.
        rest = (source[part].to(result.device).int() * 256).clamp(min=-(2**15) + 1)
        result[part].view(torch.int32).add_(rest.where(result[part] != 0, 0))
    return result
