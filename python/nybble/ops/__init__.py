"""Nybble's kernels for PyTorch tensors: forward passes only. See docs/pytorch.md."""

from nybble.ops._delta_rule import (
    chunk_gated_delta_rule,
    fused_recurrent_gated_delta_rule,
    solve_tril,
)
from nybble.ops._devices import last_kernel
from nybble.ops._linear import Linear

__all__ = [
    "Linear",
    "chunk_gated_delta_rule",
    "fused_recurrent_gated_delta_rule",
    "last_kernel",
    "solve_tril",
]
