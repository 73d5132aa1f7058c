"""The camera model, its module and the photometric loss on random cases, beside float64."""

import math
from functools import partial

import torch

from drawing import DTYPES, F32, seeded
from onepass import isp
from support import camera_tables, controller_parameters
from tests.isp import reference as isp_reference

TABLES = "exposure", "vignetting", "color", "crf"
WEIGHTS = "exposure_mean", "vig_center", "vig_channel", "vig_non_pos", "color_mean", "crf_channel"
# The loss's strips and tiles, without and with their halos.
TILE_EDGES = 108, 118, 128, 138


def draw_tables(draw, frames, cameras):
    dtype = draw.random.choice([F32, F32, None])
    pairs = zip(TABLES, camera_tables("cpu", frames, cameras), strict=True)
    return {name: draw.leaf(name, table, dtype) for name, table in pairs}


def draw_images(draw, least_side=0, pixels=20_000):
    """[H, W] or [B, H, W]."""
    batch = [draw.size(9)] if draw.chance(0.5) else []
    pixels //= max(math.prod(batch), 1)
    first = draw.size(min(pixels // max(least_side, 1), 700), *TILE_EDGES, least=least_side)
    second = draw.size(pixels // max(first, 1), *TILE_EDGES, least=least_side)
    return (*batch, *draw.random.sample([first, second], 2))


def draw_index(draw, name, count, shape):
    """The argument, and each image's row."""
    images = shape[0] if len(shape) == 3 else 1
    forms = ["int", "int", "host", "device"] + ["each"] * 3 * (len(shape) == 3)
    form = draw.pick(f"form of {name}", forms)
    rows = [-1 if draw.chance(0.2) else draw.random.randrange(count) for _ in range(images + 1)]
    row, dtype = rows.pop(), draw.random.choice([torch.int64, torch.int32, torch.int16])
    if form == "each":
        return draw.tensor(name, torch.tensor(draw.note(name, rows), dtype=dtype)), rows
    if form == "int":
        index = None if row == -1 and draw.chance(0.5) else row
    else:
        device = draw.device if form == "device" else "cpu"
        index = torch.full(draw.random.choice([(), (1,)]), row, dtype=dtype, device=device)
    return draw.note(name, index), [row] * images


def draw_places(draw, shape, frames, cameras):
    """The indices and resolution as arguments, the coordinates, and each image's two rows."""
    camera_idx, camera_rows = draw_index(draw, "camera_idx", cameras, shape)
    frame_idx, frame_rows = draw_index(draw, "frame_idx", frames, shape)
    where, coords = {"camera_idx": camera_idx, "frame_idx": frame_idx}, None
    if len(shape) == 1 or (all(shape[-2:]) and draw.chance(0.4)):
        resolution = shape[:-3:-1]
        if len(shape) == 1 or draw.chance(0.5):
            resolution = where["resolution"] = draw.pick("resolution", [(641, 479), (77, 1001)])
        shared = shape[-2:] if draw.chance(0.5) else shape
        dtype = draw.random.choice([F32, F32, torch.float64, torch.int64])
        values = torch.rand(*shared, 2) * torch.tensor(resolution)
        coords = draw.tensor("pixel_coords", values, dtype)
    return where, coords, list(zip(camera_rows, frame_rows, strict=True))


def draw_rgb(draw, shape, may_clip=False):
    """Mid-tones, as in `radiance`, and maybe some pixels far beyond white."""
    values = 0.2 + 0.3 * torch.rand(*shape, draw.random.choice([3, 3, 3, 4, 5]))
    if may_clip and draw.pick("clips", [False, True]):
        values[torch.rand(shape) < 0.1] *= 30
    return draw.leaf("rgb", values)


def inverse_camera(photo, exposure, vignetting, color, crf, *, pixel_coords, resolution, **rows):
    """Adds coordinates to the reference. Vignetting is the last stage to be undone."""
    if pixel_coords is None or rows["camera_idx"] is None:
        return isp_reference.inverse_camera(photo, exposure, vignetting, color, crf, **rows)
    lit = isp_reference.inverse_camera(photo, exposure, 0 * vignetting, color, crf, **rows)
    resolution = resolution or photo.shape[1::-1]
    return lit / isp_reference._falloff(vignetting[rows["camera_idx"]], pixel_coords, resolution)


def image_by_image(function, rgb, coords, resolution, settings):
    """`settings` takes an image's number and pixels, and gives its tables, camera and frame."""
    if rgb.numel() == 0:
        return rgb.detach()
    images = rgb[(None,) * (4 - rgb.dim())]
    if coords is not None:
        coords = coords.to(rgb.dtype).expand(*images.shape[:-1], 2)
    results = []
    for number, image in enumerate(images[..., :3]):
        tables, camera, frame = settings(number, image)
        where = {
            "camera_idx": None if camera == -1 else camera,
            "frame_idx": None if frame == -1 else frame,
            "pixel_coords": None if coords is None else coords[number],
        }
        results.append(function(image, *tables, resolution=resolution, **where))
    return torch.cat([torch.stack(results), images[..., 3:]], dim=-1).view(rgb.shape)


def check_stages(draw, function, formula):
    frames, cameras = draw.size(40, least=1), draw.size(5, least=1)
    shape = (draw.size(20_000, 256, 8192),) if draw.chance(0.25) else draw_images(draw)
    where, coords, rows = draw_places(draw, shape, frames, cameras)
    tensors = {"rgb": draw_rgb(draw, shape, may_clip=True), "coords": coords}

    def ours(rgb, coords, **tables):
        return function(rgb, *tables.values(), pixel_coords=coords, **where)

    def reference(rgb, coords, **tables):
        def settings(number, _):
            return tables.values(), *rows[number]

        return image_by_image(formula, rgb, coords, where.get("resolution"), settings)

    (out,) = draw.check(ours, reference, tensors | draw_tables(draw, frames, cameras))
    assert out.dtype == tensors["rgb"].dtype
    assert out.is_contiguous()


@seeded
def test_apply(draw):
    check_stages(draw, isp.apply, isp_reference.camera)


@seeded
def test_invert(draw):
    check_stages(draw, isp.invert, inverse_camera)


def draw_target_and_mask(draw, shape):
    def shared():
        return shape[draw.random.choice([0, 0, len(shape) - 2]) :]

    dtype = draw.random.choice([*DTYPES, torch.uint8, torch.uint8])
    values = torch.rand(*shared(), 3) * (256 if dtype == torch.uint8 else 1)
    tensors = {"target": draw.tensor("target", values, dtype), "mask": None}
    if draw.chance(0.5):
        kept = torch.rand(shared()) < draw.pick("share kept", [0, 0.05, 0.5, 0.9, 0.9, 1])
        tensors["mask"] = draw.tensor("mask", kept if draw.chance(0.5) else 7 * kept.byte())
    return tensors


def draw_padding(draw):
    """The option, and the least side that it allows."""
    options = draw.options(padding=["same", "same", "valid"])
    return options, 1 if options.get("padding") == "same" else 11


def reference_ssim(pred, target, mask, **options):
    if pred.numel() == 0:
        return pred.new_ones(())
    return isp_reference.ssim(pred, target, mask=None if mask is None else mask != 0, **options)


def reference_loss(pred, target, mask, **options):
    if pred.numel() == 0 or (mask is not None and not mask.any()):
        return pred.new_zeros(())
    mask = None if mask is None else mask != 0
    return isp_reference.photometric_loss(pred, target, mask=mask, **options)


def check_comparison(draw, function, reference, **choices):
    options, least_side = draw_padding(draw)
    options |= draw.options(**choices)
    shape = draw_images(draw, least_side)
    if draw.chance(0.15):
        shape = (2, *shape)
    tensors = {"pred": draw.leaf("pred", torch.rand(*shape, 3))} | draw_target_and_mask(draw, shape)
    (out,) = draw.check(partial(function, **options), partial(reference, **options), tensors)
    assert out.dtype == F32


@seeded
def test_photometric_loss(draw):
    check_comparison(draw, isp.photometric_loss, reference_loss, ssim_weight=[0, 0.5, 0.9, 1])


@seeded
def test_ssim(draw):
    check_comparison(draw, isp.ssim, reference_ssim)


def adopt(parameters, tensors):
    """Gives a module's parameters the drawn tensors' memory, and returns them by those names."""
    adopted = dict(zip(tensors, parameters, strict=True))
    for name, parameter in adopted.items():
        parameter.data = tensors[name].detach()
        parameter.requires_grad_(tensors[name].requires_grad)
    return adopted


def draw_controller(draw, controller, number=0):
    dtype = draw.random.choice([F32, F32, F32, *DTYPES])
    tensors = {}
    for index, values in enumerate(controller_parameters("cpu")):
        name = f"controller {number}.{index}"
        # A broadcast convolution would make every pixel of a cell tie.
        tensors[name] = draw.leaf(name, values, dtype, is_written=True)
    return adopt(controller.parameters(), tensors)


def draw_prior(draw, shape):
    if draw.chance(0.3):
        return None
    return draw.leaf("prior", torch.randn(draw.random.choice([(), (1,), shape[:-2], shape[:-2]])))


def predict(image, number, prior, weights):
    own = image.new_zeros(()) if prior is None else prior.flatten()[number % prior.numel()]
    return isp_reference.controller(image, own, weights)


@seeded
def test_controller(draw):
    controller = isp.PPISP(1, 1, device=draw.device).controllers[0]
    shape = draw_images(draw, least_side=3)
    values = torch.rand(*shape, draw.random.choice([3, 3, 4]))
    tensors = {"rgb": draw.tensor("rgb", values, draw.random.choice(DTYPES), is_written=True)}
    tensors |= {"prior": draw_prior(draw, shape)} | draw_controller(draw, controller)

    def reference(rgb, prior, **weights):
        if rgb.numel() == 0:
            return rgb.new_zeros(0), rgb.new_zeros(0, 8)
        weights = list(weights.values())
        if rgb.dim() == 3:
            return predict(rgb, 0, prior, weights)
        each = [predict(image, number, prior, weights) for number, image in enumerate(rgb)]
        return [torch.stack(part) for part in zip(*each, strict=True)]

    results = draw.check(lambda rgb, prior, **_: controller(rgb, prior), reference, tensors)
    assert [result.dtype for result in results] == [F32, F32]


def draw_weights(draw):
    return draw.options(**dict.fromkeys(WEIGHTS, (0.0, -1.0, 0.3, 7.0)))


def reference_regularizer(config, tables):
    return isp_reference.regularizer(tables, [max(getattr(config, name), 0) for name in WEIGHTS])


@seeded
def test_regularizer(draw):
    frames, cameras = draw.size(3000, 512, least=1), draw.size(600, 512, least=1)
    config = isp.PPISPConfig(use_controller=False, **draw_weights(draw))
    module = isp.PPISP(cameras, frames, config, device=draw.device)
    tables = adopt(module.parameters(), draw_tables(draw, frames, cameras))
    (loss,) = draw.check(
        lambda **_: module.get_regularization_loss(),
        lambda **tables: reference_regularizer(config, list(tables.values())),
        tables,
    )
    assert loss.dtype == F32


class ModuleCase:
    """A module in any phase, a call's arguments, and what docs/ppisp.md says that they give."""

    def __init__(self, draw, least_side):
        phases = ["no controller", "untrained", "trained", "distilling", "all train"]
        phase = draw.pick("phase", phases)
        self.predicts_all = phase in ("distilling", "all train")
        self.is_ready = self.predicts_all or phase == "trained"
        self.is_distilling = phase == "distilling"
        ratio = 0 if self.predicts_all else 0.8
        config = isp.PPISPConfig(
            phase != "no controller", phase != "all train", ratio, **draw_weights(draw)
        )
        frames, cameras = draw.size(40, least=1), draw.size(2, least=1)
        self.module = module = isp.PPISP(cameras, frames, config, device=draw.device)
        if phase == "untrained" and draw.pick("has a scheduler", [False, True]):
            module.create_schedulers(module.create_optimizers(), max_optimization_iters=10)

        self.shape = shape = draw_images(draw, max(least_side, 3 * self.is_ready), pixels=10_000)
        self.where, coords, self.rows = draw_places(draw, shape, frames, cameras)
        self.tensors = {"rgb": draw_rgb(draw, shape), "coords": coords}
        self.tensors["prior"] = draw_prior(draw, shape)
        self.tensors |= adopt(module.parameters(recurse=False), draw_tables(draw, frames, cameras))
        for number, controller in enumerate(module.controllers if self.is_ready else ()):
            self.tensors |= draw_controller(draw, controller, number)

    def photo(self, rgb, coords, prior, exposure, vignetting, color, crf, mask=None, **weights):
        if self.is_distilling:
            rgb, exposure, vignetting, color, crf = (
                tensor.detach() for tensor in (rgb, exposure, vignetting, color, crf)
            )
        seen = isp_reference.seen_by_controller(rgb, None if mask is None else mask != 0)

        def settings(number, _):
            image = seen[number] if seen.dim() == 4 else seen
            camera, frame = self.rows[number]
            if camera == -1 or (frame != -1 and not self.predicts_all):
                return (exposure, vignetting, color, crf), camera, frame
            stops, offsets = exposure.new_zeros(()), color.new_zeros(8)
            if self.is_ready:
                own = list(weights.values())[16 * camera :][:16]
                stops, offsets = predict(image, number, prior, own)
            return (stops[None], vignetting, offsets[None], crf), camera, 0

        resolution = self.where.get("resolution")
        return image_by_image(isp_reference.camera, rgb, coords, resolution, settings)


@seeded
def test_module(draw):
    case = ModuleCase(draw, least_side=0)

    def ours(rgb, coords, prior, **_):
        return case.module(rgb, coords, exposure_prior=prior, **case.where)

    (out,) = draw.check(ours, case.photo, case.tensors)
    assert out.dtype == case.tensors["rgb"].dtype


@seeded
def test_module_loss(draw):
    padding, least_side = draw_padding(draw)
    options = padding | draw.options(ssim_weight=[0, 0.5, 1])
    has_details = draw.pick("return_details", [False, True])
    case = ModuleCase(draw, least_side)

    def ours(rgb, coords, prior, target, mask, **_):
        given = {"pixel_coords": coords, "exposure_prior": prior, "mask": mask, **case.where}
        result = case.module.loss(rgb, target, return_details=has_details, **given, **options)
        return [result[0], *result[1]] if has_details else result

    def reference(target, mask, **tensors):
        photo = case.photo(mask=mask, **tensors)[..., :3]
        penalty = reference_regularizer(case.module.config, [tensors[name] for name in TABLES])
        penalty = penalty.detach() if case.is_distilling else penalty
        loss = reference_loss(photo, target, mask, **options) + penalty
        if not has_details:
            return loss
        l1 = reference_loss(photo, target, mask, ssim_weight=0, **padding)
        return loss, photo, l1, reference_ssim(photo, target, mask, **padding), penalty

    results = draw.check(ours, reference, case.tensors | draw_target_and_mask(draw, case.shape))
    assert all(result.dtype == F32 for result in results)
