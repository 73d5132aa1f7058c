"""Spoils a photograph with a hidden camera, then finds that camera by gradient descent."""

import math
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageOps
from skimage import data, util
from torch import Tensor, nn
from tqdm import trange

import onepass

_LONGEST_SIDE = 512
_CAPTION_HEIGHT = 32


def load_photo(path: Path | None) -> Tensor:
    """[H, W, 3] from 0 to 1. The default is NASA's public-domain portrait of Eileen Collins."""
    with Image.fromarray(data.astronaut()) if path is None else Image.open(path) as stored:
        image = ImageOps.exif_transpose(stored)
    if image.mode.startswith("I;16"):  # Pillow's conversion would clip these instead of scaling
        image = Image.fromarray(util.img_as_ubyte(np.asarray(image, dtype=np.uint16)))
    image = image.convert("RGB")
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    return torch.from_numpy(np.array(image)) / 255


class Camera(nn.Module):
    """One camera and one frame. It starts as the identity."""

    def __init__(self) -> None:
        super().__init__()
        # The toe, the shoulder and the gamma are a floor plus a softplus; these make each 1.
        straight = [math.log(math.expm1(1 - floor)) for floor in (0.3, 0.3, 0.1)]
        self.exposure = nn.Parameter(torch.zeros(1))
        self.vignetting = nn.Parameter(torch.zeros(1, 3, 5))
        self.color = nn.Parameter(torch.zeros(1, 8))
        self.crf = nn.Parameter(torch.tensor([*straight, 0.0]).repeat(1, 3, 1))

    def forward(self, rgb: Tensor) -> Tensor:
        return onepass.isp.apply(
            rgb, self.exposure, self.vignetting, self.color, self.crf, camera_idx=0, frame_idx=0
        )


@torch.no_grad()
def hidden_camera() -> Camera:
    """Underexposed and too warm, with dark corners and a harsh curve."""
    camera = Camera()
    camera.exposure.sub_(0.4)
    camera.vignetting.add_(torch.tensor([0.04, -0.03, -1.3, 0.3, 0.0]))
    camera.color.add_(torch.tensor([0.3, -0.2, -0.4, 0.3, 0.2, -0.3, 2.5, 0.8]))
    camera.crf.add_(torch.tensor([0.5, 0.3, -0.2, 0.1]))
    return camera


def psnr(image: Tensor, target: Tensor) -> float:
    return -10 * nn.functional.mse_loss(image, target).log10().item()


def fit(camera: Camera, photo: Tensor, target: Tensor, steps: int = 800) -> None:
    # A unit of colour moves the image far less than a unit of the others.
    others = [camera.exposure, camera.vignetting, camera.crf]
    optimizer = torch.optim.Adam(
        [{"params": others}, {"params": [camera.color]}], betas=(0.9, 0.99)
    )
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, [0.05, 0.25], steps, pct_start=0.1, cycle_momentum=False
    )
    progress = trange(steps, desc="Fitting", unit="step", mininterval=0.5)
    for step in progress:
        optimizer.zero_grad()
        image = camera(photo)
        nn.functional.mse_loss(image, target).backward()
        optimizer.step()
        schedule.step()
        with torch.no_grad():
            # A lens only darkens. Where the falloff rises past 1 it is clamped and stops learning.
            camera.vignetting[..., 2].clamp_(max=0)
        if step % 20 == 0:
            progress.set_postfix_str(f"{psnr(image, target):.1f} dB", refresh=False)


def _caption(label: str, width: int) -> Image.Image:
    caption = Image.new("RGB", (width, _CAPTION_HEIGHT), "white")
    ImageDraw.Draw(caption).text((8, 6), label, "black", font_size=18)
    return caption


def save_side_by_side(images: dict[str, Tensor], path: Path) -> None:
    height, width, _ = next(iter(images.values())).shape
    column = max(width, 200)
    sheet = Image.new("RGB", (column * len(images), height + _CAPTION_HEIGHT), "white")
    for index, (label, image) in enumerate(images.items()):
        pixels = (255 * image).round().byte().cpu().numpy()
        sheet.paste(Image.fromarray(pixels), (index * column, _CAPTION_HEIGHT))
        sheet.paste(_caption(label, column), (index * column, 0))
    sheet.save(path)


def is_side_by_side(path: Path) -> bool:
    """Whether `recover_camera` made this picture."""
    try:
        with Image.open(path) as sheet:
            column = sheet.width // 3
            last = sheet.crop((2 * column, 0, sheet.width, _CAPTION_HEIGHT))
    except (OSError, Image.DecompressionBombError):
        return False
    return last.tobytes() == _caption("Target", column).tobytes()


def recover_camera(photo: Tensor, picture: Path) -> tuple[float, float]:
    """Returns the PSNR against the spoiled photo before and after the fit."""
    camera = Camera().to(photo.device)
    with torch.no_grad():
        target = hidden_camera().to(photo.device)(photo)
        before = camera(photo)
    fit(camera, photo, target)
    after = camera(photo).detach()
    scores = psnr(before, target), psnr(after, target)
    labels = f"Before: {scores[0]:.1f} dB", f"After: {scores[1]:.1f} dB", "Target"
    save_side_by_side(dict(zip(labels, (before, after, target), strict=True)), picture)
    return scores
