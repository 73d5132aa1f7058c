"""Arguments of the wrong kind, over the whole of onepass.isp."""

import numpy as np
import pytest
import torch

import ppisp
from onepass import isp
from onepass.isp import PPISP, PPISPConfig
from support import as_trained, camera_tables, radiance

STAGES = "exposure", "vignetting", "color", "crf"
PHASES = PPISPConfig(), PPISPConfig(controller_activation_ratio=0)


def calls():
    """Each function, and good values for its arguments."""
    module = PPISP(2, 4, PHASES[1], device="cpu")
    rgb, tables = torch.rand(12, 15, 3), dict(zip(STAGES, camera_tables("cpu"), strict=True))
    place = {"camera_idx": 0, "frame_idx": 1, "pixel_coords": rgb[..., :2], "resolution": (15, 12)}
    compared = {"target": rgb / 2, "mask": rgb[..., 0] > 0.5, "padding": "same"}
    seen = {"rgb": rgb, "exposure_prior": 0.5} | place
    return {
        "apply": (isp.apply, {"rgb": rgb} | tables | place),
        "invert": (isp.invert, {"rgb": rgb} | tables | place),
        "photometric_loss": (isp.photometric_loss, {"pred": rgb, "ssim_weight": 0.5} | compared),
        "ssim": (isp.ssim, {"pred": rgb} | compared),
        "PPISP": (PPISP, {"num_cameras": 1, "num_frames": 1, "config": PHASES[0]}),
        "forward": (module, seen),
        "loss": (module.loss, seen | compared | {"ssim_weight": 0.5}),
        "controller": (module.controllers[0], {"rgb": rgb, "prior_exposure": 0.5}),
        "set_exposures": (module.set_exposures, {"stops": [0, 1, 2, 3]}),
        "from_state_dict": (PPISP.from_state_dict, {"state_dict": module.state_dict()}),
        "create_schedulers": (
            module.create_schedulers,
            {"optimizers": module.create_optimizers(), "max_optimization_iters": 10},
        ),
        "PPISPConfig": (
            PPISPConfig,
            {"vig_center": 1, "controller_activation_ratio": 0.5, "ppisp_betas": (0.5, 0.5)},
        ),
        "drop-in forward": (ppisp.PPISP(2, 4, device="cpu"), seen),
        "ppisp_apply": (
            ppisp.ppisp_apply,
            {f"{stage}_params": table for stage, table in tables.items()}
            | {"rgb_in": rgb, "pixel_coords": None, "resolution_w": 15, "resolution_h": 12}
            | {"camera_idx": 0, "frame_idx": 1},
        ),
    }


OPTIONAL = {"camera_idx", "frame_idx", "pixel_coords", "resolution", "mask", "config"}
OPTIONAL |= {"exposure_prior", "prior_exposure"}


@pytest.mark.parametrize("call", calls())
@pytest.mark.parametrize("bad", [None, object(), [1.5]], ids=["None", "object", "list"])
def test_a_wrong_type_is_named(call, bad):
    function, arguments = calls()[call]
    function(**arguments)
    for name in arguments:
        if bad is None and name in OPTIONAL:
            function(**arguments | {name: None})
        else:
            with pytest.raises((TypeError, ValueError), match=rf"\b{name} (is|has) "):
                function(**arguments | {name: bad})


def test_arguments_about_files_are_named(tmp_path):
    module, path = PPISP(1, 1, device="cpu"), tmp_path / "calibration.json"
    for name, call in [
        ("path", lambda: module.save_calibration(None, ["a"])),
        ("image_names", lambda: module.save_calibration(path, None)),
        ("frame_cameras", lambda: module.save_calibration(path, ["a"], frame_cameras=0)),
        (r"frame_cameras\[0\]", lambda: module.save_calibration(path, ["a"], frame_cameras=[None])),
        ("path", lambda: module.load_calibration(None)),
        ("module", lambda: isp.export_report(None, tmp_path)),
        ("output_dir", lambda: isp.export_report(module, None)),
    ]:
        with pytest.raises(TypeError, match=f"{name} is "):
            call()


@pytest.mark.parametrize("kind", [PPISP, ppisp.PPISP])
@pytest.mark.parametrize("config", PHASES)
def test_indices_in_the_place_of_coordinates_are_explained(kind, config):
    with pytest.raises(
        TypeError, match=r"pixel_coords is 1, .* camera_idx and frame_idx by keyword"
    ):
        kind(2, 4, config, device="cpu")(torch.rand(12, 15, 3), 1, 2)


def test_a_dict_may_be_the_config():
    module = PPISP(1, 1, {"use_controller": False, "ppisp_lr": 0.1})
    assert module.config == PPISPConfig(use_controller=False, ppisp_lr=0.1)
    assert PPISP.from_state_dict(module.state_dict(), {"ppisp_lr": 0.1}).config == module.config
    with pytest.raises(TypeError, match="learning_rate"):
        PPISP(1, 1, {"learning_rate": 0.1})
    with pytest.raises(TypeError, match="ppisp_eps is '1e-15', expected a number"):
        PPISP(1, 1, {"ppisp_eps": "1e-15"})


def test_numbers_may_come_from_numpy_or_torch(device):
    module = PPISP(np.int64(2), torch.tensor(4), PHASES[1], device=device)
    rgb, photo = torch.rand(2, 12, 15, 3, device=device)
    given = {"camera_idx": 1, "frame_idx": 2, "ssim_weight": 0.25, "exposure_prior": 0.5}
    expected = module.loss(rgb, photo, **given)
    for convert in lambda x: np.array(x)[()], lambda x: torch.tensor(x, device=device):
        converted = {name: convert(value) for name, value in given.items()}
        assert module.loss(rgb, photo, resolution=convert([15, 12]), **converted) == expected
    with pytest.raises(ValueError, match=r"ssim_weight is 1\.5, expected 0 to 1"):
        module.loss(rgb, photo, ssim_weight=torch.tensor(1.5))


@pytest.mark.parametrize("call", [call for call in calls() if call != "drop-in forward"])
def test_whatever_needs_a_gradient_gets_one_or_is_refused(call):
    function, arguments = calls()[call]
    # The image has no gradient from a controller, nor in the phase that trains only that.
    exempt = {"rgb"} if call in ("forward", "loss", "controller") else set()
    for name, value in arguments.items():
        if name in exempt or not isinstance(value, int | float | tuple | torch.Tensor):
            continue
        learnt = torch.as_tensor(value).detach().float().requires_grad_()
        learnt = learnt.expand(1) if "prior" in name else learnt
        try:
            result = function(**arguments | {name: learnt})
        except (TypeError, ValueError) as error:
            assert name in str(error)  # noqa: PT017, either outcome is right
        else:
            result = result[0] if call == "controller" else result
            assert torch.autograd.grad(result.sum(), learnt)[0].any(), name


def test_a_learnt_setting_is_refused():
    module, learnt = PPISP(1, 2, device="cpu"), torch.ones(2, requires_grad=True)
    with pytest.raises(ValueError, match="crf_channel requires a gradient"):
        module.config.crf_channel = learnt[0]
    with pytest.raises(ValueError, match=r"controller_betas\[1\] requires a gradient"):
        module.config.controller_betas = 0.9, learnt[0]
    for stops in learnt, list(learnt):
        with pytest.raises(ValueError, match=r"stops\[0\] requires a gradient"):
            module.set_exposures(stops)


@pytest.mark.parametrize(
    "shape", [(3, 48, 64), (4, 48, 64), (1, 48, 64), (2, 3, 48, 64), (3, 8, 8)]
)
@pytest.mark.parametrize("config", PHASES)
def test_channels_first_is_refused_everywhere(shape, config, device):
    module, planes = as_trained(PPISP(2, 4, config, device=device)), radiance(*shape, device=device)
    tables, photo = camera_tables(device), planes.detach().movedim(-3, -1)
    for call in [
        lambda: module(planes, camera_idx=0, frame_idx=1),
        lambda: module(planes, camera_idx=0),
        lambda: module(planes, frame_idx=1),
        lambda: module(planes, resolution=shape[:-3:-1], camera_idx=0, frame_idx=1),
        lambda: module.loss(planes, planes.detach(), camera_idx=0, frame_idx=1),
        lambda: module.loss(planes, photo, camera_idx=0, frame_idx=1, padding="same"),
        lambda: module.controllers[0](planes),
        lambda: isp.apply(planes, *tables, camera_idx=0),
        lambda: isp.invert(planes, *tables, frame_idx=0),
    ]:
        with pytest.raises(ValueError, match="channels last"):
            call()


def test_rays_with_their_channels_first_are_refused(device):
    with pytest.raises(ValueError, match=r"rgb has shape \[3, 500\], .* pass rgb.T"):
        isp.apply(torch.rand(3, 500, device=device), *camera_tables(device), frame_idx=0)


def test_a_thin_image_of_many_channels_may_say_its_resolution(device):
    features, tables = radiance(3, 48, 64, device=device), camera_tables(device)
    out = isp.apply(features, *tables, camera_idx=0, resolution=(48, 3))
    assert torch.equal(out[..., :3], isp.apply(features[..., :3], *tables, camera_idx=0))
    assert torch.equal(out[..., 3:], features[..., 3:])
