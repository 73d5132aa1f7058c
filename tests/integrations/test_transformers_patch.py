"""Patched Hugging Face models beside stock ones."""

import copy
import gc
import inspect
import io
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate

import pytest
import torch
from torch import nn
from torch.profiler import profile

pytest.importorskip("peft", reason="needs `make finetune-environment`")

import peft
import transformers
from accelerate.hooks import AlignDevicesHook, add_hook_to_module

import onepass
from language_models import (
    FAMILIES,
    LENGTH,
    VOCABULARY,
    LogitsWatch,
    assert_trains_alike,
    make_batch,
    make_config,
    make_model,
    stock_and_patched,
)
from onepass.integrations.transformers import patch, unpatch
from support import assert_near


def plain_loss(model):
    return model(**make_batch(next(model.parameters()).device)).loss


def is_fused(model):
    with LogitsWatch() as watch:
        plain_loss(model)
    return watch.fused_calls == 1


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_keeps_its_loss_and_gradients(family, is_tied, device):
    stock, patched = stock_and_patched(family, device, tie_word_embeddings=is_tied)
    assert (
        patched.get_output_embeddings().weight is patched.get_input_embeddings().weight
    ) == is_tied
    assert_trains_alike(stock, patched, plain_loss)


@pytest.mark.parametrize("family", ["llama", "gemma2", "mixtral"])
def test_gradient_accumulation_with_checkpointing(family, device):
    batches = [make_batch(device, seed) for seed in range(3)]
    total = sum((batch["labels"][:, 1:] != -100).sum() for batch in batches)
    models = stock_and_patched(family, device)
    for model in models:
        model.gradient_checkpointing_enable({"use_reentrant": family == "gemma2"})

    def accumulated(model):
        model(**batches[0], num_items_in_batch=total).loss.backward()
        model(**batches[1], num_items_in_batch=int(total)).loss.backward()
        return model(**batches[2], num_items_in_batch=total, return_dict=False)[0]

    assert_trains_alike(*models, accumulated)


@pytest.mark.parametrize("kept", [0, 15, torch.arange(1, 20)], ids=["all", "last", "indices"])
def test_shift_labels_and_logits_to_keep(kept, device):
    batch = make_batch(device)
    where = slice(-kept, None) if isinstance(kept, int) else kept
    options = {"logits_to_keep": kept, "shift_labels": batch["labels"][:, where].contiguous()}
    assert_trains_alike(*stock_and_patched("llama", device), lambda m: m(**batch, **options).loss)


@pytest.mark.parametrize("family", ["phi", "gemma2"])
@pytest.mark.parametrize("uses_autocast", [False, True])
def test_bfloat16(family, uses_autocast, device):
    models = stock_and_patched(family, device, initializer_range=0.1)

    def loss_of(model):
        with torch.autocast(device, torch.bfloat16, enabled=uses_autocast):
            return plain_loss(model if uses_autocast else model.bfloat16())

    assert_trains_alike(*models, loss_of, 3e-2)


ADAPTERS = {
    "elsewhere": {"target_modules": ["q_proj", "v_proj"]},
    "on the head": {"target_modules": ["q_proj", "lm_head"], "lora_dropout": 0.2},
    "on the head, with a bias": {"target_modules": ["lm_head"], "lora_bias": True},
    "saved head": {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
    "trainable tokens": {
        "target_modules": ["q_proj"],
        "trainable_token_indices": {"lm_head": [5, 9]},
    },
    "DoRA on the head": {"target_modules": ["lm_head"], "use_dora": True},
}


def with_adapter(model, name):
    torch.manual_seed(2)
    config = peft.LoraConfig(r=3, lora_alpha=5, task_type="CAUSAL_LM", **ADAPTERS[name])
    adapted = peft.get_peft_model(model, config)
    for parameter in adapted.parameters():
        if parameter.requires_grad:  # or the adapter would add nothing
            parameter.detach().add_(0.2 * torch.randn_like(parameter))
    return adapted


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("is_patched_first", [False, True])
@pytest.mark.parametrize("family", ["phi", "gemma2"])
@pytest.mark.parametrize("adapter", ADAPTERS)
def test_peft(adapter, family, is_patched_first, device):
    stock, other = make_model(family, device), make_model(family, device)
    patched = (
        with_adapter(patch(other), adapter)
        if is_patched_first
        else patch(with_adapter(other, adapter))
    )
    fuses = adapter != "DoRA on the head"
    assert_trains_alike(with_adapter(stock, adapter), patched, plain_loss, is_fused=fuses)


def test_a_float32_adapter_on_a_bfloat16_head(device):
    models = stock_and_patched("llama", device, initializer_range=0.1)
    adapted = [with_adapter(model.bfloat16(), "on the head") for model in models]
    assert_trains_alike(*adapted, plain_loss, 3e-2)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, forward):
        return forward(logits)

    @staticmethod
    def backward(ctx, upstream):
        return -upstream, None


def edited_in_place(logits):
    doubled = logits * 2
    logits[..., 0] = -5
    logits[0].mul_(3)
    return Reversed.apply(logits, torch.clone) + doubled


def hooked_afterwards(logits):
    doubled = logits * 2
    logits.register_hook(lambda gradient: 3 * gradient)
    return doubled


def reshaped_in_place(logits):
    logits.transpose_(0, 1)
    assert logits.shape[0] == LENGTH
    return logits.transpose(0, 1).contiguous()


def partly_constant(logits):
    with torch.no_grad():
        constant = logits * 2
    return logits + constant


KNOWN_STEPS = {
    "scales around a cap": lambda z: (0.5 * z).tanh().mul(3).div(2).contiguous().clone(),
    "an offset": lambda z: z * 0.5 + torch.arange(VOCABULARY, device=z.device)[None] / 50,
    "a constant part": partly_constant,
    "a sum": lambda z: z * 0.3 + z,
    "reshapes": lambda z: z.flatten(0, 1).reshape(z.shape)[:, :],
}
UNKNOWN_STEPS = {
    "an offset for each token": lambda z: z + torch.rand(LENGTH, 1, device=z.device),
    "an offset after a cap": lambda z: z.tanh() + torch.arange(VOCABULARY, device=z.device) / 50,
    "a number over them": lambda z: 1 / (z * 0.01 + 1),
    "a negative scale": lambda z: z * -1,
    "two caps": lambda z: (3 * z.tanh()).tanh(),
    "a capped sum": lambda z: z.tanh() + z,
    "a square": lambda z: z * z,
    "a rounded quotient": lambda z: z + torch.div(z, 2, rounding_mode="floor"),
    "a weighted sum": lambda z: torch.add(z, z, alpha=2),
    "a broadcast sum": lambda z: z + z[:1],
    "integers": lambda z: z + z.to(torch.int32).float(),
    "a flip": lambda z: z.flip(-1),
    "a custom function": lambda z: Reversed.apply(z, lambda own: own * 2),
    "a custom identity": lambda z: Reversed.apply(z, lambda own: own),
    "a detached part": lambda z: z + z.detach(),
    "changes in place": edited_in_place,
    "a change through data": lambda z: (z.data.mul_(2), z)[1],
    "a shape changed in place": reshaped_in_place,
    "a hook": hooked_afterwards,
}


@pytest.mark.parametrize("name", KNOWN_STEPS | UNKNOWN_STEPS)
def test_whatever_a_model_does_to_its_logits(name, device):
    models, step = stock_and_patched("phi", device), (KNOWN_STEPS | UNKNOWN_STEPS)[name]
    for model in models:
        model.lm_head.register_forward_hook(lambda _, __, logits: step(logits))
    assert_trains_alike(*models, plain_loss, is_fused=name in KNOWN_STEPS)


def shifted_by_hand(logits, labels, **options):
    rows = logits[..., :-1, :].contiguous().view(-1, VOCABULARY)
    return nn.CrossEntropyLoss(**options)(rows, labels[..., 1:].reshape(-1))


LOSSES = {
    "smoothed": (True, lambda z, y: shifted_by_hand(z, y, label_smoothing=0.2, reduction="sum")),
    "per token": (True, lambda z, y: shifted_by_hand(z, y, reduction="none").square().mean()),
    "weighted": (False, lambda z, y: shifted_by_hand(z, y, weight=torch.rand(VOCABULARY).to(z))),
    "classes second": (False, lambda z, y: nn.functional.cross_entropy(z.transpose(1, 2), y)),
    "fewer classes": (False, lambda z, y: nn.functional.cross_entropy(z[0, :, 1:], y[0] % 9)),
    "onepass's own": (False, onepass.losses.cross_entropy),
    "with a z-loss": (None, lambda z, y: shifted_by_hand(z, y) + z.logsumexp(-1).square().mean()),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_models_own_loss_function(name, device):
    models, (fuses, loss) = stock_and_patched("llama", device), LOSSES[name]
    for model in models:
        model.loss_function = lambda logits, labels, **_: loss(logits, labels)
    assert_trains_alike(*models, plain_loss, is_fused=fuses)


@pytest.mark.parametrize("family", ["phi", "gemma2"])
def test_the_caller_may_add_a_loss_on_the_logits(family, device):
    def loss_of(model):
        output = model(**make_batch(device))
        return output.loss + output.logits.square().mean()

    assert_trains_alike(*stock_and_patched(family, device), loss_of, is_fused=None)


READERS = {
    "argmax": lambda z: z.argmax(-1),
    "numpy": lambda z: torch.from_numpy(z.detach().cpu().numpy()),
    "tolist": lambda z: torch.tensor(z.tolist()),
    "pickle": lambda z: pickle.loads(pickle.dumps(z)).detach(),
    "address": lambda z: torch.tensor(z.data_ptr() == z.detach().data_ptr() != 0),
    "inference": torch.inference_mode()(lambda z: z.float()[:, 1:].softmax(-1)),
}


@pytest.mark.parametrize("reader", READERS)
def test_logits_read_after_the_step_are_those_of_before_it(reader, device):
    results = []
    for model in stock_and_patched("gemma2", device):
        output = model(**make_batch(device))
        output.loss.backward()
        for parameter in model.parameters():
            parameter.data.add_(1)
        results.append(READERS[reader](output.logits))
        assert repr(output.logits).startswith("tensor([[[")
    torch.testing.assert_close(*results)


def test_a_frozen_head_is_not_copied_and_must_not_change():
    model = patch(make_model())
    model.lm_head.requires_grad_(False)
    output = model(**make_batch())
    model.lm_head.weight.add_(1)
    with pytest.raises(RuntimeError, match="the head's weight has changed"):
        output.logits.sum()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_is_fused_too(mode, device):
    stock, patched = stock_and_patched("gemma2", device)
    with mode():
        expected = stock(**make_batch(device))
        with LogitsWatch() as watch:
            output = patched(**make_batch(device))
    assert not watch.makers
    assert_near(output.loss, expected.loss)
    assert torch.equal(output.logits, expected.logits)


def test_unread_logits_hold_no_more_than_real_ones():
    """With fewer tokens than the model is wide, they are smaller than a copy of the head."""
    tokens, held = torch.randint(3, VOCABULARY, (1, 8)), []
    for model in stock_and_patched(hidden_size=256, num_hidden_layers=1):
        with profile(profile_memory=True, acc_events=True) as trace:
            output = model(tokens, labels=tokens, use_cache=False)
            output.loss.backward()
        events = trace.profiler.kineto_results.events()
        changes = sorted(
            (own.start_ns(), own.nbytes()) for own in events if own.name() == "[memory]"
        )
        model.lm_head.weight.data.zero_()
        held.append((max(accumulate(size for _, size in changes)), output.logits.detach()))
        del output
    assert held[1][0] <= held[0][0] + 8 * 256 * 4 * 3  # the hidden states, and a few small results
    assert torch.equal(held[1][1], held[0][1])


def test_a_patched_model_is_freed_without_the_garbage_collector():
    model = patch(make_model())
    plain_loss(model).backward()
    references = weakref.ref(model), weakref.ref(model.lm_head)
    gc.disable()
    try:
        del model
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("kind", "family", "settings"),
    [
        ("AutoModelForMaskedLM", "bert", {}),
        ("AutoModelForSeq2SeqLM", "bart", {"decoder_layers": 1, "encoder_ffn_dim": 8}),
    ],
)
def test_masked_and_sequence_to_sequence_models(kind, family, settings, device):
    stock = getattr(transformers, kind).from_config(make_config(family, **settings)).to(device)
    if family == "bart":
        stock.final_logits_bias.normal_()
    assert_trains_alike(stock, patch(copy.deepcopy(stock)), plain_loss, 1e-4)


@pytest.mark.gpu
def test_a_head_on_another_device():
    def spread():
        model = make_model()
        add_hook_to_module(model.lm_head, AlignDevicesHook("cuda"))
        return add_hook_to_module(model, AlignDevicesHook(io_same_device=True))

    assert_trains_alike(spread(), patch(spread()), plain_loss)


def test_generation_and_saving_are_as_before(device, tmp_path):
    batch, results = make_batch(device), []
    for name, model in zip("ab", stock_and_patched("gemma2", device), strict=True):
        plain_loss(model).backward()
        unlabelled = model(batch["input_ids"]).logits
        assert type(unlabelled) is torch.Tensor
        model.eval()
        text = model.generate(batch["input_ids"][:1, :5], max_new_tokens=4, do_sample=False)
        model.save_pretrained(tmp_path / name)
        files = {path.name: path.read_bytes() for path in (tmp_path / name).iterdir()}
        results.append(([unlabelled, text], files, inspect.signature(model.forward)))
    torch.testing.assert_close(results[0][0], results[1][0], rtol=0, atol=0)
    assert results[0][1:] == results[1][1:]


def test_unpatching_leaves_nothing():
    model = make_model()
    before = [set(vars(module)) for module in model.modules()]
    assert patch(patch(model)) is model
    assert is_fused(model)
    assert unpatch(unpatch(model)) is model
    assert not is_fused(model)
    assert [set(vars(module)) for module in model.modules()] == before


def test_other_wrappers_of_forward_stay():
    model, calls = make_model(), []

    def wrap(name):
        inner = model.forward
        model.forward = lambda **batch: calls.append(name) or inner(**batch)

    wrap("earlier")
    patch(model)
    wrap("later")
    fused = [is_fused(model), is_fused(unpatch(model)), is_fused(patch(model))]
    assert (fused, calls) == ([True, False, True], ["later", "earlier"] * 3)


def test_copies_use_their_own_weights():
    model, file = patch(make_model()), io.BytesIO()
    expected, copied = plain_loss(model), copy.deepcopy(model)
    torch.save(model, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    replica = model._replicate_for_data_parallel()
    model.lm_head.weight.detach().zero_()
    for other in copied, loaded:
        assert_near(plain_loss(other), expected)
    assert (is_fused(copied), is_fused(loaded), is_fused(model)) == (True, True, True)
    assert replica.forward.__self__ is replica


def test_a_vocabulary_resized_after_patching():
    models = stock_and_patched(vocab_size=100)
    for model in models:
        torch.manual_seed(0)
        model.resize_token_embeddings(VOCABULARY, mean_resizing=False)
    assert_trains_alike(*models, plain_loss)


def test_a_forward_that_fails_leaves_the_model_usable():
    model, batch = patch(make_model()), make_batch()
    with pytest.raises(ValueError, match="batch_size"):
        model(**batch | {"labels": batch["labels"][:, :5]})
    assert is_fused(model)


def test_the_workspace_cap_reaches_the_loss():
    with pytest.raises(ValueError, match="max_workspace_bytes"):
        plain_loss(patch(make_model(), max_workspace_bytes=1))


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_step_leaks_nothing(family, device):
    model = patch(make_model(family, device, num_hidden_layers=1))
    report = onepass.memory.leak_check(lambda: plain_loss(model).backward(), calls=3)
    assert (dict(report.tensors), report.device_bytes_per_call) == ({}, 0)


@pytest.mark.parametrize("part", ["model", "layer", "loss"])
def test_torch_compile(part, device):
    stock, patched = stock_and_patched("llama", device, num_hidden_layers=1, use_cache=False)
    torch._dynamo.reset()
    if part == "loss":
        patched.loss_function = torch.compile(patched.loss_function, backend="aot_eager")
    else:
        module = patched if part == "model" else patched.model.layers[0]
        module.compile(backend="aot_eager", fullgraph=True)
    losses = [plain_loss(model) for model in (stock, patched)]
    sum(losses).backward()
    assert_near(losses[1], losses[0])
    for ours, theirs in zip(patched.parameters(), stock.parameters(), strict=True):
        assert_near(ours.grad, theirs.grad)
    assert ("LinearCrossEntropy" if part == "layer" else "Compiled") in losses[1].grad_fn.name()


@pytest.mark.parametrize("kind", ["AutoModel", "AutoModelForSequenceClassification"])
def test_a_model_without_a_head_is_refused(kind):
    model = getattr(transformers, kind).from_config(make_config())
    with pytest.raises(TypeError, match=f"{type(model).__name__} has no language-model head"):
        patch(model)
    with pytest.raises(TypeError, match="Linear has no language-model head"):
        patch(nn.Linear(3, 3))


def test_overlapping_forwards_of_two_threads_leave_the_model_as_it_was():
    stock, patched = (model.eval() for model in stock_and_patched())
    first_is_in, second_is_in, first_is_done = (threading.Event() for _ in range(3))

    def let_the_first_leave_first(*_):
        if first_is_in.is_set():
            second_is_in.set()
            assert first_is_done.wait(60)
        else:
            first_is_in.set()
            assert second_is_in.wait(60)

    hook = patched.model.register_forward_pre_hook(let_the_first_leave_first)
    with hook, ThreadPoolExecutor(2) as pool:
        first = pool.submit(plain_loss, patched)
        first.add_done_callback(lambda _: first_is_done.set())
        assert first_is_in.wait(60)
        second = pool.submit(plain_loss, patched)
    for future in first, second:
        assert_near(future.result(), plain_loss(stock), 2e-5)
    assert "forward" not in vars(patched.lm_head)
    assert is_fused(patched)
