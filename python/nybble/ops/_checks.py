"""What the kernels need of a tensor. Nothing here copies or converts one."""

from collections.abc import Sequence

import torch

VECTOR_BYTES = 16
MAX_STRIDE = 2**31 - 1


def expect(
    name: str,
    tensor: object,
    dtypes: Sequence[torch.dtype],
    shape: Sequence[int | str],
    device: torch.device | None = None,
) -> None:
    """A string in `shape` stands for any size above 0."""
    if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
        raise TypeError(f"{name} must be a dense torch.Tensor, not {type(tensor).__name__}")
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} is {tensor.dtype}, but must be {' or '.join(map(str, dtypes))}")
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but must be on {device}")
    if tensor.ndim != len(shape) or not all(
        size > 0 if isinstance(wanted, str) else size == wanted
        for size, wanted in zip(tensor.shape, shape, strict=True)
    ):
        wanted = ", ".join(map(str, shape))
        raise ValueError(f"{name} has shape {list(tensor.shape)}, but must have [{wanted}]")
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            f"{name} requires a gradient, and there is no backward pass; use torch.no_grad()"
        )


def as_rows(name: str, tensor: torch.Tensor, inner: int, multiple: int = 1) -> torch.Tensor:
    """A view whose first axis runs over all but the last `inner` axes, which must be contiguous.

    Rows lie a multiple of `multiple` elements apart.
    """
    try:
        rows = tensor.view(-1, *tensor.shape[-inner:])
    except RuntimeError:
        rows = None
    if rows is None or not rows[0].is_contiguous():
        fault = "its rows must be contiguous and evenly spaced"
    elif len(rows) > 1 and not rows[0].numel() <= rows.stride(0) <= MAX_STRIDE:
        fault = "its rows must not overlap, nor lie 2^31 elements apart"
    elif len(rows) > 1 and rows.stride(0) % multiple:
        fault = f"its rows must lie a multiple of {multiple} elements apart"
    else:
        return rows
    raise ValueError(
        f"{name} has shape {list(tensor.shape)} and strides {tensor.stride()}: {fault}"
    )


def expect_aligned(name: str, tensor: torch.Tensor) -> None:
    if tensor.data_ptr() % VECTOR_BYTES:
        raise ValueError(f"{name} must start on a multiple of {VECTOR_BYTES} bytes; use .clone()")


def expect_contiguous(name: str, tensor: torch.Tensor) -> None:
    if not tensor.is_contiguous():
        raise ValueError(f"{name} has strides {tensor.stride()}, but must be contiguous")


def expect_at_most(what: str, count: int, most: int) -> None:
    if count > most:
        raise ValueError(f"there are {count} {what}, and a call takes at most {most}")
