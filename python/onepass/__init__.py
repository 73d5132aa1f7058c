"""Fused C++/CUDA kernels for PyTorch."""

from importlib.metadata import version

from onepass import integrations, isp, losses, memory, multi_tensor, optim

__all__ = ["integrations", "isp", "losses", "memory", "multi_tensor", "optim"]
__version__ = version("onepass")
