"""A differentiable camera: exposure, vignetting, colour and response curve."""

from onepass.isp._apply import apply

__all__ = ["apply"]
