"""The examples' training loops hold no more memory at their end than after their warm-up.

They take 10,000 steps on a GPU. The CPU's few steps find only large leaks.
"""

import gc
import statistics
import weakref
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from onepass._native import _C
from support import in_own_process

TINY_SCENE = Path(__file__).parents[2] / "assets" / "tiny_scene"
INTERVALS = 5
# malloc's caches move a reading by this much. And a loop may list its losses, at 8 bytes a step and
# some spare room, while the least that a lost block costs is 32.
HOST_NOISE_BYTES, HOST_BYTES_PER_STEP = 2**13, 12


class Watch:
    """Reads the memory in use several times in each phase, of which the first third is warm-up.

    Unlike `leak_check`, it can follow a loop that it does not drive, through a run of fixed length.
    """

    def __init__(self, *ends):
        self.step, self.phases = 0, []
        for start, end in pairwise([0, *ends]):
            interval = 2 * (end - start) // 3 // INTERVALS
            self.phases.append(range(end - INTERVALS * interval, end + 1, interval))
        self.rows = {step: row for row, step in enumerate(s for own in self.phases for s in own)}
        self.readings = np.zeros((len(self.rows), 4), np.int64)
        self.frozen = []

    def after_step(self, *_):
        self.step += 1
        if self.step == self.phases[0][0] - 1:
            # What exists by now is left out of the searches below, which would take seconds.
            gc.collect()
            self.frozen = [weakref.ref(own) for own in live_tensors()]
            gc.freeze()
        if self.step in self.rows:
            gc.collect()
            tensors = len(live_tensors()) + sum(own() is not None for own in self.frozen)
            requested = reserved = 0
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()  # work in a queue holds host memory
                stats = torch.cuda.memory_stats()
                requested = stats.get("requested_bytes.all.current", 0)
                reserved = stats.get("reserved_bytes.all.current", 0)
            host = _C.host_bytes_in_use()
            self.readings[self.rows[self.step]] = tensors, requested, reserved, host

    def assert_no_growth(self):
        assert self.step >= self.phases[-1][-1]
        for steps in self.phases:
            rows = self.readings[[self.rows[step] for step in steps]]
            tensors, requested, reserved, host = rows.T.tolist()
            assert tensors[-1] <= tensors[0], f"live tensors at {steps}: {tensors}"
            assert requested[-1] <= requested[0], f"GPU bytes at {steps}: {requested}"
            # A cache may grow once or twice.
            assert usual_growth(reserved) <= 0, f"reserved GPU bytes at {steps}: {reserved}"
            allowed = HOST_NOISE_BYTES + HOST_BYTES_PER_STEP * steps.step
            assert usual_growth(host) <= allowed, f"host bytes at {steps}: {host}"


def live_tensors():
    return [own for own in gc.get_objects() if issubclass(type(own), torch.Tensor)]


def usual_growth(readings):
    return statistics.median(after - before for before, after in pairwise(readings))


@contextmanager
def watching(*ends):
    watch = Watch(*ends)
    yield watch.after_step
    watch.assert_no_growth()


@pytest.fixture(
    params=["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.long])], name="run"
)
def run_on_each_device(request):
    def run(loop, cpu_steps):
        if request.param == "cpu":
            loop("cpu", cpu_steps)
        else:
            in_own_process(loop, "cuda", 10_000)

    return run


def splatting(device, steps):
    from examples.splatting.scene import read_scene
    from examples.splatting.settings import Settings
    from examples.splatting.trainer import Trainer

    settings = Settings(
        steps=steps, downscale=3 if device == "cpu" else 1, device=device, start="plain"
    )
    trainer = Trainer(read_scene(TINY_SCENE, settings), settings)
    trainer.strategy.refine_start_iter = steps  # more Gaussians would be growth, and no leak
    trainer.strategy.reset_every = steps // 3  # which replaces tensors while it is watched
    # The controllers get their optimiser's state once they start to train.
    handover = int(trainer.correction.camera.config.controller_activation_ratio * steps)
    with watching(handover, steps) as after_step:
        for step in range(steps):
            assert trainer.correction.is_distilling == (step >= handover)
            loss = trainer.train_step()
            after_step()
    assert loss.isfinite()


def finetuning(device, steps):
    from examples.finetune.ranks import Ranks
    from examples.finetune.settings import Settings
    from examples.finetune.store import IGNORED, Examples
    from examples.finetune.trainer import Trainer
    from language_models import VOCABULARY, make_model

    model = make_model("llama", device, num_hidden_layers=1, initializer_range=0.1)
    examples = Examples()
    # Few lengths: torch's attention keeps a plan for each that it meets.
    for length in [16, 24, 32] * 4:
        tokens = torch.randint(3, VOCABULARY, (length,)).tolist()
        examples.add(tokens, [IGNORED] * 5 + tokens[5:])
    settings = Settings(steps=steps, batch=2, length=32, lr=1e-3)
    trainer = Trainer(model, examples, settings, Ranks(torch.device(device)), is_stock=False)
    with watching(steps) as after_step:
        for _ in range(steps):
            trainer.step()
            after_step()
    assert sum(trainer.losses[-6:]) < sum(trainer.losses[:6])


def recovering_a_camera(device, steps):
    from examples.demo.recover_camera import Camera, fit, hidden_camera, load_photo, psnr

    photo, camera = load_photo(None)[::4, ::4].to(device), Camera().to(device)
    target = hidden_camera().to(device)(photo).detach()
    with watching(steps) as after_step, register_optimizer_step_post_hook(after_step):
        fit(camera, photo, target, steps)
    assert psnr(camera(photo), target) > psnr(photo, target)


def training_on_text(device, steps):
    from examples.demo.train_on_text import train_on_text

    with watching(steps) as after_step, register_optimizer_step_post_hook(after_step):
        losses = train_on_text(torch.device(device), steps)
    assert losses[-1] < losses[0]


def test_splatting(run):
    for package in "gsplat", "pycolmap":
        pytest.importorskip(package, reason="needs `make splatting-environment`")
    run(splatting, cpu_steps=75)


def test_finetuning(run):
    pytest.importorskip("transformers", reason="needs `make finetune-environment`")
    run(finetuning, cpu_steps=45)


@pytest.mark.parametrize("loop", [recovering_a_camera, training_on_text])
def test_the_demo(loop, run):
    run(loop, cpu_steps=45)


@pytest.mark.parametrize("leak", ["live tensors", "host bytes"])
def test_the_watch_finds_a_leak(leak):
    kept = []

    def loop():
        with watching(45) as after_step:
            for _ in range(45):
                is_tensor = leak == "live tensors"
                kept.append(torch.ones(1) if is_tensor else bytes(4096))
                after_step()

    with pytest.raises(AssertionError, match=leak):
        loop()
