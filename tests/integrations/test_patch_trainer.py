"""patch_trainer on transformers' own trainers, beside their stock selves."""

import os
from functools import partial

import pytest
import torch
from torch import distributed
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

pytest.importorskip("peft", reason="needs `make finetune-environment`")

import peft
import transformers

from language_models import VOCABULARY, make_config, make_model
from onepass import optim
from onepass.integrations.transformers import patch, patch_trainer
from ranks import run_ranks
from support import assert_near
from tests.integrations.trainers import (
    assert_same_logs,
    logs_of,
    make_trainer,
    own_loss,
    rows_of_batches,
    run,
    settings,
)

strictly = partial(patch_trainer, layers=None, strict=True)


def assert_like_stock(make, tolerance=2e-3):
    stock = make()
    assert run(stock).makers
    patched = make()
    strictly(patched)
    assert not run(patched).makers
    assert_same_logs(logs_of(patched), logs_of(stock), tolerance)
    assert type(patched.optimizer.optimizer) is optim.AdamW
    return patched, stock


SCRIPTS = {
    "plain": {},
    "its own AdamW settings": {
        "adam_beta1": 0.5,
        "adam_beta2": 0.7,
        "adam_epsilon": 1e-3,
        "weight_decay": 5.0,
        "max_grad_norm": 0.01,
        "warmup_steps": 1,
        "optim": "adamw_torch",
    },
    "no clipping": {"max_grad_norm": 0},
    "smoothing": {"label_smoothing_factor": 0.2},
    "checkpointing": {"gradient_checkpointing": True},
    "its own loss": {"options": {"compute_loss_func": own_loss}},
}


@pytest.mark.parametrize("script", SCRIPTS)
def test_it_logs_and_learns_what_the_stock_trainer_does(script, device, tmp_path):
    patched, stock = assert_like_stock(partial(make_trainer, tmp_path, device, **SCRIPTS[script]))
    assert_near(patched.model.lm_head.weight, stock.model.lm_head.weight, 1e-3)


@pytest.mark.parametrize(
    ("precision", "device"),
    [
        ("bf16", "cpu"),
        *(pytest.param(own, "cuda", marks=pytest.mark.gpu) for own in ("bf16", "fp16")),
    ],
)
def test_mixed_precision(precision, device, tmp_path):
    assert_like_stock(partial(make_trainer, tmp_path, device, **{precision: True}), 3e-2)


def test_lora_on_a_model_that_is_patched_too(device, tmp_path):
    def make():
        adapter = peft.LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM")
        return make_trainer(tmp_path, device, peft.get_peft_model(make_model(), adapter))

    expected = logs_of(assert_like_stock(make)[1])
    strictly(trainer := make())
    patch(trainer.model)
    assert not run(trainer).makers
    assert_same_logs(logs_of(trainer), expected)


def test_a_sequence_to_sequence_trainer(device, tmp_path):
    def make():
        torch.manual_seed(0)
        config = make_config("bart", decoder_layers=1, encoder_ffn_dim=8, decoder_ffn_dim=8)
        return transformers.Seq2SeqTrainer(
            transformers.AutoModelForSeq2SeqLM.from_config(config),
            transformers.Seq2SeqTrainingArguments(
                **settings(tmp_path, device, label_smoothing_factor=0.1)
            ),
            train_dataset=rows,
            eval_dataset=rows,
        )

    rows = [row | {"decoder_input_ids": row["input_ids"][::-1]} for row in rows_of_batches()]
    assert_like_stock(make)


def test_a_vision_language_model(device, tmp_path):
    def make():
        torch.manual_seed(0)
        vision = make_config("clip_vision_model", image_size=8, patch_size=4, num_hidden_layers=1)
        config = transformers.LlavaConfig(
            vision_config=vision,
            text_config=make_config(),
            image_token_index=2,
            vision_feature_layer=-1,
        )
        model = transformers.LlavaForConditionalGeneration(config)
        return make_trainer(tmp_path, device, model, {"train_dataset": rows, "eval_dataset": rows})

    rows = [
        row | {"input_ids": [2] * 4 + row["input_ids"][4:], "pixel_values": torch.rand(3, 8, 8)}
        for row in rows_of_batches()
    ]
    assert_like_stock(make)


def test_its_bookkeeping_does_not_leave_the_gpu_idle(device, tmp_path):
    events = []

    class Recording(transformers.Trainer):
        def floating_point_ops(self, inputs):
            events.append("count")
            return super().floating_point_ops(inputs)

    trainer = make_trainer(tmp_path, device, kind=Recording)
    done = strictly(trainer)
    assert trainer.get_train_dataloader()._non_blocking == (device == "cuda")
    step = trainer.training_step

    def recorded_step(*args):
        loss = step(*args)
        events.append("wait for the loss")
        return loss

    trainer.training_step = recorded_step
    trainer.train()
    assert events == ["count", "wait for the loss"] * 6
    done.undo()
    assert not trainer.get_train_dataloader()._non_blocking


def test_metrics_get_real_logits(tmp_path):
    options = {"compute_metrics": lambda result: {"spread": float(result.predictions.std())}}
    stock, patched = (make_trainer(tmp_path, options=options) for _ in "ab")
    strictly(patched)
    assert patched.evaluate()["eval_spread"] == stock.evaluate()["eval_spread"]


@pytest.mark.parametrize("first", ["stock", "patched"])
def test_checkpoints_pass_between_the_two(first, device, tmp_path):
    trainers = [
        make_trainer(tmp_path, device, max_steps=4, save_strategy="steps", save_steps=2)
        for _ in "ab"
    ]
    strictly(trainers[first == "stock"])
    trainers[0].train()
    trainers[1].train(resume_from_checkpoint=tmp_path / "checkpoint-2")
    assert_near(*(trainer.model.lm_head.weight for trainer in trainers), 1e-3)


def test_an_eight_bit_adamw_becomes_ours_and_resumes(device, tmp_path):
    arguments = {"optim": "paged_adamw_8bit", "max_steps": 4, "save_strategy": "steps"}
    whole, resumed = (make_trainer(tmp_path, device, save_steps=2, **arguments) for _ in "ab")
    assert "AdamW with 8-bit state" in strictly(whole).report
    strictly(resumed)
    whole.train()
    resumed.train(resume_from_checkpoint=tmp_path / "checkpoint-2")
    assert resumed.optimizer.optimizer.state_bits == 8
    assert_near(resumed.model.lm_head.weight, whole.model.lm_head.weight)


@pytest.mark.parametrize("kind", [torch.optim.AdamW, optim.AdamW])
def test_an_adamw_given_as_a_class_keeps_its_meaning(kind, tmp_path):
    options = {"optimizer_cls_and_kwargs": (kind, {"eps": 1e-4})}
    strictly(trainer := make_trainer(tmp_path, options=options))
    optimizer = trainer.create_optimizer()
    rate = 1e-2 if kind is optim.AdamW else 1e-3  # the script's, or torch's own as without onepass
    assert (type(optimizer), optimizer.defaults["lr"]) == (optim.AdamW, rate)
    assert optimizer.defaults["eps"] == 1e-4


def test_a_mixture_of_experts_keeps_its_auxiliary_loss_when_compiled(tmp_path):
    def make(**arguments):
        model = make_model("mixtral", num_hidden_layers=1, experts_implementation="batched_mm")
        return make_trainer(tmp_path, model=model, max_steps=1, **arguments)

    stock, patched = make(), make(torch_compile=True, torch_compile_backend="eager")
    strictly(patched)
    stock.train()
    patched.train()
    assert_same_logs(logs_of(patched), logs_of(stock), 1e-4)


def test_another_optimiser_is_left_alone(tmp_path):
    stock, patched = (make_trainer(tmp_path, optim="adafactor", max_grad_norm=0.01) for _ in "ab")
    assert "optimiser: the script's own adafactor" in strictly(patched).report
    stock.train()
    patched.train()
    assert_same_logs(logs_of(patched), logs_of(stock))


def test_a_trainer_that_chooses_its_own_optimiser_keeps_it(tmp_path):
    trainer = make_trainer(tmp_path)
    trainer.get_optimizer_cls_and_kwargs = lambda *_: (torch.optim.SGD, {"lr": 0.1})
    strictly(trainer)
    assert type(trainer.create_optimizer()) is torch.optim.SGD


@pytest.mark.parametrize("is_added_later", [False, True])
def test_a_callback_still_sees_clipped_gradients(is_added_later, tmp_path):
    class Watcher(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            norms.append(float(torch.nn.utils.get_total_norm([p.grad for p in model.parameters()])))

    norms = []
    trainer = make_trainer(tmp_path, max_grad_norm=0.01)
    done = patch_trainer(trainer) if is_added_later else None
    trainer.add_callback(Watcher())
    done = done or patch_trainer(trainer)
    trainer.train()
    assert "clipping: stock, because Watcher.on_pre_optimizer_step" in done.report
    assert norms == pytest.approx([0.01] * 3, 1e-3)


def test_a_fallback_in_a_step_is_said_once_or_raises(tmp_path, capsys):
    def make():
        options = {"compute_loss_func": lambda outputs, *_, **__: outputs.logits.square().mean()}
        return make_trainer(tmp_path, options=options)

    done = patch_trainer(trainer := make())
    assert capsys.readouterr().out == done.report + "\n"
    trainer.train()
    line = "head: stock, because the logits were needed for `square`"
    assert (capsys.readouterr().out.count(line), done.report.count(line)) == (1, 1)
    strictly(trainer := make())
    with pytest.raises(RuntimeError, match=r"strict is set, but the head .* for `square`"):
        trainer.train()


def test_a_loss_that_avoids_the_head_is_noticed(tmp_path):
    trainer = make_trainer(tmp_path)
    trainer.compute_loss = lambda model, *_, **__: model.lm_head.weight.sum()
    strictly(trainer)
    with pytest.raises(RuntimeError, match="loss does not call the model's head"):
        trainer.train()


def test_strict_refuses_at_once_and_leaves_the_trainer_as_it_was(tmp_path):
    model = transformers.AutoModelForSequenceClassification.from_config(make_config())
    trainer = make_trainer(tmp_path, model=model)
    before = dict(vars(trainer))
    with pytest.raises(RuntimeError, match="LlamaForSequenceClassification has no language-model"):
        strictly(trainer)
    assert vars(trainer) == before


def test_it_affects_only_that_trainer_and_can_be_undone(tmp_path):
    trainer = make_trainer(tmp_path, label_smoothing_factor=0.1, max_steps=1)
    other = make_trainer(tmp_path, model=trainer.model, max_steps=1)
    before = dict(vars(trainer))
    modules = [set(vars(module)) for module in trainer.model.modules()]
    strictly(trainer)
    strictly(trainer).undo()
    assert vars(trainer) == before
    strictly(trainer)
    assert not run(trainer).makers
    assert [set(vars(module)) for module in trainer.model.modules()][1:] == modules[1:]
    assert run(other).makers
    assert type(other.optimizer.optimizer) is torch.optim.AdamW


@pytest.mark.parametrize(
    ("options", "exception", "pattern"),
    [
        ({"layers": "fast"}, ValueError, "layers is 'fast', expected 'auto', 'liger' or None"),
        ({"strict": "yes"}, TypeError, "strict is 'yes'"),
        ({"max_workspace_bytes": "1 GB"}, TypeError, "max_workspace_bytes is '1 GB'"),
    ],
)
def test_a_bad_option_is_named(options, exception, pattern, tmp_path):
    with pytest.raises(exception, match=pattern):
        patch_trainer(make_trainer(tmp_path), **options)
    with pytest.raises(TypeError, match="trainer is a LlamaForCausalLM, expected a Trainer"):
        patch_trainer(make_model())


def rows_of_many_lengths(padding, lengths=(20, 21, 17, 22, 19, 18)):
    """The last batch is short of a row."""
    return [
        {
            "input_ids": row,
            "labels": row,
            "attention_mask": (torch.arange(length) < length - padding).long(),
        }
        for length in lengths
        for row in torch.randint(3, VOCABULARY, (3, length), generator=torch.Generator())
    ][:-1]


@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.parametrize(("padding", "compilations"), [(0, 2), (2, 1)])
def test_changing_batches_do_not_keep_compiling_and_the_head_is_fused(
    padding, compilations, checkpoints, tmp_path
):
    def make(**arguments):
        return make_trainer(
            tmp_path,
            model=make_model(),
            options={"train_dataset": rows_of_many_lengths(padding)},
            train_sampling_strategy="sequential",
            gradient_checkpointing=checkpoints,
            **arguments,
        )

    (stock := make()).train()
    patched = make(torch_compile=True, torch_compile_backend="eager")
    torch._dynamo.reset()
    counts = torch._dynamo.utils.counters["stats"]
    before = counts["unique_graphs"]
    assert "compiled at its first step, in place of the whole model" in strictly(patched).report
    patched.train()
    assert counts["unique_graphs"] - before == 2 * compilations  # a block and the norm
    assert_same_logs(logs_of(patched), logs_of(stock))


@pytest.mark.gpu
@pytest.mark.parametrize("cap", [None, 2**26])
def test_a_gpu_compiles_the_layers_by_default(cap, tmp_path):
    stock, patched = (make_trainer(tmp_path, "cuda", make_model("llama", "cuda")) for _ in "ab")
    report = patch_trainer(patched, strict=True, max_workspace_bytes=cap).report
    assert "layers: each compiled" in report
    stock.train()
    patched.train()
    assert_same_logs(logs_of(patched), logs_of(stock))


@pytest.mark.gpu
def test_a_wide_model_is_compiled_once_for_long_and_short_batches(tmp_path):
    """On a GPU, the compiler would choose a norm's backward by the number of tokens."""

    def make():
        torch.manual_seed(0)
        sizes = {"hidden_size": 1536, "intermediate_size": 64, "num_hidden_layers": 1}
        config = transformers.LlamaConfig(vocab_size=VOCABULARY, num_attention_heads=12, **sizes)
        return make_trainer(
            tmp_path,
            "cuda",
            transformers.LlamaForCausalLM(config),
            {"train_dataset": rows_of_many_lengths(2, [1500, 1200, 100, 1400])},
            train_sampling_strategy="sequential",
            max_steps=2,
            learning_rate=1e-5,
        )

    (stock := make()).train()
    patched = make()
    torch._dynamo.reset()
    counts = torch._dynamo.utils.counters["stats"]
    before = counts["unique_graphs"]
    assert "layers: each compiled" in patch_trainer(patched, strict=True).report
    patched.train()
    assert counts["unique_graphs"] - before == 2  # a block and the norm
    assert_same_logs(logs_of(patched), logs_of(stock))


def check_ddp(folder):
    make = partial(make_trainer, folder, ddp_backend="gloo", label_smoothing_factor=0.1)
    patched, _ = assert_like_stock(make)
    assert type(patched.model_wrapped) is torch.nn.parallel.DistributedDataParallel
    weights = patched.model.lm_head.weight.detach().clone()
    distributed.broadcast(weights, 0)
    assert torch.equal(weights, patched.model.lm_head.weight)


def check_fsdp2(folder):
    def make():
        model = make_model(initializer_range=0.1)
        for unit in *model.model.layers, model:
            fully_shard(unit, mesh=DeviceMesh("cpu", [0, 1]), reshard_after_forward=True)
        # Accelerate shards only on GPUs, and would put DDP around this.
        model._is_accelerate_prepared = True
        return make_trainer(folder, model=model, ddp_backend="gloo", label_smoothing_factor=0.1)

    assert_like_stock(make)


def check_both(_device, folder):
    os.environ.update(dict.fromkeys(["RANK", "LOCAL_RANK"], str(distributed.get_rank())))
    os.environ.update(dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], "2"))
    check_ddp(folder)
    check_fsdp2(folder)


def test_two_ranks(tmp_path):
    run_ranks(check_both, 2, "cpu", tmp_path)
