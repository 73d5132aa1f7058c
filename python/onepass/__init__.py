"""Fused C++/CUDA kernels for PyTorch."""

from importlib.metadata import version

from onepass import integrations, isp, losses, memory, multi_tensor

__all__ = ["integrations", "isp", "losses", "memory", "multi_tensor"]
__version__ = version("onepass")
