import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("peft", reason="needs `make finetune-environment`")

from language_models import VOCABULARY, make_model, make_tokenizer
from tests.examples.finetune_runs import Command, interrupt


def save_teacher(folder, family="llama", **settings):
    """Its head is padded, and the student's is not."""
    settings = {"vocab_size": VOCABULARY + 11, "initializer_range": 0.3} | settings
    make_model(family, **settings).save_pretrained(folder / "teacher")
    make_tokenizer().save_pretrained(folder / "teacher")
    return f"--teacher {folder / 'teacher'}"


@pytest.mark.parametrize(
    ("student", "teacher", "flags"), [("llama", "gemma2", ""), ("cohere", "granite", "--lora 4")]
)
def test_the_student_moves_as_it_does_from_full_logits(student, teacher, flags, device, tmp_path):
    command = Command(tmp_path, device, student)
    results = command.run(
        "out", f"--compare --held-out 1 {save_teacher(tmp_path, teacher)} {flags}"
    )
    ours, stock = results["onepass"]["losses"], results["stock"]["losses"]
    assert ours == pytest.approx(stock, rel=1e-4 if device == "cpu" else 3e-2)
    held_out = [dict(result["held_out_losses"]) for result in results.values()]
    assert held_out[0] == pytest.approx(held_out[1], rel=1e-4 if device == "cpu" else 3e-2)
    assert ours[-1] < ours[0]


def test_two_ranks_resume_with_the_same_teacher_only(tmp_path, monkeypatch):
    command, flags = Command(tmp_path), save_teacher(tmp_path)
    alone = command.run("alone", flags)["onepass"]["losses"]
    interrupt(command, "shared", flags, monkeypatch)
    with pytest.raises(SystemExit, match="--teacher"):
        command.run("shared")
    launch = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    arguments = command.arguments("shared", f"{flags} --batch 2")
    subprocess.run(
        [sys.executable, *launch.split(), "-m", "examples.finetune", *arguments],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        check=True,
    )
    assert command.results("shared")["onepass"]["losses"] == pytest.approx(alone, rel=1e-4)


def test_a_teacher_that_does_not_fit_is_refused(tmp_path):
    command = Command(tmp_path)
    with pytest.raises(SystemExit, match="--length is 32, but --teacher takes 16 tokens"):
        command.run("out", save_teacher(tmp_path, max_position_embeddings=16))
    flags, tokenizer = save_teacher(tmp_path), make_tokenizer()
    tokenizer.add_tokens(["more"])
    tokenizer.save_pretrained(tmp_path / "teacher")
    with pytest.raises(SystemExit, match="has other tokens than --model"):
        command.run("out", flags)
