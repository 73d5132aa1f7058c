"""A whole run: data, training with checkpoints, the saved model and the results."""

import shutil
import statistics
import time
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

import onepass
from examples.finetune import checkpoint
from examples.finetune.data import read_examples
from examples.finetune.model import load_model, load_tokenizer, save_model
from examples.finetune.ranks import joined
from examples.finetune.results import Result, peak_bytes, reset_peak, write_results
from examples.finetune.settings import InputError, Settings
from examples.finetune.trainer import Trainer


@dataclass(frozen=True)
class Run:
    settings: Settings
    output: Path
    save_every: int
    restarts: bool
    checkpoints_gradients: bool

    def start(self, data: Path | None, device_type: str, compares: bool) -> None:
        folders = {"onepass": self.output} | ({"stock": self.output / "stock"} if compares else {})
        if Path(self.settings.model) in [(own / "model").resolve() for own in folders.values()]:
            raise InputError("The result would overwrite --model. Choose another --output.")
        with joined(device_type) as ranks:
            tokenizer = load_tokenizer(self.settings)
            examples = read_examples(data, tokenizer, self.settings.length)
            ranks.say(examples.summary())
            results = {}
            for name, folder in folders.items():
                model = load_model(self.settings, ranks, self.checkpoints_gradients)
                trainer = Trainer(model, examples, self.settings, ranks, name == "stock")
                results[name] = self._train(trainer, name, folder)
                save_model(model, tokenizer, folder / "model", ranks)
                ranks.say(f"{name}: {results[name].summary()}")
                del model, trainer
                onepass.memory.release_host_memory()  # or the next run's peak would count this one
            if compares:
                pairs = zip(*(result.losses for result in results.values()), strict=True)
                ranks.say(f"The losses differ by at most {max(abs(a - b) for a, b in pairs):.1e}.")
            if ranks.is_first:
                write_results(results, self.output)
            ranks.say(f"The model and losses.png are in {self.output}")

    def _train(self, trainer: Trainer, name: str, folder: Path) -> Result:
        ranks, steps, saved = trainer.ranks, self.settings.steps, checkpoint.saved_in(folder)
        folder.mkdir(parents=True, exist_ok=True)
        ranks.wait()
        if saved and not self.restarts:
            checkpoint.resume(trainer, saved[-1])
            ranks.say(f"{name}: resuming after step {len(trainer.losses)}")
        elif ranks.is_first:
            for path in saved:
                shutil.rmtree(path)
        ranks.wait()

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
                if step % self.save_every == 0 or step == steps:
                    checkpoint.save(trainer, folder)
        return Result(trainer.losses, statistics.median(rates) if rates else None, peak or None)
