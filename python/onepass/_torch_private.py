"""Every private name of torch's that onepass uses. A new torch may drop or change any of them.

tests/package/test_torch_private.py tries each one, and keeps them out of the other modules.
`import torch` has already loaded all that is imported here; import anything heavier inside the
function that needs it.
"""

# torch's own signatures take and give anything.
# ruff: noqa: ANN401

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import DisableTorchFunctionSubclass
from torch._compile import _disable_dynamo as disable_dynamo
from torch.autograd import profiler
from torch.autograd.forward_ad import _is_fwd_grad_enabled as is_forward_grad_enabled
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = [
    "DisableTorchFunctionSubclass",
    "TorchDispatchMode",
    "disable_dynamo",
    "is_forward_grad_enabled",
    "return_and_correct_aliasing",
    "tree_leaves",
    "tree_map_only",
]

# Tensors

TO_COPY = torch.ops.aten._to_copy.default
UNSAFE_VIEW = torch.ops.aten._unsafe_view.default

PARAMETER_MARK = "_is_param"
"""The attribute that makes an instance of a tensor subclass count as an nn.Parameter."""


def version_of(tensor: Tensor) -> int:
    """It grows with every change in place."""
    return tensor._version


def storage_users(tensor: Tensor) -> int:
    """How many tensors share its memory, itself included."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) - 1


def tensor_without_memory(kind: type[Tensor], like: Tensor, device: torch.device) -> Any:
    tensor = Tensor._make_wrapper_subclass(
        kind, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
    )
    # An extension that takes the address in C++ gets an error in place of a null pointer.
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


# Modules

REPLICATE_METHOD = "_replicate_for_data_parallel"
"""What DataParallel calls on a module to copy it for another GPU."""


def own_parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks)


# Compiling


@contextmanager
def compiler_settings(*, most_variants: int, recomputes: bool) -> Iterator[None]:
    """How often one function may be compiled, and whether backward redoes all but the products."""
    from torch._dynamo import config as of_tracing
    from torch._functorch import config as of_gradients
    from torch._inductor import config as of_kernels

    # Older torches have only this name for recompile_limit.
    limit = max(most_variants, of_tracing.cache_size_limit)
    recomputation = {"aggressive_recomputation": True} if recomputes else {}
    # Or a norm's backward is compiled again when a batch first has fewer than 4,096 tokens.
    lenient = "mix_order_reduction_non_strict_mode"
    any_size = {f"triton.{lenient}": True} if hasattr(of_kernels.triton, lenient) else {}
    with (
        of_tracing.patch(cache_size_limit=limit),
        of_gradients.patch(recomputation),
        of_kernels.patch(any_size),
    ):
        yield


def expect_other_sizes(tensor: Tensor, dimension: int) -> None:
    """Asks the compiler for code that takes any size there, where it can make such code."""
    from torch._dynamo import maybe_mark_dynamic

    maybe_mark_dynamic(tensor, dimension)


def is_compiled(module: nn.Module) -> bool:
    """By `torch.compile(module)` or `module.compile()`."""
    return "_orig_mod" in module._modules or module._compiled_call_impl is not None


def run_while_tracing(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compiler.assume_constant_result`, which would import the whole compiler."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


@run_while_tracing
def may_break_graph() -> bool:
    """For code that is being traced. `fullgraph=True` and export forbid it."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    try:
        tracer = InstructionTranslator.current_tx()
    except AttributeError:  # export can trace without Dynamo
        return False
    return not (
        tracer is None or tracer.one_graph or getattr(tracer, "error_on_graph_break", False)
    )


@disable_dynamo(recursive=False)
def call_without_compiler(function: Callable[..., Any], /, *args: Any) -> Any:
    """`function` also gets the compiler that was at work, or None, as its first argument."""
    compiler = torch._C._dynamo.eval_frame.set_eval_frame(None)
    try:
        return function(compiler, *args)
    finally:
        torch._C._dynamo.eval_frame.set_eval_frame(compiler)


def call_with_compiler(
    compiler: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    before = torch._C._dynamo.eval_frame.set_eval_frame(compiler)
    try:
        return function(*args, **kwargs)
    finally:
        torch._C._dynamo.eval_frame.set_eval_frame(before)


# Optimisers and schedulers

LAST_RATES_KEY = "_last_lr"
SCHEDULERS_KEY = "_schedulers"
"""With the one above, keys in the state dict of a SequentialLR."""


class TakesGradScale:
    """A GradScaler sets grad_scale and found_inf on it, and never waits for the GPU."""

    _step_supports_amp_scaling = True


def note_step(optimizer: torch.optim.Optimizer) -> None:
    """For a step that did not go through `step`. Its scheduler would warn that none was taken."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def is_step_watched(optimizer: torch.optim.Optimizer) -> bool:
    """Whether a hook or the profiler needs torch's wrapper around `step`."""
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _global_optimizer_pre_hooks
        or _global_optimizer_post_hooks
        or profiler._is_profiler_enabled
    )


# Sharding

SHARD_ATTRIBUTE = "_local_tensor"
"""A DTensor's part on this rank, outside of autograd."""

FSDP1_MARK = "_fsdp_flattened"
"""An attribute of the parameters that FSDP1 has sharded."""


def is_ddp_output(tensor: Tensor) -> bool:
    """Of a DistributedDataParallel that looks for unused parameters, or has a static graph."""
    return type(tensor.grad_fn).__name__ == "_DDPSinkBackward"


def is_fsdp_managed(module: nn.Module) -> bool:
    return hasattr(module, "_is_fsdp_managed_module")


def is_fsdp_backward_hook(hook: object = None) -> bool:
    return getattr(hook, "__qualname__", None) == "FSDPState._pre_backward"
