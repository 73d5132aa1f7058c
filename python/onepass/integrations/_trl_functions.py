"""TRL's functions of a head, with their own arguments, through onepass's losses.

Each returns NotImplemented for a call that it leaves to TRL.
"""

# Results are tuples of several types, and an argument may be a tensor or a number.
# ruff: noqa: ANN401

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from onepass.integrations._deferred_logits import formula_of
from onepass.losses import linear_divergence, linear_token_logprobs
from onepass.losses._logprobs import detailed_logprobs
from onepass.losses._rows import Head

DETAILS = "entropy", "log_sum_sq_probs", "mean_logits", "is_top1"
_IGNORED = -100


def _head(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    softcap: float | None,
    scale: float,
    classes: int | None,
) -> Head:
    """TRL multiplies in the hidden states' dtype, unless autocast chooses one."""
    if classes is not None:
        weight, bias = weight[:classes], None if bias is None else bias[:classes]
    if not torch.is_autocast_enabled(hidden.device.type):
        weight = weight if hidden.dtype == torch.float32 else weight.to(hidden.dtype)
        bias = None if bias is None else bias.to(weight.dtype)
    return Head(hidden, weight, bias, softcap, scale)


@dataclass(frozen=True)
class TrlFunctions:
    max_workspace_bytes: int | None

    def chunked_logprobs(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        temperature: float,
        chunk_size: int,
        final_logit_softcapping: float | None = None,
        logit_scale: float = 1.0,
        outputs: tuple[str, ...] = DETAILS,
        support_ids: Tensor | None = None,
        score_ids: Tensor | None = None,
        vocab_size: int | None = None,
    ) -> Any:
        wanted = set(outputs) - {"log_probs"}
        # onepass would add the scored classes to the support.
        if not wanted <= set(DETAILS) or (support_ids is not None and score_ids is not None):
            return NotImplemented
        head = _head(hidden, weight, bias, final_logit_softcapping, logit_scale, vocab_size)
        found: dict[str, Tensor] = {}
        if wanted:
            names = "log_probs", "entropy", "is_top1", "mean_logits"
            results = detailed_logprobs(head, targets, temperature, self.max_workspace_bytes)
            found.update(zip(names, results, strict=True))
        if "log_sum_sq_probs" in wanted:
            with torch.no_grad():
                stats = self._logprobs(head, targets, temperature, return_stats=True)[1]
            found["log_sum_sq_probs"] = stats.log_sum_squares
        scores = None
        if score_ids is not None:
            both = self._logprobs(head, torch.cat([targets[:, None], score_ids], 1), temperature)
            found["log_probs"], scores = both[:, 0], both[:, 1:]
        elif support_ids is not None or not wanted:
            found["log_probs"] = self._logprobs(head, targets, temperature, support=support_ids)
        details = (found[name] if name in wanted else None for name in DETAILS)
        return found["log_probs"], *details, scores

    def chunked_divergence(
        self,
        student_hidden: Tensor,
        student_weight: Tensor,
        student_bias: Tensor | None,
        teacher_hidden: Tensor,
        teacher_weight: Tensor,
        teacher_bias: Tensor | None,
        beta: float,
        temperature: float = 1.0,
        student_logit_scale: float = 1.0,
        student_final_logit_softcapping: float | None = None,
        teacher_logit_scale: float = 1.0,
        teacher_final_logit_softcapping: float | None = None,
        vocab_size: int | None = None,
    ) -> Any:
        student = _head(
            student_hidden,
            student_weight,
            student_bias,
            student_final_logit_softcapping,
            student_logit_scale,
            vocab_size,
        )
        teacher = _head(
            teacher_hidden.detach(),
            teacher_weight.detach(),
            None if teacher_bias is None else teacher_bias.detach(),
            teacher_final_logit_softcapping,
            teacher_logit_scale,
            vocab_size,
        )
        return self._divergence(
            student,
            teacher,
            beta=beta,
            temperature=temperature,
            reduction="none",
            return_entropy=True,
        )

    def selective_log_softmax(
        self,
        logits: Tensor,
        index: Tensor,
        temperature: float = 1.0,
        row_mask: Tensor | None = None,
    ) -> Any:
        if (formula := formula_of(logits)) is None:
            return NotImplemented
        if row_mask is not None:
            index = index.masked_fill(row_mask == 0, _IGNORED)
        with formula.as_head() as head:
            return self._logprobs(head, index.to(head.input.device), temperature).to(index.device)

    def generalized_jsd_loss(
        self,
        student_logits: Tensor,
        teacher_logits: Tensor,
        labels: Tensor | None = None,
        beta: float = 0.5,
        temperature: float = 1.0,
        reduction: str = "batchmean",
        num_items_in_batch: Tensor | int | None = None,
    ) -> Any:
        of_student, of_teacher = formula_of(student_logits), formula_of(teacher_logits)
        if of_student is None or of_teacher is None or teacher_logits.requires_grad:
            return NotImplemented
        if labels is None or reduction != "batchmean":
            return NotImplemented
        with of_student.as_head() as student, of_teacher.as_head() as teacher:
            if student.input.device != teacher.input.device:
                return NotImplemented
            mask = (labels != _IGNORED).to(student.input.device)
            total = self._divergence(
                student, teacher, beta=beta, temperature=temperature, mask=mask, reduction="sum"
            )
        count = mask.sum().clamp(min=1) if num_items_in_batch is None else num_items_in_batch
        return (total / torch.as_tensor(count, device=total.device)).to(labels.device)

    def _logprobs(self, head: Head, target: Tensor, temperature: float, **options: Any) -> Any:
        return linear_token_logprobs(
            head.input,
            head.weight,
            target,
            linear_bias=head.bias,
            temperature=temperature,
            softcap=head.softcap,
            logit_scale=head.logit_scale,
            max_workspace_bytes=self.max_workspace_bytes,
            **options,
        )

    def _divergence(self, student: Head, teacher: Head, **options: Any) -> Any:
        heads: dict[str, Any] = {
            "linear_bias": student.bias,
            "softcap": student.softcap,
            "logit_scale": student.logit_scale,
            "teacher_bias": teacher.bias,
            "teacher_softcap": teacher.softcap,
            "teacher_logit_scale": teacher.logit_scale,
            "max_workspace_bytes": self.max_workspace_bytes,
        }
        return linear_divergence(
            student.input, student.weight, teacher.input, teacher.weight, **heads, **options
        )
