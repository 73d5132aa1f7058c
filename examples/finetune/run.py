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
from examples.finetune.model import context_length, load_model, load_tokenizer, save_model
from examples.finetune.plan import Plan
from examples.finetune.ranks import Ranks, joined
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
            settings = self._settings_to_use(ranks)
            context, tokenizer = context_length(settings), load_tokenizer("--model", settings.model)
            examples, summary = read_examples(data, format, tokenizer, settings, context)
            ranks.say(summary)
            plan = Plan(len(examples), settings, ranks.count)
            ranks.say(plan.summary())
            teacher = Teacher(settings, tokenizer, ranks) if settings.teacher else None
            is_due = partial(self._is_due, plan.steps)
            for own in outputs.values():
                ranks.on_first(partial(checkpoint.check_names, own.folder, is_due, self.restarts))
                ranks.on_first(partial(claims.enter_context, own.claimed()))
            results = {}
            for name, own in outputs.items():
                model = load_model(settings, ranks, self.checkpoints_gradients)
                trainer = Trainer(model, examples, settings, ranks, name == "stock", teacher)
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

    def _settings_to_use(self, ranks: Ranks) -> Settings:
        if self.restarts:
            return self.settings
        settings = checkpoint.as_begun(self.output, self.settings)
        if settings.version != self.settings.version:
            ranks.say(
                f"An earlier onepass began the run in {self.output}. It goes on with the defaults "
                "of that time, and reads no weights or tools. --restart begins a new run."
            )
        return settings

    def _is_due(self, steps: int, step: int) -> bool:
        """Whether a checkpoint follows this step."""
        return step == steps or (step < steps and step % self.save_every == 0)

    def _train(self, trainer: Trainer, name: str, outputs: Outputs) -> Result:
        ranks, steps = trainer.ranks, trainer.plan.steps
        if self.restarts:
            ranks.on_first(partial(checkpoint.delete_all, outputs.folder))
        elif saved := checkpoint.saved_in(outputs.folder):
            checkpoint.resume(trainer, saved[-1])
            ranks.say(f"{name}: resuming after step {len(trainer.losses)}")

        rates, peak, done = [], 0, len(trainer.losses)
        if not done:
            _evaluate_if_due(trainer, name)
        with tqdm(desc=name, total=steps, initial=done, disable=not ranks.is_first) as progress:
            for step in range(done + 1, steps + 1):
                reset_peak(ranks.device)  # a checkpoint's copies do not count
                start = time.perf_counter()
                rates.append(trainer.step() / (time.perf_counter() - start))
                peak, loss = max(peak, peak_bytes(ranks.device)), trainer.losses[-1]
                status = f"loss {loss:.3f}, {rates[-1]:,.0f} tokens/s, peak {peak / 2**30:.2f} GiB"
                progress.set_postfix_str(status, refresh=False)
                progress.update()
                _evaluate_if_due(trainer, name)
                if self._is_due(steps, step):
                    checkpoint.save(trainer, outputs)
        rate = statistics.median(rates) if rates else None
        return Result(trainer.losses, rate, peak or None, trainer.held_out_losses)


def _evaluate_if_due(trainer: Trainer, name: str) -> None:
    if trainer.plan.evaluates_after(len(trainer.losses)):
        trainer.evaluate()
        step, loss = trainer.held_out_losses[-1]
        if trainer.ranks.is_first:
            tqdm.write(f"{name}: held-out loss {loss:.3f} after step {step}")
