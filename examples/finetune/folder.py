"""What a run writes into its folder, and what must not be there before it starts."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from examples.finetune import checkpoint
from examples.finetune.results import has_results
from examples.finetune.settings import Settings
from examples.outputs import Outputs

# What `from_pretrained` would read. Other files beside the model, such as notes, do no harm.
_MODEL = [
    "model/adapter_*",
    "model/added_tokens.json",
    "model/chat_template.jinja",
    "model/config.json",
    "model/generation_config.json",
    "model/merges.txt",
    "model/model*.safetensors*",
    "model/special_tokens_map.json",
    "model/tokenizer*",
    "model/vocab.*",
]
_ADAPTER_CARD = "model/README.md"
_RESULTS = ["losses.png", "results.json"]


def _unrecorded(folder: Path) -> Iterator[Path]:
    """The model is written after the last checkpoint, and the results after the model."""
    patterns = _RESULTS if has_results(folder) else []
    if patterns or checkpoint.is_finished(folder):
        patterns = [*patterns, *_MODEL]
        if (folder / "model/adapter_config.json").exists():
            yield folder / _ADAPTER_CARD
    for pattern in patterns:
        yield from folder.glob(pattern)


def outputs_in(folder: Path, settings: Settings) -> Outputs:
    patterns = _MODEL + _RESULTS + ([_ADAPTER_CARD] if settings.lora else [])
    return Outputs(folder, "finetune", patterns, partial(_unrecorded, folder))
