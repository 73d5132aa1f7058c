"""Distillation: the loss is KL(teacher ‖ student), at the tokens that the data would teach."""

# A model may be PEFT's or FSDP's, with attributes that no type shows.
# ruff: noqa: ANN401

from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn import functional

from examples.finetune.model import load_tokenizer, loading
from examples.finetune.ranks import Ranks
from examples.finetune.settings import InputError, Settings
from examples.finetune.store import IGNORED
from onepass.losses import linear_divergence


class Head:
    """A model's last hidden states for a batch, and what turns them into its logits."""

    def __init__(self, model: Any, input_ids: Tensor) -> None:
        # Only one position's logits are made.
        output = model(
            input_ids=input_ids, use_cache=False, output_hidden_states=True, logits_to_keep=1
        )
        config = model.config.get_text_config()
        self.hidden: Tensor = output.hidden_states[-1]
        self.layer = model.get_output_embeddings()
        self.softcap: float | None = getattr(config, "final_logit_softcapping", None)
        self.scale: float = (getattr(config, "logit_scale", None) or 1) / (
            getattr(config, "logits_scaling", None) or 1
        )
        self._check(output.logits[:, -1], model.name_or_path)

    @torch.no_grad()
    def _check(self, own_logits: Tensor, name: str) -> None:
        logits = self.layer(self.hidden[:, -1]).float() * self.scale
        if self.softcap is not None:
            logits = self.softcap * torch.tanh(logits / self.softcap)
        if (logits - own_logits).norm() > 0.02 * logits.norm():
            raise InputError(
                f"{name} does more to its logits than a linear layer, a scale and a softcap, "
                "so --teacher cannot be used with it."
            )


class Teacher:
    """Every rank holds all of it."""

    def __init__(self, settings: Settings, tokenizer: Any, ranks: Ranks) -> None:
        name = str(settings.teacher)
        if load_tokenizer("--teacher", name).get_vocab() != tokenizer.get_vocab():
            raise InputError(f"--teacher {name} has other tokens than --model {settings.model}.")
        with loading("--teacher", name):
            model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=settings.weights)
        self._model: Any = model.requires_grad_(False).eval()
        self._model.to(ranks.device)
        self._classes = len(tokenizer)  # heads may have more rows, as padding

    def loss(self, model: Any, input_ids: Tensor, labels: Tensor) -> Tensor:
        student, teacher = Head(model, input_ids), Head(self._model, input_ids)
        return linear_divergence(
            student.hidden[:, :-1],
            student.layer.weight,
            teacher.hidden[:, :-1],
            teacher.layer.weight,
            linear_bias=student.layer.bias,
            teacher_bias=teacher.layer.bias,
            softcap=student.softcap,
            teacher_softcap=teacher.softcap,
            logit_scale=student.scale,
            teacher_logit_scale=teacher.scale,
            classes=self._classes,
            mask=labels[:, 1:] != IGNORED,
        )

    def stock_loss(self, model: Any, input_ids: Tensor, labels: Tensor) -> Tensor:
        """The same from full logits."""
        is_learnt = labels[:, 1:] != IGNORED
        student, teacher = (
            each(input_ids=input_ids, use_cache=False)
            .logits[:, :-1, : self._classes][is_learnt]
            .float()
            .log_softmax(-1)
            for each in (model, self._model)
        )
        return functional.kl_div(student, teacher, reduction="batchmean", log_target=True)
