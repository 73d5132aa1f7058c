"""Five faults seen in other kernel libraries, each with the input that showed it there.

The refusal of a build for another torch, which belongs to the first, is in test_build_check.py.
"""

import pytest
import torch
from torch import nn

import onepass
from support import assert_near, pool_bytes, radiance, run_python
from tests.losses import reference


def assert_no_growth(step, steps):
    report = onepass.memory.leak_check(step, calls=steps // 4)
    assert not report.leaked, str(report)


@pytest.mark.parametrize("through", ["module", "controller", "operator"])
def test_camera_training_keeps_nothing(through, device):
    config = onepass.isp.PPISPConfig(through == "controller", False, controller_activation_ratio=0)
    camera = onepass.isp.PPISP(1, 4, config, device=device)
    scene = radiance(540, 960, 3, device=device)
    optimizer = torch.optim.Adam(camera.parameters(), 1e-4)

    def take(rgb):
        if through != "operator":
            return camera(rgb, camera_idx=0, frame_idx=1)
        return torch.ops.onepass.isp_apply(rgb, *camera.parameters(), None, None, None, 0, 1, [])

    def step():
        optimizer.zero_grad()
        scene.grad = None
        loss = nn.functional.mse_loss(take(scene * 1.1), scene.detach())
        (loss + camera.get_regularization_loss()).backward()
        optimizer.step()

    # The fault kept 12 MB a call, which far fewer steps show on a slow CPU.
    assert_no_growth(step, 3000 if device == "cuda" else 40)


def test_cross_entropy_neither_keeps_nor_changes_its_logits(device):
    source = torch.randn(1024, 32000, device=device).bfloat16()
    target = torch.randint(32000, (1024,), device=device)

    def step():
        logits = source.clone().requires_grad_()
        onepass.losses.cross_entropy(logits, target).backward()
        assert torch.equal(logits, source)

    assert_no_growth(step, 16)


@pytest.mark.parametrize(
    "model",
    [
        lambda loss, x, target: loss(x.tanh(), target),
        lambda loss, x, target: x.square().mean() + loss(x, target) + loss(x, target.flip(0)),
    ],
    ids=["made by tanh", "used by other losses"],
)
def test_cross_entropy_gives_torchs_gradients_when_logits_are_shared(model, device):
    source = torch.randn(64, 32000, device=device, requires_grad=True)
    target = torch.randint(32000, (64,), device=device)
    losses = onepass.losses.cross_entropy, reference.cross_entropy
    assert_near(*(torch.autograd.grad(model(loss, source, target), source)[0] for loss in losses))


@pytest.mark.huge
def test_the_norm_of_a_tensor_past_2_to_the_31(device, require_memory):
    require_memory(gib=10)
    norm = onepass.multi_tensor.l2_norm([torch.ones(19345706, 128, device=device)])
    assert norm == torch.tensor((19345706 * 128) ** 0.5)
    assert round(norm.item(), 2) == 49761.94


@pytest.mark.gpu
def test_one_graph_per_batch_size_shares_a_pool():
    head = torch.randn(32000, 256, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    hidden = torch.randn(2048, 256, device="cuda", dtype=torch.bfloat16)
    target = torch.randint(32000, (2048,), device="cuda")

    def step(batch):
        loss = onepass.losses.cross_entropy(hidden[:batch] @ head.T, target[:batch])
        grads = torch.autograd.grad(loss, head)
        onepass.multi_tensor.scale_(grads, 1 / onepass.multi_tensor.l2_norm(grads))

    # cuBLAS makes a workspace for each new stream, which would otherwise land in the pool.
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(2048)
    pool, graphs, sizes = torch.cuda.graph_pool_handle(), [], []
    for batch in range(2048, 0, -64):
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(graphs[-1], pool=pool, stream=stream):
            step(batch)
        sizes.append(pool_bytes(pool))
    print(f"{sizes[0] >> 20} MiB for the largest graph, {sizes[-1] >> 20} for all {len(sizes)}")
    assert 0 < sizes[-1] <= 1.1 * sizes[0]


@pytest.mark.gpu
def test_host_memory_returns_after_models_move_to_the_gpu():
    result = run_python("""
import onepass, os, torch
def resident():
    return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGESIZE")
torch.nn.Transformer(8, 2, 1, 1, 8).cuda()  # the CUDA context belongs to the baseline
onepass.memory.release_host_memory()
baseline = resident()
models = [torch.nn.Transformer() for _ in range(8)]
for model in models:
    model.cuda()
kept = resident() - baseline
print(kept, onepass.memory.release_host_memory(), resident() - baseline)
""")
    kept, released, left = map(int, result.stdout.split())
    print(f"{kept >> 20} MiB over the baseline, {left >> 20} after the call")
    assert kept > 200 * 2**20, "glibc kept too little for this to show anything"
    assert left <= 0.05 * kept
    assert released >= 0.95 * kept
