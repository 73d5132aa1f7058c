"""The training step, with onepass or as transformers and torch alone would take it."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed
from torch.distributed.fsdp import FSDPModule
from torch.nn.utils.rnn import pad_sequence

import onepass
from examples.finetune.plan import Plan
from examples.finetune.ranks import Ranks
from examples.finetune.settings import InputError, Settings
from examples.finetune.store import IGNORED, Example, Examples
from examples.finetune.teacher import Teacher

_MAX_GRAD_NORM = 1.0


class Trainer:
    """Batches, dropout and the rate follow from the step's number, so resuming needs no more."""

    def __init__(
        self,
        model: Any,  # noqa: ANN401
        examples: Examples,
        settings: Settings,
        ranks: Ranks,
        is_stock: bool,
        teacher: Teacher | None = None,
    ) -> None:
        self.model, self.examples, self.settings, self.ranks = model, examples, settings, ranks
        self.plan = Plan(len(examples), settings, ranks.count)
        self.losses: list[float] = []
        self.held_out_losses: list[tuple[int, float]] = []
        """Each with the number of steps that came before it."""
        # Before Ampere, as on a T4, torch only emulates bfloat16, more slowly than float32 runs.
        self._autocasts = ranks.device.type == "cuda" and torch.cuda.is_bf16_supported(
            including_emulation=False
        )
        self._weights = [weight for weight in model.parameters() if weight.requires_grad]
        self._mean_loss: Callable[..., Tensor] = lambda **batch: (
            model(**batch, use_cache=False).loss
        )
        if teacher is not None:
            self._mean_loss = partial(teacher.stock_loss if is_stock else teacher.loss, model)
        self.optimizer: torch.optim.Optimizer
        if is_stock:
            is_on_gpu = ranks.device.type == "cuda"
            self.optimizer = torch.optim.AdamW(self._weights, fused=is_on_gpu or None)
        else:
            onepass.integrations.transformers.patch(model)
            self.optimizer = onepass.optim.AdamW(
                self._weights,
                max_grad_norm=_MAX_GRAD_NORM,
                state_bits=settings.state_bits,
                weight_bits=settings.weight_bits,
            )

    def step(self) -> int:
        """Returns the number of tokens that all ranks have read, without padding."""
        number, settings, ranks = len(self.losses), self.settings, self.ranks
        chosen = [self.examples[index] for index in self.plan.chosen(number)]
        total = _targets(chosen)
        torch.manual_seed(hash((settings.seed, number, ranks.rank)))
        loss = torch.zeros((), device=ranks.device)
        own = chosen[ranks.rank :: ranks.count]
        for start in range(0, len(own), settings.batch):
            batch = own[start : start + settings.batch]
            share = self._loss(batch) * (_targets(batch) / total)
            (share * ranks.count).backward()  # FSDP takes the mean over the ranks
            loss += share.detach()

        norm = self._update(number)
        if ranks.count > 1:
            distributed.all_reduce(loss)
        if not math.isfinite(loss.item() + norm):
            raise InputError(f"Training diverged at step {number + 1}. Try a lower --lr.")
        self.losses.append(loss.item())
        return sum(len(example.tokens) for example in chosen)

    @torch.no_grad()
    def evaluate(self) -> None:
        """Notes the mean loss of the held-out examples' tokens."""
        ranks, held_out = self.ranks, [self.examples[index] for index in self.plan.held_out]
        total, size = _targets(held_out), self.settings.batch * ranks.count
        loss = torch.zeros((), device=ranks.device)
        self.model.eval()
        for start in range(0, len(held_out), size):
            batch = held_out[start : start + size][ranks.rank :: ranks.count]
            # FSDP needs every rank in every forward, even one that has no example left.
            loss += self._loss(batch or held_out[:1]) * (_targets(batch) / total)
        self.model.train()
        if isinstance(self.model, FSDPModule):
            self.model.reshard()  # the outermost weights stay gathered until a backward
        if ranks.count > 1:
            distributed.all_reduce(loss)
        self.held_out_losses.append((len(self.losses), loss.item()))

    def _update(self, step: int) -> float:
        """Returns the gradients' norm. The rate rises for a tenth of the run, and then falls."""
        steps, warmup = self.plan.steps, max(self.plan.steps // 10, 1)
        share = min((step + 1) / warmup, (steps - step) / (steps - warmup + 1))
        self.optimizer.param_groups[0]["lr"] = self.settings.lr * share
        norm: Any
        if isinstance(self.optimizer, onepass.optim.AdamW):
            self.optimizer.step()
            norm = self.optimizer.grad_norm
        else:
            norm = torch.nn.utils.clip_grad_norm_(self._weights, _MAX_GRAD_NORM)
            self.optimizer.step()
        self.optimizer.zero_grad()
        return float(norm)

    def _loss(self, batch: list[Example]) -> Tensor:
        # Padding comes last, where causal attention never looks, so no mask is needed.
        tokens = pad_sequence([example.tokens for example in batch], True, 0)
        labels = pad_sequence([example.labels for example in batch], True, IGNORED)
        device = self.ranks.device
        with torch.autocast("cuda", torch.bfloat16, enabled=self._autocasts):
            return self._mean_loss(input_ids=tokens.to(device), labels=labels.to(device))


def _targets(examples: list[Example]) -> int:
    return sum(example.targets for example in examples)
