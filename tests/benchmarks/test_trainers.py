"""The benchmarks that run real trainers, on a tiny model."""

import json

import pytest
import torch

pytest.importorskip("trl", reason="needs `make finetune-environment`")
pytest.importorskip("datasets", reason="needs `make finetune-environment`")

from benchmarks import conversations, training_step
from benchmarks.harness import OURS
from language_models import make_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore")

TINY = training_step.LLAMA | {
    "vocab_size": 300,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}


def test_the_patched_step_does_the_stock_ones_work():
    runs = {
        name: training_step.run(training_step.CONTENDERS[name], torch.device("cpu"), TINY, (2, 8))
        for name in (training_step.STOCK, OURS)
    }
    stock, ours = training_step.compare(runs)
    assert (stock.speed_up, stock.error) == (1, 0)
    assert ours.error < 0.02
    assert ours.loss == pytest.approx(stock.loss, rel=0.01)


def test_both_runs_train_on_the_conversations(tmp_path):
    make_tokenizer().save_pretrained(tmp_path)
    chats = [{"messages": [{"role": "user", "content": "a fox " * n}]} for n in range(1, 17)]
    (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, chats)))
    flags = [str(tmp_path / "chats.jsonl"), f"--tokenizer={tmp_path}", "--device=cpu", "--steps=3"]
    args = conversations.parser().parse_args(flags)
    stock, ours = (conversations.run(args, is_patched, TINY) for is_patched in (False, True))
    assert len(stock.elapsed) == len(ours.elapsed) == 3
    assert ours.mean_loss == pytest.approx(stock.mean_loss, rel=0.01)
    assert f"{ours.mean_loss:.4f}" in conversations.as_table(stock, ours)


@pytest.mark.parametrize(
    ("elapsed", "step"), [([1, 2, 3, 4], 1), ([1, 5, 5.5, 6], 3), ([1, 2, 3, 8], None)]
)
def test_a_lead_counts_only_if_it_lasts(elapsed, step):
    stock, ours = (conversations.Run(times, 0, 0.0) for times in ([2, 4, 6, 8], elapsed))
    assert conversations.ahead_from(stock, ours) == step
