"""Runs 4-bit language models from their Hugging Face checkpoints."""

from ._core import __version__

__all__ = ["__version__"]
