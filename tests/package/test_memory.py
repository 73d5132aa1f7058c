import ctypes
import itertools

import numpy as np
import pytest
import torch

from onepass.memory import leak_check
from support import run_python


def growth_on(report, device):
    return report.device_bytes_per_call if device == "cuda" else report.host_bytes_per_call


def test_an_ordinary_training_step_is_clean(device):
    model = torch.nn.Linear(64, 64, device=device)
    optimizer = torch.optim.Adam(model.parameters())

    def step():
        optimizer.zero_grad()
        model(torch.randn(32, 64, device=device)).square().mean().backward()
        optimizer.step()

    report = leak_check(step)
    assert not report.leaked
    assert str(report) == "Growth per call: 0 bytes on the device, 0 on the host"


def test_finds_tensors_kept_in_a_list(device):
    kept = []
    report = leak_check(lambda: kept.append(torch.ones(512, 384, device=device).t()))
    assert report.leaked
    assert growth_on(report, device) == pytest.approx(512 * 384 * 4, rel=0.02)
    ((origin, per_call),) = report.tensors.items()
    assert (origin.shape, origin.device.type, per_call) == ((512, 384), device, 1)
    assert "1 per call: [512, 384] torch.float32" in str(report)


def test_finds_tensors_that_only_an_autograd_graph_holds(device):
    weight = torch.ones(300, device=device, requires_grad=True)
    total = torch.zeros((), device=device)
    report = leak_check(lambda: total.add_(weight.expand(200, 300).exp().sum()))
    assert growth_on(report, device) >= 200 * 300 * 4
    assert [(origin.shape, origin.operator) for origin in report.tensors] == [
        ((200, 300), "aten.exp.default")
    ]


def test_finds_a_tensor_whose_reference_count_never_falls():
    def step():
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(torch.tensor([1.0, 2.0, 3.0])))

    assert [origin.shape for origin in leak_check(step).tensors] == [(3,)]


def test_finds_host_memory_that_is_no_tensor():
    kept = []
    report = leak_check(lambda: kept.append(np.ones(10_000)))
    assert report.leaked
    assert report.host_bytes_per_call == pytest.approx(80_000, rel=0.02)
    assert not report.tensors


def test_finds_a_small_block_lost_on_every_call():
    malloc = ctypes.CDLL(None).malloc
    assert leak_check(lambda: malloc(1000), calls=100).host_bytes_per_call == pytest.approx(
        1000, 0.1
    )


def test_a_cache_that_fills_once_is_no_leak():
    cache, calls = [], itertools.count()
    assert not leak_check(lambda: next(calls) == 15 and cache.append(torch.ones(10**6))).leaked
    assert len(cache) == 1


def test_a_cache_that_fills_slowly_is_no_leak():
    cache = [None] * 100
    calls = itertools.count()
    assert not leak_check(lambda: cache.__setitem__(next(calls) % 100, bytes(1000))).leaked
    assert all(cache)


def test_calls_the_step_as_often_as_it_says():
    calls = itertools.count()
    leak_check(lambda: next(calls), calls=2, warmup=1)
    assert next(calls) == 1 + 6 * 2


@pytest.mark.parametrize("options", [{"calls": 0}, {"warmup": -1}])
def test_bad_counts(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} is"):
        leak_check(lambda: None, **options)


def test_release_gives_back_pages_that_glibc_kept():
    result = run_python("""
import onepass, torch
# Below glibc's threshold for separate mappings, with survivors that keep the heap from shrinking.
tensors = [torch.ones(25_000) for _ in range(4000)]
tensors = tensors[99::100]
print(onepass.memory.release_host_memory(), all(bool((t == 1).all()) for t in tensors))
""")
    released, intact = result.stdout.split()
    assert int(released) > 0.9 * 4000 * 100_000
    assert intact == "True"


@pytest.mark.parametrize("name", ["calls", "warmup"])
@pytest.mark.parametrize("count", [None, 2.5])
def test_a_count_of_the_wrong_type_is_named(name, count):
    with pytest.raises(TypeError, match=f"{name} is"):
        leak_check(lambda: None, **{name: count})
