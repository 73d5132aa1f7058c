"""Checks the settings in a parameter group."""

from collections.abc import Sized
from typing import Any

from onepass._arguments import check_constant, wrong_type
from onepass.optim._options import NAMES, Options

Group = dict[str, Any]

DECOUPLED = "decoupled_weight_decay"


def check_numbers(group: Group) -> None:
    betas = group["betas"]
    if not isinstance(betas, Sized) or len(betas) != 2:
        raise wrong_type("optim", "betas", betas, "two numbers")
    for name in "lr", "eps", "weight_decay":
        check_constant("optim", name, group[name])
    for index, beta in enumerate(group["betas"]):
        check_constant("optim", f"betas[{index}]", beta)


def check_options_in(group: Group, options: Options) -> None:
    """ZeroRedundancyOptimizer copies the constructor's arguments into every group."""
    for name in group.keys() & NAMES:
        if name in ("max_grad_norm", "skip_nonfinite") and group[name]:
            raise ValueError(
                f"onepass.optim: a parameter group has {name}, which needs the norm of all the "
                "gradients. Pass it to the optimiser. ZeroRedundancyOptimizer gives each rank "
                "only some of them, so there call clip_grad_norm_ on the model's parameters"
            )
        if group[name] != getattr(options, name):
            raise ValueError(
                f"onepass.optim: a parameter group has {name}={group[name]}, but the optimiser "
                f"has {getattr(options, name)}. It applies to all groups, so pass it to "
                "the optimiser"
            )
