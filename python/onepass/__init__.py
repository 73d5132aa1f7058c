"""Fused C++/CUDA kernels for PyTorch."""

from importlib.metadata import version

from onepass import isp, losses, memory, multi_tensor

__all__ = ["isp", "losses", "memory", "multi_tensor"]
__version__ = version("onepass")
