"""What defines a run, and the error for what its user must put right."""

from dataclasses import dataclass


class InputError(Exception):
    """Reported as its message, with no traceback."""


@dataclass(frozen=True)
class Settings:
    """A checkpoint resumes only under the same settings."""

    correction: str = "onepass"
    steps: int = 30_000
    seed: int = 0
    downscale: int = 1
    hold_out_every: int = 8
    device: str = "cuda"
    start: str = "fitted"
    """Of onepass's camera model: "fitted" to the photos first, or "plain" like NVIDIA's."""
