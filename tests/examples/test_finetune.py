import json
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
from examples.finetune.data import IGNORED, read_examples
from examples.finetune.settings import InputError
from language_models import make_tokenizer
from tests.examples.finetune_runs import SUMS, Command, as_lines, interrupt

ROOT = Path(__file__).parents[2]


@pytest.fixture
def read(tmp_path):
    """Gives each example's text, with a dot for each token that is not learnt."""
    tokenizer = make_tokenizer()

    def read(content, name="data.jsonl", length=100, format=None):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        examples = read_examples(path, tokenizer, length, format)
        read.summary = examples.summary()
        return [
            "".join("." if own == IGNORED else tokenizer.convert_ids_to_tokens(own) for own in row)
            for row in map(torch.Tensor.tolist, examples.labels)
        ]

    return read


def test_prompts_are_masked_and_text_is_packed(read):
    roles = "user", "assistant"
    chat = [{"role": roles[turn % 2], "content": text} for turn, text in enumerate("abcde")]
    records = [
        {"text": "one"},
        SUMS[0],
        {"messages": chat, "id": 3},
        {"text": "two", "prompt": None},
    ]
    turn = "." * len("user:a.assistant:")
    assert read(as_lines(records)) == ["....... 1</s>", f"{turn}b</s>{turn}d</s>", "one</s>two</s>"]
    assert read("abcdefg\r\n", "story.txt", length=4) == ["abcd", "defg", "g</s>"]


def test_long_examples_are_counted(read):
    records = [*SUMS[:2], {"prompt": "a long prompt", "completion": "unseen"}]
    assert read(as_lines(records), length=10) == ["....... 1</s>", "....... 7 "]
    assert "1 were cut to --length 10; 1 had nothing to learn" in read.summary


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("DATA.JSONL", lambda records: "\ufeff" + as_lines(records).replace("\n", "\r\n\r\n")),
        ("data.json", lambda records: as_lines(records).rstrip()),
        ("data.json", lambda records: json.dumps(records, indent=2)),
        ("data.ndjson", lambda records: "\r".join(json.dumps(own, indent=2) for own in records)),
    ],
)
def test_files_as_people_save_them(name, write, read):
    records = [*SUMS, {"text": "caf\xe9\x85next"}]
    assert read(write(records), name) == read(as_lines(records))


def test_the_ending_or_the_flag_says_how_a_file_is_read(read):
    content = '{"text": "a"}'
    assert read(content, "data.txt") == read(content, "data.jsonl", format="text") != ["a</s>"]
    assert "read as plain text" in read.summary
    assert read(content, "data.txt", format="records") == ["a</s>"]
    assert "read as records" in read.summary
    for name in "data.csv", "data":
        with pytest.raises(InputError, match=rf"{name} does not say .* --format text .* \.jsonl"):
            read(content, name)


@pytest.mark.parametrize(
    ("content", "pattern"),
    [
        ("", "has nothing to learn"),
        (as_lines([{"prompt": "x" * 200, "completion": "y"}]), "raise --length"),
        (as_lines(SUMS) + '\n{"text": "cut', "line 12, column 10: Unterminated string"),
        (as_lines([{"question": "a"}]), "line 1: found {'question': 'str'}, expected just one of"),
        (as_lines([{"prompt": "a", "completion": 4}]), "'completion': 'int'"),
        (as_lines([{"text": "a", "prompt": "b", "completion": "c"}]), "expected just one of"),
        (json.dumps([{"text": "a"}, 5]), "record 2: found int"),
        (as_lines([{"messages": [{"from": "human"}]}]), 'each message needs a "role"'),
        (as_lines([{"messages": [{"role": "user", "content": "a"}]}]), "no message with the role"),
        ('{"text": "\\ud83d"}', "line 1: .* surrogates not allowed"),
        (as_lines(SUMS).encode("utf-16"), "is not UTF-8 text"),
        (as_lines(SUMS).encode("utf-16-le"), "is not UTF-8 text"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_file_names_the_cause(content, pattern, read):
    with pytest.raises(InputError, match=pattern):
        read(content)


@pytest.mark.parametrize("flags", ["", "--lora 4 --gradient-checkpointing --accumulate 2"])
def test_the_loss_falls_as_the_stock_one_does(flags, device, tmp_path, capsys):
    command = Command(tmp_path, device)
    results = command.run("out", f"--compare {flags}")
    ours, stock = results["onepass"], results["stock"]
    assert ours["losses"] == pytest.approx(stock["losses"], rel=1e-5 if device == "cpu" else 1e-2)
    assert ours["losses"][-1] < ours["losses"][0] - 0.1
    assert min(ours["tokens_per_second"], ours["peak_bytes"]) > 0
    assert "tokens/s, peak" in capsys.readouterr().out
    assert (tmp_path / "out/losses.png").read_bytes().startswith(b"\x89PNG")
    base = transformers.AutoModelForCausalLM.from_pretrained(command.model).state_dict()
    key = "model.layers.0.mlp.up_proj.weight"
    assert not torch.equal(command.weights("out")[key], base[key])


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
    unbroken = command.run("unbroken", flags)["onepass"]["losses"]
    interrupt(command, "broken", flags, monkeypatch)
    for _ in "resumed", "finished already":
        assert command.run("broken", flags)["onepass"]["losses"] == unbroken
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
        ("--lr 1e30", "Try a lower --lr"),
    ]:
        with pytest.raises(SystemExit, match=pattern):
            command.run("out", flags)
    for flags in "--steps 0", "--lr nan":
        with pytest.raises(SystemExit):
            command.run("out", flags)
        assert f"{flags.replace(' ', ' is ')}, expected" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        command.run("out", "--weight-bits 24")
    assert "--weight-bits needs --weights bfloat16" in capsys.readouterr().err


@pytest.mark.parametrize("flags", ["", "--lora 3"])
def test_two_ranks_take_over_from_one_process(flags, tmp_path, monkeypatch):
    command = Command(tmp_path)
    alone = command.run("alone", flags)["onepass"]["losses"]
    interrupt(command, "shared", flags, monkeypatch)
    launch = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    arguments = command.arguments("shared", f"{flags} --batch 1 --accumulate 2 --compare")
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
        assert result["losses"] == pytest.approx(alone, rel=1e-5)
    torch.testing.assert_close(
        command.weights("shared"), command.weights("alone"), rtol=0, atol=1e-4
    )
