"""The benchmarks of 8-bit state, at a tiny size."""

import re

import pytest
import torch

from benchmarks import eight_bit_speed


def test_the_speed_benchmark_has_llamas_sizes_and_counts_bytes(device):
    shapes = eight_bit_speed.llama_shapes(2048, 16, 128_256)
    assert (len(shapes), sum(torch.Size(shape).numel() for shape in shapes)) == (146, 1_235_814_400)
    place = torch.device(device)
    contender = eight_bit_speed.contenders(place)[2]
    _, size, _, _, error = eight_bit_speed.measure(contender, [(256, 1024)] * 2, place, 1e9)
    assert float(size) == pytest.approx(7.06, abs=0.02)
    assert float(error) < 0.01


def test_the_quality_benchmark_trains_each_format_alike(device, tmp_path, capsys):
    pytest.importorskip("transformers", reason="needs `make finetune-environment`")
    from benchmarks import eight_bit_quality
    from language_models import make_model, make_tokenizer

    for part in make_model("llama"), make_tokenizer():
        part.save_pretrained(tmp_path)
    text = tmp_path / "text.txt"
    text.write_text("one two three " * 50)
    flags = f"--device {device} --steps 8 --batch 2 --length 16 --held-out 4 --seeds 0 --rates 0.01"
    eight_bit_quality.main([str(text), "--model", str(tmp_path), *flags.split()])
    before, exact, *others = map(float, re.findall(r": (\d+\.\d+)", capsys.readouterr().out))
    assert exact < before - 0.3
    assert others == pytest.approx([exact] * 2, rel=0.03)
