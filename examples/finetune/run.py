"""A whole run: data, training with checkpoints, the saved model and the results."""

import statistics
import time
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tqdm import tqdm

import onepass
from examples.finetune import checkpoint
from examples.finetune.data import read_examples
from examples.finetune.folder import outputs_in
from examples.finetune.model import load_model, load_tokenizer, save_model
from examples.finetune.ranks import joined
from examples.finetune.results import Result, peak_bytes, reset_peak, write_results
from examples.finetune.settings import InputError, Settings
from examples.finetune.teacher import Teacher
from examples.finetune.trainer import Trainer
from examples.outputs import Outputs


@dataclass(frozen=True)
class Run:
    settings: Settings
    output: Path
    save_every: int
    restarts: bool
    checkpoints_gradients: bool

    def start(
        self, data: Path | None, format: str | None, device_type: str, compares: bool
    ) -> None:
        folders = {"onepass": self.output} | ({"stock": self.output / "stock"} if compares else {})
        models = [own / "model" for own in folders.values() if (own / "model").exists()]
        for option, base in ("--model", self.settings.model), ("--teacher", self.settings.teacher):
            if base and Path(base).exists() and any(own.samefile(base) for own in models):
                raise InputError(f"The result would overwrite {option}. Choose another --output.")
        outputs = {name: outputs_in(folder, self.settings) for name, folder in folders.items()}
        with joined(device_type) as ranks, ExitStack() as claims:
            tokenizer = load_tokenizer("--model", self.settings.model, self.settings.length)
            examples = read_examples(data, tokenizer, self.settings.length, format)
            ranks.say(examples.summary())
            teacher = Teacher(self.settings, tokenizer, ranks) if self.settings.teacher else None
            for own in outputs.values():
                ranks.on_first(
                    partial(checkpoint.check_names, own.folder, self._is_due, self.restarts)
                )
                ranks.on_first(partial(claims.enter_context, own.claimed()))
            results = {}
            for name, own in outputs.items():
                model = load_model(self.settings, ranks, self.checkpoints_gradients)
                trainer = Trainer(model, examples, self.settings, ranks, name == "stock", teacher)
                results[name] = self._train(trainer, name, own)
                save_model(model, tokenizer, own.draft / "model", ranks)
                if ranks.is_first and name == "onepass":
                    write_results(results, own.draft)
                ranks.on_first(own.publish)
                ranks.say(f"{name}: {results[name].summary()}")
                del model, trainer
                onepass.memory.release_host_memory()  # or the next run's peak would count this one
            if compares:
                pairs = zip(*(result.losses for result in results.values()), strict=True)
                ranks.say(f"The losses differ by at most {max(abs(a - b) for a, b in pairs):.1e}.")
                if ranks.is_first:
                    write_results(results, outputs["onepass"].draft)
                ranks.on_first(partial(outputs["onepass"].publish, keeps_the_rest=True))
            ranks.say(f"The model and losses.png are in {self.output}")

    def _is_due(self, step: int) -> bool:
        """Whether a checkpoint follows this step."""
        steps = self.settings.steps
        return step == steps or (step < steps and step % self.save_every == 0)

    def _train(self, trainer: Trainer, name: str, outputs: Outputs) -> Result:
        ranks, steps = trainer.ranks, self.settings.steps
        if self.restarts:
            ranks.on_first(partial(checkpoint.delete_all, outputs.folder))
        elif saved := checkpoint.saved_in(outputs.folder):
            checkpoint.resume(trainer, saved[-1])
            ranks.say(f"{name}: resuming after step {len(trainer.losses)}")

        rates, peak, done = [], 0, len(trainer.losses)
        with tqdm(desc=name, total=steps, initial=done, disable=not ranks.is_first) as progress:
            for step in range(done + 1, steps + 1):
                reset_peak(ranks.device)  # a checkpoint's copies do not count
                start = time.perf_counter()
                rates.append(trainer.step() / (time.perf_counter() - start))
                peak, loss = max(peak, peak_bytes(ranks.device)), trainer.losses[-1]
                status = f"loss {loss:.3f}, {rates[-1]:,.0f} tokens/s, peak {peak / 2**30:.2f} GiB"
                progress.set_postfix_str(status, refresh=False)
                progress.update()
                if self._is_due(step):
                    checkpoint.save(trainer, outputs)
        return Result(trainer.losses, statistics.median(rates) if rates else None, peak or None)
