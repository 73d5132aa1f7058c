import importlib.util

import pytest
import torch

if not all(map(importlib.util.find_spec, ("gsplat", "pycolmap"))):
    pytest.skip("needs `make splatting-environment`", allow_module_level=True)


from assets import make_tiny_scene
from examples.splatting import gaussians, torch_renderer
from examples.splatting.__main__ import TINY_SCENE
from examples.splatting.scene import read_scene
from examples.splatting.settings import Settings
from onepass.splatting import Gaussians


def test_the_torch_renderer_blends_from_front_to_back():
    depths, sizes, opacities = torch.tensor([[4.0, 2, -1], [0.8, 0.2, 1], [0.9, 0.6, 1]])
    image, info = torch_renderer.rasterize(
        depths[:, None] * torch.tensor([0, 0, 1]),
        torch.randn(3, 4),
        sizes[:, None].expand(3, 3),
        opacities,
        lambda visible: torch.diag(visible.float()),
        torch.eye(4),
        torch.tensor([[20.0, 0, 9], [0, 20, 7], [0, 0, 1]]),
        width=24,
        height=16,
        camera_model="pinhole",
    )
    squared = (torch.arange(24) - 8.5) ** 2 + (torch.arange(16)[:, None] - 6.5) ** 2
    far, near = (o * torch.exp(-squared / 2 / (s**2 + 0.3)) for o, s in ((0.9, 4), (0.6, 2)))
    far, near = far * (far >= 1 / 255), near * (near >= 1 / 255)
    torch.testing.assert_close(image, torch.stack([far * (1 - near), near, 0 * near], dim=-1))
    assert (info["radii"].dtype, info["radii"].shape) == (torch.int32, (1, 3, 2))
    assert (info["radii"][0] > 0).all(1).tolist() == [True, True, False]


@pytest.mark.gpu
def test_the_torch_renderer_matches_gsplat():
    scenes = [read_scene(TINY_SCENE, Settings(device=device)) for device in ("cpu", "cuda")]
    start = gaussians.from_points(scenes[0], scenes[0].colors)
    start["scales"].data += torch.randn_like(start["scales"]) / 2 - 0.5
    start["opacities"].data += 2
    results = []
    for scene in scenes:
        own = Gaussians(
            {name: x.to(scene.points) for name, x in start.items()}, gaussians.learning_rates(scene)
        )
        image, _ = gaussians.render(own, scene.training[1], sh_degree=3)
        (image - scene.training[1].photo / 255).square().sum().backward()
        own.step()
        moments = (next(iter(each.state.values()))["exp_avg"] for each in own.optimizers.values())
        results.append([image, *moments])
    for ours, theirs in zip(*results, strict=True):
        assert (ours - theirs.cpu()).norm() < 0.01 * theirs.norm().item()


def test_the_tiny_scene_is_what_its_generator_makes(tmp_path):
    make_tiny_scene.make(tmp_path)
    made, kept = (read_scene(folder, Settings(device="cpu")) for folder in (tmp_path, TINY_SCENE))
    torch.testing.assert_close(made.points, kept.points)
    for new, old in zip(made.training + made.held_out, kept.training + kept.held_out, strict=True):
        torch.testing.assert_close(new.photo, old.photo, rtol=0, atol=1)
        torch.testing.assert_close(new.world_to_camera, old.world_to_camera)
