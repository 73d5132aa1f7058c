"""A whole training step in a real trainer, with each contender's one line.

Each contender has a process of its own, since Liger changes transformers' modules for good and the
compiler would reuse another's work.
"""

# transformers is optional, so its types are not known.
# ruff: noqa: ANN401

import importlib.util
import multiprocessing
import re
import statistics
import tempfile
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from importlib import import_module
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from benchmarks.harness import OURS, markdown
from benchmarks.linear_loss import LEAN, LEAN_BYTES
from onepass.integrations.transformers import patch_trainer

NAME = "training step, Llama-3.2-1B"
IS_AVAILABLE = importlib.util.find_spec("transformers") is not None
STOCK, TRL = "stock", "TRL's SFTTrainer"
LLAMA = {
    "vocab_size": 128_256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}
_WARM_UP_STEPS, _TIMED_STEPS = 4, 11


@dataclass(frozen=True)
class Contender:
    patch: dict[str, Any] | None = None
    """patch_trainer's options, if it is called."""
    arguments: dict[str, Any] = field(default_factory=dict)
    baseline: str = STOCK
    needs: tuple[str, ...] = ()


CONTENDERS = {
    STOCK: Contender(),
    OURS: Contender({}),
    LEAN: Contender({"max_workspace_bytes": LEAN_BYTES}),
    f"{OURS}, torch_compile=True": Contender({}, {"torch_compile": True}),
    f"{OURS}, Liger's layers": Contender({"layers": "liger"}, needs=("liger_kernel",)),
    f"{OURS}, stock layers": Contender({"layers": None}),
    "Liger": Contender(None, {"use_liger_kernel": True}, needs=("liger_kernel",)),
    TRL: Contender(baseline=TRL, needs=("trl", "datasets")),
    f"{OURS}, in {TRL}": Contender({}, baseline=TRL, needs=("trl", "datasets")),
}


class Run(NamedTuple):
    wall_seconds: float
    warm_up_seconds: float
    peak_bytes: int
    loss: float
    gradient_norm: float


@dataclass(frozen=True)
class StepMeasurement:
    contender: str
    wall_seconds: float
    speed_up: float
    """Over the stock trainer of its kind."""
    warm_up_seconds: float
    peak_bytes: int
    """Of everything, with the weights and the optimiser's state."""
    loss: float
    error: float
    """Of the first step's gradient norm, relative to the stock one."""


def random_llama(config: Mapping[str, Any], device: torch.device) -> Any:
    import transformers

    torch.manual_seed(0)
    with device:
        return transformers.AutoModelForCausalLM.from_config(
            transformers.LlamaConfig(**config), dtype=torch.bfloat16
        )


def train_by_the_clock(trainer: Any) -> list[float]:
    """The time at which training began, and then the time at which each step ended."""
    import transformers

    # The trainer waits for each step's loss, so the clock follows the GPU.
    times: list[float] = []
    clock = transformers.TrainerCallback()
    clock.on_train_begin = clock.on_step_end = lambda *_, **__: times.append(time.perf_counter())
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.add_callback(clock)
    trainer.train()
    return times


def _make_trainer(
    contender: Contender, folder: str, device: torch.device, config: Mapping[str, Any], shape: Any
) -> Any:
    import transformers

    model = random_llama(config, device)
    (batch, length), steps = shape, _WARM_UP_STEPS + _TIMED_STEPS
    rows = torch.randint(1, config["vocab_size"], (steps * batch, length))
    arguments = contender.arguments | {
        "per_device_train_batch_size": batch,
        "max_steps": steps,
        "learning_rate": 1e-5,
        "logging_first_step": True,
        "logging_steps": steps,
        "save_strategy": "no",
        "disable_tqdm": True,
        "use_cpu": device.type == "cpu",
    }
    if contender.baseline == STOCK:
        data = [{"input_ids": row, "labels": row} for row in rows]
        settings = transformers.TrainingArguments(folder, **arguments)
        return transformers.Trainer(model, settings, train_dataset=data)
    trl, tokenizers = import_module("trl"), import_module("tokenizers")
    padding_alone = tokenizers.Tokenizer(tokenizers.models.WordLevel({"</s>": 0}, "</s>"))
    return trl.SFTTrainer(
        model,
        trl.SFTConfig(folder, max_length=length, **arguments),
        train_dataset=import_module("datasets").Dataset.from_dict({"input_ids": rows.tolist()}),
        processing_class=transformers.PreTrainedTokenizerFast(
            tokenizer_object=padding_alone, eos_token="</s>", pad_token="</s>"
        ),
    )


def run(
    contender: Contender,
    device: torch.device,
    config: Mapping[str, Any] = LLAMA,
    shape: tuple[int, int] = (4, 2048),
) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        trainer = _make_trainer(contender, folder, device, config, shape)
        if contender.patch is not None:
            patch_trainer(trainer, strict=True, **contender.patch)
        times = train_by_the_clock(trainer)
    first = trainer.state.log_history[0]
    return Run(
        statistics.median(end - start for start, end in pairwise(times[_WARM_UP_STEPS:])),
        times[_WARM_UP_STEPS] - times[0],
        torch.cuda.max_memory_allocated() if device.type == "cuda" else 0,
        first["loss"],
        first["grad_norm"],
    )


def compare(runs: Mapping[str, Run]) -> list[StepMeasurement]:
    return [
        StepMeasurement(
            name,
            own.wall_seconds,
            (baseline := runs[CONTENDERS[name].baseline]).wall_seconds / own.wall_seconds,
            own.warm_up_seconds,
            own.peak_bytes,
            own.loss,
            abs(own.gradient_norm / baseline.gradient_norm - 1),
        )
        for name, own in runs.items()
    ]


def measure(device: torch.device, wanted_peers: re.Pattern[str]) -> list[StepMeasurement]:
    wanted = [
        name
        for name, contender in CONTENDERS.items()
        if (name == OURS or wanted_peers.search(name))
        and all(map(importlib.util.find_spec, contender.needs))
    ]
    torch.cuda.empty_cache()
    runs = {}
    for name in dict.fromkeys(own for each in wanted for own in (CONTENDERS[each].baseline, each)):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            runs[name] = pool.submit(run, CONTENDERS[name], device).result()
    return compare(runs)


def as_table(measurements: Sequence[StepMeasurement]) -> str:
    header = "Work|Contender|Wall, ms|Speed-up|First steps, s|Peak, GiB|Loss|Error"
    rows = [
        [
            NAME,
            row.contender,
            f"{row.wall_seconds * 1e3:.1f}",
            f"{row.speed_up:.3f}",
            f"{row.warm_up_seconds:.1f}",
            f"{row.peak_bytes / 2**30:.2f}",
            f"{row.loss:.5f}",
            f"{row.error:.1e}",
        ]
        for row in measurements
    ]
    return markdown([header.split("|"), *rows])
