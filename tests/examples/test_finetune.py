import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytest.importorskip("peft", reason="needs `make finetune-environment`")

import transformers

from examples.finetune import checkpoint
from examples.finetune.__main__ import main
from examples.finetune.plan import Plan
from examples.finetune.settings import Settings
from examples.finetune.trainer import Trainer
from language_models import make_tokenizer
from tests.examples.finetune_runs import SUMS, Command, as_lines, interrupt

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("flags", ["", "--lora 4 --gradient-checkpointing --accumulate 2"])
def test_the_loss_falls_as_the_stock_one_does(flags, device, tmp_path, capsys):
    command = Command(tmp_path, device)
    results = command.run("out", f"--compare --held-out 2 {flags}")
    ours, stock = results["onepass"], results["stock"]
    assert ours["losses"] == pytest.approx(stock["losses"], rel=1e-5 if device == "cpu" else 1e-2)
    assert dict(ours["held_out_losses"]) == pytest.approx(
        dict(stock["held_out_losses"]), rel=1e-5 if device == "cpu" else 1e-2
    )
    assert ours["losses"][-1] < ours["losses"][0] - 0.1
    assert min(ours["tokens_per_second"], ours["peak_bytes"]) > 0
    assert "tokens/s, peak" in capsys.readouterr().out
    assert (tmp_path / "out/losses.png").read_bytes().startswith(b"\x89PNG")
    base = transformers.AutoModelForCausalLM.from_pretrained(command.model).state_dict()
    key = "model.layers.0.mlp.up_proj.weight"
    assert not torch.equal(command.weights("out")[key], base[key])


def test_by_default_it_sees_every_record_whole_or_holds_it_out(tmp_path, monkeypatch, capsys):
    def note(trainer, batch):
        seen[trainer.model.training] += [tokenizer.decode(own.tokens) for own in batch]
        return loss(trainer, batch)

    command, tokenizer, loss = Command(tmp_path), make_tokenizer(), Trainer._loss
    seen = {True: [], False: []}
    records = [{"prompt": f"{n}:", "completion": "ab" * (n % 30 + 1)} for n in range(42)]
    command.data.write_text(as_lines(records))
    monkeypatch.setattr(Trainer, "_loss", note)
    main(
        [str(command.data), f"--model={command.model}", f"--output={tmp_path}/out", "--device=cpu"]
    )
    trained, held_out = [own.replace(" ", "") for own in seen[True]], sorted({*seen[False]})
    held_out = [own.replace(" ", "") for own in held_out]
    assert len(held_out) == 2
    assert sorted(trained + held_out) == sorted("".join(own.values()) + "</s>" for own in records)
    assert "10 steps of 4 examples make 1.00 passes over the 40" in capsys.readouterr().out

    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out/model")
    losses = []
    for text in held_out:
        tokens, start = torch.tensor(tokenizer(text).input_ids), text.index(":")
        logits = model(tokens[None]).logits[0, start:-1]
        losses += torch.nn.functional.cross_entropy(logits, tokens[start + 1 :], reduction="none")
    measured = dict(command.results("out")["onepass"]["held_out_losses"])
    assert list(measured) == [0, 2, 4, 6, 8, 10]
    assert measured[10] == pytest.approx(torch.stack(losses).mean().item(), rel=1e-5)


@pytest.mark.parametrize(
    ("count", "options", "steps", "held_out"),
    [
        (4000, {}, 950, 200),
        (4001, {"epochs": 2, "held_out": 0}, 2001, 0),
        (100_000, {}, 24_936, 256),
        (4000, {"steps": 3}, 3, 0),
        (1, {}, 1, 0),
    ],
)
def test_the_plan_follows_the_data(count, options, steps, held_out):
    plan = Plan(count, Settings(**options), rank_count=1)
    assert (plan.steps, len(plan.held_out)) == (steps, held_out)
    seen = {index for step in range(steps) for index in plan.chosen(step)}
    assert seen.isdisjoint(plan.held_out)
    assert len(seen) == min(4 * steps, count - held_out)
    assert ("see only 12 of the 4,000" in plan.summary()) == ("steps" in options)


@pytest.mark.gpu
@pytest.mark.parametrize(("major", "expected"), [(7, torch.float32), (8, torch.bfloat16)])
def test_products_are_bfloat16_only_where_the_gpu_has_it(major, expected, tmp_path, monkeypatch):
    def is_supported(including_emulation=True):
        return major >= 8 or including_emulation

    def note(module, _, output):
        if type(module).__name__ == "LlamaMLP":
            seen.add(output.dtype)

    seen = set()
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", is_supported)
    with torch.nn.modules.module.register_module_forward_hook(note):
        losses = Command(tmp_path, "cuda").run("out")["onepass"]["losses"]
    assert seen == {expected}
    assert losses[-1] < losses[0] - 0.1


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    "flags",
    ["--weights bfloat16", "--lora 2", "--weights bfloat16 --state-bits 8 --weight-bits 24"],
)
def test_an_interrupted_run_ends_as_an_unbroken_one(flags, tmp_path, monkeypatch, capsys):
    command = Command(tmp_path, family="gpt2")  # which has dropout
    flags += " --held-out 2"
    unbroken = command.run("unbroken", flags)["onepass"]
    interrupt(command, "broken", flags, monkeypatch)
    for _ in "resumed", "finished already":
        resumed = command.run("broken", flags)["onepass"]
        assert resumed["losses"] == unbroken["losses"]
        assert resumed["held_out_losses"] == unbroken["held_out_losses"]
    assert "resuming after step 2" in capsys.readouterr().out
    torch.testing.assert_close(
        command.weights("broken"), command.weights("unbroken"), rtol=0, atol=0
    )
    assert [path.name for path in checkpoint.saved_in(tmp_path / "broken")] == ["checkpoint-6"]
    keys = (tmp_path / "broken/checkpoint-6/.metadata").read_bytes()
    assert (b"exp_avg_codes" in keys) == (b"weight_low_byte" in keys) == ("bits" in flags)


def test_only_the_same_run_resumes(tmp_path):
    command = Command(tmp_path)
    command.run("out")
    with pytest.raises(SystemExit, match="was trained with --steps 6, not 8; --seed 0, not 1"):
        command.run("out", "--steps 8 --seed 1")
    with pytest.raises(SystemExit, match="was trained with --held-out 0, not 1"):
        command.run("out", "--held-out 1")
    with pytest.raises(SystemExit, match="would overwrite --model"):
        command.run("out", f"--restart --model {tmp_path}/out/model")
    next(tmp_path.glob("out/checkpoint-6/*.distcp")).write_bytes(b"cut")
    with pytest.raises(SystemExit, match="checkpoint-6 is damaged"):
        command.run("out")
    command.data.write_text(as_lines(SUMS[1:]))
    with pytest.raises(SystemExit, match="was trained with other data"):
        command.run("out")
    assert math.isfinite(command.run("out", "--restart")["onepass"]["losses"][-1])


def test_bad_arguments(tmp_path, capsys):
    command = Command(tmp_path)
    for flags, pattern in [
        ("--length 65", "but --model takes 64 tokens"),
        (f"--model {tmp_path}", "does not load as a causal LM"),
        ("--held-out 10", "there are only 10 examples"),
        ("--lr 1e30", "Try a lower --lr"),
    ]:
        with pytest.raises(SystemExit, match=pattern):
            command.run("out", flags)
    for flags in "--steps 0", "--held-out -1", "--lr nan":
        with pytest.raises(SystemExit):
            command.run("out", flags)
        assert f"{flags.replace(' ', ' is ')}, expected" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        command.run("out", "--weight-bits 24")
    assert "--weight-bits needs --weights bfloat16" in capsys.readouterr().err


@pytest.mark.parametrize("flags", ["", "--lora 3"])
def test_two_ranks_take_over_from_one_process(flags, tmp_path, monkeypatch):
    command = Command(tmp_path)
    flags += " --held-out 3"  # which leaves one rank without an example
    alone = command.run("alone", flags)["onepass"]
    interrupt(command, "shared", flags, monkeypatch)
    launch = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    arguments = command.arguments("shared", f"{flags} --batch 1 --accumulate 2 --compare")
    # gloo's threads abort only now and then as a rank's Python shuts down. This does every time.
    (tmp_path / "sitecustomize.py").write_text(
        "import atexit, os\nif 'RANK' in os.environ: atexit.register(os.abort)"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    finished = subprocess.run(
        [sys.executable, *launch.split(), "-m", "examples.finetune", *arguments],
        cwd=ROOT,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert finished.returncode == 0, finished.stderr
    assert finished.stdout.count("resuming after step 2") == 1
    for result in command.results("shared").values():
        assert result["losses"] == pytest.approx(alone["losses"], rel=1e-5)
        held_out = dict(result["held_out_losses"])
        assert held_out == pytest.approx(dict(alone["held_out_losses"]), rel=1e-5)
    torch.testing.assert_close(
        command.weights("shared"), command.weights("alone"), rtol=0, atol=1e-4
    )
