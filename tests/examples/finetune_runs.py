"""Runs the fine-tuning example on a tiny model."""

import json

import peft
import pytest
import transformers

from examples.finetune.__main__ import main
from examples.finetune.trainer import Trainer
from language_models import make_model, make_tokenizer

SUMS = [{"prompt": f"{a} + {b} =", "completion": f" {a + b}" * b} for a in range(5) for b in (1, 7)]


def as_lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


class Command:
    def __init__(self, folder, device="cpu", family="llama"):
        pytest.importorskip("datasets", reason="needs `make finetune-environment`")
        self.folder, self.data, self.model = folder, folder / "my [sums] $1.jsonl", folder / "base"
        self.data.write_text(as_lines(SUMS))
        make_model(family, tie_word_embeddings=True, initializer_range=0.1).save_pretrained(
            self.model
        )
        make_tokenizer().save_pretrained(self.model)
        self.common = [self.data, "--model", self.model, "--device", device]
        self.common += ["--steps", "6", "--length", "32", "--lr", "1e-2", "--save-every", "2"]

    def arguments(self, output, flags=""):
        return [*map(str, self.common), "--output", str(self.folder / output), *flags.split()]

    def run(self, output, flags=""):
        main(self.arguments(output, flags))
        return self.results(output)

    def results(self, output):
        return json.loads((self.folder / output / "results.json").read_text())

    def weights(self, output):
        """Through the ordinary loaders, with any adapter merged."""
        folder = self.folder / output / "model"
        if (folder / "adapter_config.json").exists():
            return (
                peft.AutoPeftModelForCausalLM.from_pretrained(folder)
                .merge_and_unload()
                .state_dict()
            )
        return transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict()


def interrupt(command, output, flags, monkeypatch):
    step = Trainer.step

    def interrupted(trainer):
        if len(trainer.losses) == 3:
            raise KeyboardInterrupt
        return step(trainer)

    with monkeypatch.context() as context:
        context.setattr(Trainer, "step", interrupted)
        with pytest.raises(SystemExit, match="Interrupted"):
            command.run(output, flags)
