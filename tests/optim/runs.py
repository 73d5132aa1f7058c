"""Repeatable runs of an optimiser, and ways to compare two of them."""

import copy
import io

import torch

SHAPES = [(), (0,), (7,), (33, 31), (20_001,)]
PACKED_STORAGES = {
    "8 bits, float32": (torch.float32, {"state_bits": 8}),
    "8 bits, nearest": (torch.bfloat16, {"state_bits": 8, "stochastic_rounding": False}),
    "8 bits, stochastic": (torch.bfloat16, {"state_bits": 8, "seed": 7}),
    "8 bits, float16 masters": (torch.float16, {"state_bits": 8}),
    "8 and 24 bits": (torch.bfloat16, {"state_bits": 8, "weight_bits": 24}),
    "24 bits": (torch.bfloat16, {"weight_bits": 24}),
}
STORAGES = {
    "float32": (torch.float32, {}),
    "nearest": (torch.bfloat16, {"stochastic_rounding": False}),
    "stochastic": (torch.bfloat16, {"seed": 7}),
    "masters": (torch.bfloat16, {"master_weights": True}),
    "float16 masters": (torch.float16, {}),
    **PACKED_STORAGES,
}


def make_weights(device, dtype=torch.float32, shapes=SHAPES):
    generator = torch.Generator().manual_seed(1)
    values = (torch.randn(shape, generator=generator) for shape in shapes)
    return [value.to(device, dtype).requires_grad_() for value in values]


def weights_of(optimizer):
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def set_gradients(optimizer, step):
    """The same values for every optimiser, and exact in every dtype."""
    generator = torch.Generator().manual_seed(100 + step)
    for weight in weights_of(optimizer):
        weight.grad = (torch.randint(-60, 68, weight.shape, generator=generator) / 32).to(weight)


def run(optimizer, steps, clip=None):
    for step in steps:
        set_gradients(optimizer, step)
        if clip is not None:
            torch.nn.utils.clip_grad_norm_(weights_of(optimizer), clip)
        optimizer.step()
    return optimizer


def joined(tensors):
    return torch.cat([tensor.detach().flatten().double().cpu() for tensor in tensors])


def snapshot(optimizer):
    return copy.deepcopy((weights_of(optimizer), optimizer.state_dict()["state"]))


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_tracks(ours, theirs):
    options = {"check_device": False, "check_dtype": False, "rtol": 2e-5, "atol": 2e-6}
    torch.testing.assert_close(snapshot(ours), snapshot(theirs), **options)


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, map_location="cpu")
