"""Patched models under Trainer, Accelerate, DDP and FSDP2."""

import copy

import pytest
import torch
from torch import distributed
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.profiler import ProfilerActivity, profile

pytest.importorskip("peft", reason="needs `make finetune-environment`")

import accelerate
import transformers

from language_models import (
    LogitsWatch,
    assert_same_gradients,
    assert_trains_alike,
    gradients,
    make_batch,
    make_model,
    stock_and_patched,
)
from onepass import optim
from onepass.integrations.transformers import patch
from ranks import run_ranks
from support import assert_near
from tests.integrations.trainers import rows_of_batches, settings


def train(trainer):
    with LogitsWatch() as watch:
        trainer.train()
    logged = [[row["loss"], row["grad_norm"]] for row in trainer.state.log_history if "loss" in row]
    return torch.tensor(logged), watch


@pytest.mark.parametrize("is_mixed", [False, True])
def test_trainer_never_makes_the_logits(is_mixed, device, tmp_path):
    runs = []
    for model in stock_and_patched("gemma2", device, initializer_range=0.1):
        trainer = transformers.Trainer(
            model,
            transformers.TrainingArguments(**settings(tmp_path, device, bf16=is_mixed)),
            train_dataset=rows_of_batches(),
            compute_metrics=lambda result: {"spread": float(result.predictions.std())},
            optimizer_cls_and_kwargs=(optim.AdamW, {"lr": 1e-2}) if runs else None,
        )
        logged, watch = train(trainer)
        scores = trainer.evaluate(rows_of_batches())
        runs.append((logged, torch.tensor([scores["eval_loss"], scores["eval_spread"]]), watch))
    stock, patched = runs
    assert (bool(stock[2].makers), patched[2].makers, patched[2].fused_calls) == (True, [], 6)
    for ours, theirs in zip(patched[:2], stock[:2], strict=True):
        assert_near(ours, theirs, 1e-2 if is_mixed else 1e-4)


def largest_allocation(work):
    """The watch sees operators' results. This sees inside them too."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True) as trace:
        work()
    events = trace.profiler.kineto_results.events()
    return max(event.nbytes() for event in events if event.name() == "[memory]")


def test_no_allocation_under_trainer_is_as_large_as_the_logits(device, tmp_path):
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(50_000, (6, 64))]
    options, largest = settings(tmp_path, device, max_steps=1), []
    for wrap in (lambda model: model), (lambda model: patch(model, max_workspace_bytes=2**22)):
        model = wrap(make_model("llama", device, vocab_size=50_000))
        arguments = transformers.TrainingArguments(**options)
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        largest.append(largest_allocation(trainer.train))
    assert largest[0] >= 4 * 3 * 64 * 50_000
    assert largest[1] <= 2**22


@pytest.mark.parametrize("is_patched_first", [False, True])
def test_accelerates_cast_of_the_output(is_patched_first, device):
    accelerator = accelerate.Accelerator(mixed_precision="bf16", cpu=device == "cpu")
    stock, other = (make_model("granite", device, initializer_range=0.1) for _ in "ab")
    stock = accelerator.prepare(stock)
    patched = (
        accelerator.prepare(patch(other)) if is_patched_first else patch(accelerator.prepare(other))
    )
    batch = make_batch(device)
    assert_trains_alike(stock, patched, lambda model: model(**batch).loss, 3e-2)
    torch.testing.assert_close(patched(**batch).logits, stock(**batch).logits)
    bare = [accelerator.unwrap_model(model, keep_fp32_wrapper=False) for model in (stock, patched)]
    assert_trains_alike(bare[0], patch(bare[1]), lambda model: model(**batch).loss)


def mean_over_ranks(device, **model_settings):
    model = make_model("phi", device, **model_settings)
    outputs = [model(**make_batch(device, rank)) for rank in range(2)]
    (sum(output.loss for output in outputs) / 2).backward()
    return gradients(model), outputs[distributed.get_rank()]


def check_step(model, inner, device, tolerance=2e-5, **model_settings):
    expected, stock_output = mean_over_ranks(device, **model_settings)
    for _ in range(2):
        model.zero_grad()
        with LogitsWatch() as watch:
            output = model(**make_batch(device, distributed.get_rank()))
            output.loss.backward()
        assert (watch.makers, watch.fused_calls) == ([], 1)
    assert_near(output.loss, stock_output.loss, tolerance)
    assert_near(output.logits, stock_output.logits, tolerance)
    actual = gradients(inner)
    if model is inner:  # each rank checks its shards
        actual = {name: gradient.to_local() for name, gradient in actual.items()}
        expected = {name: own.chunk(2)[distributed.get_rank()] for name, own in expected.items()}
    assert_same_gradients(actual, expected, tolerance)


def check_ddp(device):
    for options in {}, {"find_unused_parameters": True}, {"static_graph": True}:
        model = make_model("phi", device)
        check_step(patch(DistributedDataParallel(model, **options)), model, device)


def check_fsdp(device):
    mesh = DeviceMesh(device, [0, 1])
    half = {"mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32)}
    for units, options, is_tied in [
        (lambda model: [], {}, True),
        (lambda model: [], {"reshard_after_forward": True}, False),
        (lambda model: [model.lm_head], {}, False),
        (lambda model: [[model.model.final_layernorm, model.lm_head]], {}, False),
        (lambda model: [model.lm_head], half, False),
    ]:
        model_settings = {"tie_word_embeddings": is_tied, "initializer_range": 0.1}
        model = patch(make_model("phi", device, **model_settings))
        for unit in *model.model.layers, *units(model), model:
            fully_shard(unit, mesh=mesh, **options)
        check_step(model, model, device, 4e-2 if options is half else 2e-5, **model_settings)

    frozen = make_model("phi", device)
    frozen.lm_head.requires_grad_(False)
    expected = frozen(**make_batch(device)).logits
    output = patch(fully_shard(copy.deepcopy(frozen), mesh=mesh))(**make_batch(device))
    output.loss.backward()
    assert_near(output.logits, expected)


def check_both(device, _folder):
    check_ddp(device)
    check_fsdp(device)


def test_ddp_and_fsdp2_give_what_one_stock_process_does(device, tmp_path):
    run_ranks(check_both, 2, device, tmp_path)
