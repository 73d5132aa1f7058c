"""The logits that a patched model returns, and the memory that they hold."""

import pickle
from itertools import accumulate

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

pytest.importorskip("peft", reason="needs `make finetune-environment`")


from language_models import (
    VOCABULARY,
    LogitsWatch,
    make_batch,
    make_model,
    stock_and_patched,
)
from onepass.integrations.transformers import patch
from support import assert_near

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
        with profile(
            activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True
        ) as trace:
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
