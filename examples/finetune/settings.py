"""What defines a run, and the error for what its user must put right."""

from dataclasses import dataclass


class InputError(Exception):
    """Something that the user can put right. Its text is shown without a traceback."""


@dataclass(frozen=True)
class Settings:
    """All that decides a run's result, beside its data. A checkpoint resumes only with the same."""

    model: str = "HuggingFaceTB/SmolLM2-135M"
    steps: int = 100
    batch: int = 4
    accumulate: int = 1
    length: int = 256
    lr: float = 5e-5
    lora: int = 0
    weights: str = "float32"
    seed: int = 0
    state_bits: int | None = None
    weight_bits: int | None = None
    teacher: str | None = None
