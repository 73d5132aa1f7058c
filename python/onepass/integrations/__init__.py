"""onepass behind other libraries' interfaces. None of them needs to be installed to import this."""

from onepass.integrations import megatron, transformers

__all__ = ["megatron", "transformers"]
