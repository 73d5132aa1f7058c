"""The formats of docs/optimizer-state.md, read in float64 by their definitions."""

import torch

MOMENTS = "exp_avg", "exp_avg_sq", "max_exp_avg_sq"


def values_of(codes, scales, is_signed):
    codes = codes.cpu().flatten().long()
    scales = scales.cpu().flatten().long().repeat_interleave(32)[: len(codes)]
    fraction = (codes % 8) / 8
    if is_signed:
        exponent, sign, power = codes % 128 // 8, 1 - 2 * (codes // 128), scales
    else:
        exponent, sign, power = codes // 8 + scales, 1, 0
    significand = (fraction + (exponent > 0)).double()
    return sign * significand * 2 ** (exponent.clamp(min=1) + power - 127).double()


def moment_of(state, key):
    """Flat, in whichever form the state has it."""
    if key in state:
        return state[key].cpu().flatten().double()
    return values_of(state[f"{key}_codes"], state[f"{key}_scales"], key == "exp_avg")


def whole_weight(weight, state):
    """Flat, with its low byte or as its master if it has either."""
    if "weight_low_byte" not in state:
        return state.get("master_weight", weight).detach().cpu().flatten().double()
    bits = weight.detach().float().view(torch.int32) + 256 * state["weight_low_byte"].int()
    return bits.view(torch.float32).cpu().flatten().double()
