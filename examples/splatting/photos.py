"""Turns a photo from any of COLMAP's lenses into the pinhole image that is rendered."""

import copy
import math
from pathlib import Path

import numpy as np
import pycolmap
import torch
from PIL import ExifTags, Image
from torch import Tensor

from examples.splatting.settings import InputError

_SSIM_WINDOW = 11
_SATURATED_ISO = 65535  # the usual tag has 16 bits, and a higher ISO goes in one of the others
_ISO_TAGS = "ISOSpeedRatings", "StandardOutputSensitivity", "RecommendedExposureIndex", "ISOSpeed"


class Lens:
    """A pinhole camera that sees nothing outside a COLMAP camera's photo, with as many pixels."""

    def __init__(self, camera: pycolmap.Camera, downscale: int, device: str) -> None:
        label = f"Camera {camera.camera_id} ({camera.model_name})"
        if not camera.is_perspective():
            raise InputError(f"{label} has no pinhole view. Cut its photos into perspective ones.")
        self.stored_size: tuple[int, int] = camera.width, camera.height
        self.size = width, height = camera.width // downscale, camera.height // downscale
        if min(self.size) < _SSIM_WINDOW:
            raise InputError(
                f"{label} is {width}x{height} at --downscale {downscale}, "
                f"and SSIM needs {_SSIM_WINDOW} pixels a side"
            )
        camera = copy.copy(camera)
        camera.rescale(width, height)
        matrix = camera.calibration_matrix()

        # Where each pixel lies on the sensor. Vignetting belongs there, not to the pinhole image.
        self.pixel_coords: Tensor | None = None
        if not (camera.is_perspective_pinhole() and camera.is_undistorted()):
            columns, rows = np.meshgrid(np.arange(width) + 0.5, np.arange(height) + 0.5)
            pixels = np.stack([columns, rows, np.ones_like(rows)], axis=-1)
            rim = np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])
            # Zooming in until the rim has photo behind it spares every step a mask.
            for _ in range(500):
                seen = camera.img_from_cam(rim @ np.linalg.inv(matrix).T)
                if ((seen >= 0) & (seen <= self.size)).all():
                    break
                matrix[[0, 1], [0, 1]] *= 1.002
            else:
                raise InputError(f"{label} cannot be undistorted: {camera.params_to_string()}")
            seen = camera.img_from_cam(pixels.reshape(-1, 3) @ np.linalg.inv(matrix).T)
            self.pixel_coords = torch.tensor(seen).view(height, width, 2).to(device, torch.float32)
        self.matrix = torch.tensor(matrix, dtype=torch.float32, device=device)

    def undistort(self, photo: Tensor) -> Tensor:
        if self.pixel_coords is None:
            return photo
        grid = 2 * self.pixel_coords / self.pixel_coords.new_tensor(self.size) - 1
        planes = photo.permute(2, 0, 1).float()
        planes = torch.nn.functional.grid_sample(
            planes[None], grid[None], "bicubic", "border", False
        )
        return planes[0].permute(1, 2, 0).round().clamp(0, 255).byte().contiguous()


def _positive(value: object) -> float | None:
    """EXIF values come as fractions, lists, 0/0 and worse."""
    try:
        number = float(np.ravel(np.array(value, dtype=float))[0])
    except (TypeError, ValueError, IndexError, ZeroDivisionError):
        return None
    return number if 0 < number < math.inf else None


def _exposure(tags: dict[int, object]) -> list[float | None]:
    def number(name: str) -> float | None:
        return _positive(tags.get(ExifTags.Base[name]))

    iso = next((own for own in map(number, _ISO_TAGS) if own not in (None, _SATURATED_ISO)), None)
    return [number("ExposureTime"), iso, number("FNumber")]


def read_photo(path: Path, lens: Lens) -> tuple[Tensor, list[float | None]]:
    """The undistorted bytes, and the shutter time, ISO and f-number as far as EXIF has them."""
    try:
        # EXIF's orientation is not applied: COLMAP's poses are for the pixels as stored.
        with Image.open(path) as image:
            if image.size != lens.stored_size:
                raise InputError(
                    "The photo {} is {}x{}, but its camera in the COLMAP model is {}x{}".format(
                        path, *image.size, *lens.stored_size
                    )
                )
            if image.mode.startswith(("I", "F")):  # Pillow would clip these, not scale them
                raise InputError(f"The photo {path} has mode {image.mode}; convert it to 8 bits")
            exif = image.getexif()
            # onepass-isp has evened such photos out, whatever their exposure tags say.
            is_corrected = str(exif.get(ExifTags.Base.ProcessingSoftware)).startswith("onepass-isp")
            tags = {} if is_corrected else exif.get_ifd(ExifTags.IFD.Exif)
            pixels = np.array(image.convert("RGB").resize(lens.size, Image.Resampling.LANCZOS))
    except FileNotFoundError as error:
        is_cut = any(other.name.startswith(f"{path.name} ") for other in path.parent.glob("*"))
        hint = ". A text model cuts names at a space; use a binary one." if is_cut else ""
        raise InputError(
            f"The COLMAP model names the photo {path}, which is missing{hint}"
        ) from error
    except (OSError, Image.DecompressionBombError) as error:
        raise InputError(f"Cannot read the photo {path}: {error}") from error
    photo = lens.undistort(torch.from_numpy(pixels).to(lens.matrix.device))
    return photo, _exposure(tags)
