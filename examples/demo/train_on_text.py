"""Trains a small next-word model, with onepass's loss, clipping and optimiser."""

import re
from collections import Counter
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn

import onepass

_VOCABULARY = 3000
_CONTEXT = 4
_BATCH = 256


def load_tokens() -> Tensor:
    """The Python language reference, which comes with Python. Rare words become token 0."""
    words = re.findall(r"\w+|[.,:;()]", " ".join(topics.values()).lower())
    common = Counter(words).most_common(_VOCABULARY - 1)
    numbers = {word: number for number, (word, _) in enumerate(common, start=1)}
    return torch.tensor([numbers.get(word, 0) for word in words])


def train_on_text(device: torch.device, steps: int = 150) -> list[float]:
    """Returns the losses that it prints."""
    windows = load_tokens().to(device).unfold(0, _CONTEXT + 1, 1)
    model = nn.Sequential(
        nn.Embedding(_VOCABULARY, 32),
        nn.Flatten(),
        nn.Linear(32 * _CONTEXT, 96),
        nn.GELU(),
        nn.Linear(96, _VOCABULARY),
    ).to(device)
    optimizer = onepass.optim.AdamW(model.parameters(), 1e-2, max_grad_norm=1.0)
    losses = []
    for step in range(steps + 1):
        batch = windows[torch.randint(len(windows), (_BATCH,), device=device)]
        optimizer.zero_grad()
        loss = onepass.losses.cross_entropy(model(batch[:, :-1]), batch[:, -1], z_loss=1e-4)
        loss.backward()
        optimizer.step()

        if step % 30 == 0:
            losses.append(loss.item())
            print(f"step {step:3}  loss {losses[-1]:.3f}  gradient norm {optimizer.grad_norm:.3f}")
    return losses
