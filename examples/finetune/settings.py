"""What defines a run, and the error for what its user must put right."""

from dataclasses import dataclass

FORMATS = {
    "text": (".txt", ".text", ".md"),
    "records": (".jsonl", ".ndjson", ".json"),
    "csv": (".csv", ".tsv"),
    "parquet": (".parquet",),
}
BLOCK_LENGTH = 256
HELD_OUT_ONE_IN, HELD_OUT_MOST = 20, 256


class InputError(Exception):
    """Something that the user can put right. Its text is shown without a traceback."""


@dataclass(frozen=True)
class Settings:
    """All that decides a run's result, beside its data. A checkpoint resumes only with the same."""

    model: str = "HuggingFaceTB/SmolLM2-135M"
    steps: int | None = None
    epochs: int | None = None
    held_out: int | None = None
    batch: int = 4
    accumulate: int = 1
    length: int | None = None
    lr: float = 5e-5
    lora: int = 0
    weights: str = "float32"
    seed: int = 0
    state_bits: int | None = None
    weight_bits: int | None = None
    teacher: str | None = None
    version: int = 2
    """Of the checkpoints. A run keeps the one that it began with, which says how it reads data."""
