"""Makes the layers of a trainer's models faster, with torch's compiler or Liger's kernels."""

# transformers is optional, so its types are not known.
# ruff: noqa: ANN401

import importlib.util
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from onepass._torch_private import compiler_settings, expect_other_sizes, is_compiled, tree_leaves
from onepass.integrations._model_patch import pretrained_model_in
from onepass.integrations._replacing import replace, surround
from onepass.integrations._trainer_models import models_of, obstacle_in, uses_fsdp1
from onepass.integrations._trainer_report import Report

_PART = "layers"
# A layer is compiled for training and evaluation, with a mask and without, and for each model.
_MOST_VARIANTS = 64
# A CUDA graph of one layer would write over the results of the layer before it.
_WITHOUT_GRAPHS = {"reduce-overhead": None, "max-autotune": "max-autotune-no-cudagraphs"}
_CHECKPOINT = "_gradient_checkpointing_func"
_ONLY_LAYERS = {"fused_linear_cross_entropy": False, "cross_entropy": False}


def speed_up_layers(
    trainer: Any, undo: ExitStack, report: Report, choice: str | None, *, saves_memory: bool
) -> None:
    args = trainer.args
    if args.use_liger_kernel:  # the trainer applies it, and would replace the loss too
        replace(undo, args, "liger_kernel_config", (args.liger_kernel_config or {}) | _ONLY_LAYERS)
        report.add(_PART, "Liger's, as the script asks")
    elif choice == "liger":
        _apply_liger(trainer, report)
    is_chosen = choice == "auto" and not args.use_liger_kernel
    if args.torch_compile or (is_chosen and args.device.type == "cuda"):
        _compile_layers(trainer, undo, report, saves_memory=saves_memory)
    elif is_chosen:
        report.add(_PART, "stock, since they are compiled only on a GPU")
    elif choice is None and not args.use_liger_kernel:
        report.add(_PART, "stock, as asked")


def _apply_liger(trainer: Any, report: Report) -> None:
    if importlib.util.find_spec("liger_kernel") is None:
        raise ImportError(
            "onepass.integrations.transformers: layers='liger' needs `pip install liger-kernel`"
        )
    from liger_kernel.transformers.monkey_patch import MODEL_TYPE_TO_APPLY_LIGER_FN
    from transformers.integrations.liger import apply_liger_kernel

    if trainer.args.device.type != "cuda":
        report.fall_back(_PART, "Liger's kernels need a GPU")
        return
    for model in models_of(trainer):
        inner = pretrained_model_in(model)
        if inner is None or inner.config.model_type not in MODEL_TYPE_TO_APPLY_LIGER_FN:
            report.fall_back(_PART, f"Liger has none for {type(inner or model).__name__}")
        else:
            apply_liger_kernel(inner, _ONLY_LAYERS)
            report.add(_PART, "Liger's")


def _layers_in(model: nn.Module) -> list[nn.Module]:
    """The repeated blocks, and the norm that follows them."""
    from transformers.modeling_layers import GradientCheckpointingLayer

    found: list[nn.Module] = []
    for child in model.children():
        if isinstance(child, GradientCheckpointingLayer):
            found.append(child)
        elif type(child).__name__.endswith("RMSNorm"):
            found += [child] if found and "forward" not in vars(child) else []
        else:
            found += _layers_in(child)
    return found


def _compile_layers(trainer: Any, undo: ExitStack, report: Report, *, saves_memory: bool) -> None:
    layers = _layers_in(trainer.model)
    reason = obstacle_in(trainer)
    if uses_fsdp1(trainer):
        reason = "FSDP1 makes their weights anew at every step; use FSDP2"
    elif not layers:
        reason = f"{type(trainer.model).__name__} has no repeated layers that onepass knows"
    elif any("forward" in vars(layer) or is_compiled(layer) for layer in layers):
        reason = "they are compiled already, or wrapped by something else, such as a device_map"
    if reason is not None:
        report.fall_back(_PART, reason)
        if trainer.args.torch_compile:
            report.fall_back("head", "torch_compile=True then compiles the whole model")
        return
    compiled = _CompiledLayers(trainer, report, saves_memory=saves_memory)
    for step in "training_step", "prediction_step":
        surround(undo, trainer, step, compiled.running)
    if trainer.args.torch_compile:
        for method in "prepare", "prepare_model":
            surround(
                undo, trainer.accelerator, method, partial(_not_compiling, trainer.accelerator)
            )
    whole = ", in place of the whole model" if trainer.args.torch_compile else ""
    report.add(_PART, f"each compiled at its first step{whole}")


@contextmanager
def _not_compiling(accelerator: Any, *_: Any, **__: Any) -> Iterator[None]:
    plugin = accelerator.state.dynamo_plugin
    with ExitStack() as undo:
        replace(undo, plugin, "backend", type(plugin.backend).NO)
        yield


class _BatchSizes:
    """Left alone, the compiler starts again at the second length, and again at a short last batch.

    Code for one size is faster, so it is still made where the first batch has no padding.
    """

    def __init__(self) -> None:
        self._only: torch.Size | None = None
        self._vary = False

    def announce(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        tensors = [own for own in tree_leaves((args, kwargs)) if isinstance(own, Tensor)]
        if not tensors or tensors[0].dim() != 3:
            return
        sizes = tensors[0].shape[:2]
        self._only = self._only or sizes
        # transformers passes no mask for rows that are all full.
        self._vary |= sizes != self._only or kwargs.get("attention_mask") is not None
        for tensor in tensors if self._vary else ():
            # The last dimension of hidden states and of rotations is a width.
            for dimension, size in enumerate(tensor.shape[: 2 if tensor.dim() == 3 else None]):
                if size in sizes and size > 1:
                    expect_other_sizes(tensor, dimension)


class _CompiledLayers:
    def __init__(self, trainer: Any, report: Report, *, saves_memory: bool) -> None:
        from transformers import Cache
        from transformers.modeling_layers import GradientCheckpointingLayer

        self._trainer, self._report, self._saves_memory = trainer, report, saves_memory
        self._cache_type = Cache
        # Older versions of transformers checkpoint in `__call__`, outside of what is compiled.
        self._checkpoints_in_forward = "__call__" not in vars(GradientCheckpointingLayer)
        self._layers: WeakKeyDictionary[nn.Module, list[nn.Module]] = WeakKeyDictionary()
        self._sizes = {is_training: _BatchSizes() for is_training in (False, True)}
        self._compiled: dict[object, Callable[..., Any]] = {}

    @contextmanager
    def running(self, *_: Any, **__: Any) -> Iterator[None]:
        settings = compiler_settings(most_variants=_MOST_VARIANTS, recomputes=self._saves_memory)
        with settings, ExitStack() as undo:
            for model in models_of(self._trainer):
                if model not in self._layers:
                    self._layers[model] = _layers_in(model)
                for layer in self._layers[model]:
                    if "forward" not in vars(layer):
                        replace(undo, layer, "forward", partial(self._forward, layer))
            yield

    def _forward(self, layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        kind = type(layer)
        if torch.compiler.is_compiling():
            return kind.forward(layer, *args, **kwargs)
        # With a cache, as in generation, each layer would be compiled apart, and for each length.
        if any(isinstance(own, self._cache_type) for own in (*args, *kwargs.values())):
            if torch.is_grad_enabled():
                self._report.fall_back(_PART, "the model trains with use_cache=True")
            return kind.forward(layer, *args, **kwargs)
        self._sizes[layer.training].announce(args, kwargs)
        is_checkpointed = layer.training and getattr(layer, "gradient_checkpointing", False)
        if self._checkpoints_in_forward and is_checkpointed and torch.is_grad_enabled():
            # The compiler gives up on a checkpoint that has side effects, so it works inside it.
            inner = partial(self._compiled_form(vars(kind.forward)["__wrapped__"]), layer, **kwargs)
            return getattr(layer, _CHECKPOINT)(inner, *args)
        return self._compiled_form(kind.forward)(layer, *args, **kwargs)

    def _compiled_form(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        if forward not in self._compiled:
            settings = self._trainer.args
            mode = _WITHOUT_GRAPHS.get(settings.torch_compile_mode, settings.torch_compile_mode)
            backend = settings.torch_compile_backend or "inductor"
            self._compiled[forward] = torch.compile(forward, backend=backend, mode=mode)
        return self._compiled[forward]
