"""Loads a model for training, and saves it for `from_pretrained`."""

# A model may be PEFT's or FSDP's, with attributes that no type shows.
# ruff: noqa: ANN401

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from examples.finetune.ranks import Ranks
from examples.finetune.settings import InputError, Settings


@contextmanager
def loading(option: str, name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"{option} {name} does not load as a causal LM: {cause}") from error


def load_tokenizer(option: str, name: str) -> Any:
    with loading(option, name):
        return transformers.AutoTokenizer.from_pretrained(name)


def context_length(settings: Settings) -> int | None:
    """The most tokens that the model and its teacher both take, if either has a limit."""
    limits = []
    for option, name in ("--model", settings.model), ("--teacher", settings.teacher):
        if not name:
            continue
        with loading(option, name):
            config = transformers.AutoConfig.from_pretrained(name).get_text_config()
        if (limit := getattr(config, "max_position_embeddings", None) or 0) > 0:
            if settings.length and settings.length > limit:
                raise InputError(
                    f"--length is {settings.length}, but {option} takes {limit} tokens."
                )
            limits.append(limit)
    return min(limits, default=None)


def load_model(settings: Settings, ranks: Ranks, checkpoints_gradients: bool) -> Any:
    torch.manual_seed(settings.seed)
    with loading("--model", settings.model):
        model = transformers.AutoModelForCausalLM.from_pretrained(
            settings.model, dtype=settings.weights
        )
    blocks = [own for own in model.modules() if type(own).__name__ in model._no_split_modules]
    if checkpoints_gradients:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if settings.lora:
        config = peft.LoraConfig(
            task_type="CAUSAL_LM",
            target_modules="all-linear",
            r=settings.lora,
            lora_alpha=2 * settings.lora,
        )
        model = peft.get_peft_model(model, config)
    if ranks.count == 1:
        return model.to(ranks.device).train()
    mesh = init_device_mesh(ranks.device.type, (ranks.count,))
    for block in *blocks, model:
        fully_shard(block, mesh=mesh)
    return model.train()


def trained_weights(model: Any) -> dict[str, torch.Tensor]:
    return {name: own.detach() for name, own in model.named_parameters() if own.requires_grad}


def save_model(model: Any, tokenizer: Any, folder: Path, ranks: Ranks) -> None:
    """With LoRA, only the adapters."""
    state = model.state_dict()
    if ranks.count > 1:
        gathered = {}
        for name, weight in trained_weights(model).items():
            whole = weight.full_tensor() if isinstance(weight, DTensor) else weight
            gathered[name] = whole.cpu() if ranks.is_first else None
        # A tied weight has one name among the parameters, and its others are left out.
        state = {name: own for name, own in state.items() if not isinstance(own, DTensor)}
        state |= gathered
    if ranks.is_first:
        model.save_pretrained(folder, state_dict=state)
        tokenizer.save_pretrained(folder)
    ranks.wait()
