"""The training step, with onepass or as transformers and torch alone would take it."""

import math
import random
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, distributed
from torch.nn.utils.rnn import pad_sequence

import onepass
from examples.finetune.data import IGNORED, Examples
from examples.finetune.ranks import Ranks
from examples.finetune.settings import InputError, Settings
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
        self.losses: list[float] = []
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
        chosen = list(self._chosen(number))
        total = self._targets(chosen)
        torch.manual_seed(hash((settings.seed, number, ranks.rank)))
        loss = torch.zeros((), device=ranks.device)
        own = chosen[ranks.rank :: ranks.count]
        for start in range(0, len(own), settings.batch):
            indices = own[start : start + settings.batch]
            with torch.autocast("cuda", torch.bfloat16, enabled=self._autocasts):
                mean = self._mean_loss(**self._batch(indices))
            share = mean * (self._targets(indices) / total)
            (share * ranks.count).backward()  # FSDP takes the mean over the ranks
            loss += share.detach()

        norm = self._update(number)
        if ranks.count > 1:
            distributed.all_reduce(loss)
        if not math.isfinite(loss.item() + norm):
            raise InputError(f"Training diverged at step {number + 1}. Try a lower --lr.")
        self.losses.append(loss.item())
        return sum(len(self.examples.tokens[index]) for index in chosen)

    def _update(self, step: int) -> float:
        """Returns the gradients' norm. The rate rises for a tenth of the run, and then falls."""
        steps, warmup = self.settings.steps, max(self.settings.steps // 10, 1)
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

    def _chosen(self, step: int) -> Iterator[int]:
        size = self.settings.batch * self.settings.accumulate * self.ranks.count
        for position in range(step * size, (step + 1) * size):
            epoch, place = divmod(position, len(self.examples.tokens))
            yield _order(len(self.examples.tokens), self.settings.seed, epoch)[place]

    def _targets(self, indices: list[int]) -> int:
        return sum(int((self.examples.labels[index][1:] != IGNORED).sum()) for index in indices)

    def _batch(self, indices: list[int]) -> dict[str, Tensor]:
        # Padding comes last, where causal attention never looks, so no mask is needed.
        tokens = pad_sequence([self.examples.tokens[index] for index in indices], True, 0)
        labels = pad_sequence([self.examples.labels[index] for index in indices], True, IGNORED)
        return {"input_ids": tokens.to(self.ranks.device), "labels": labels.to(self.ranks.device)}


@lru_cache(maxsize=1)
def _order(count: int, seed: int, epoch: int) -> list[int]:
    return random.Random(f"{seed} {epoch}").sample(range(count), count)
