"""A differentiable camera: exposure, vignetting, colour and response curve."""

from onepass.isp._apply import apply, invert
from onepass.isp._bake import bake
from onepass.isp._config import PPISPConfig
from onepass.isp._exif import exif_exposures
from onepass.isp._grid import BilateralGrid, slice_grid, total_variation
from onepass.isp._meter import LightMeter
from onepass.isp._module import PPISP
from onepass.isp._photometric import LossDetails, photometric_loss, ssim
from onepass.isp._report import export_report
from onepass.isp._sightings import Sightings
from onepass.isp._start import fit_start

__all__ = [
    "PPISP",
    "BilateralGrid",
    "LightMeter",
    "LossDetails",
    "PPISPConfig",
    "Sightings",
    "apply",
    "bake",
    "exif_exposures",
    "export_report",
    "fit_start",
    "invert",
    "photometric_loss",
    "slice_grid",
    "ssim",
    "total_variation",
]
