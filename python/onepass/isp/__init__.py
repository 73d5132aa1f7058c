"""A differentiable camera: exposure, vignetting, colour and response curve."""

from onepass.isp._apply import apply, invert
from onepass.isp._config import PPISPConfig
from onepass.isp._exif import exif_exposures
from onepass.isp._module import PPISP
from onepass.isp._report import export_report

__all__ = ["PPISP", "PPISPConfig", "apply", "exif_exposures", "export_report", "invert"]
