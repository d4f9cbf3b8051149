"""The quantized linear layer."""

from collections.abc import Mapping, Sequence
from typing import Literal

import torch

from nybble.ops._checks import as_rows, expect, expect_aligned
from nybble.ops._devices import capsule, open_device

Tensors = Mapping[str, torch.Tensor]

STRIDE_MULTIPLE = 8
LAUNCH_ROWS = 32768
MAX_FEATURES = 2**20
TO_BF16, TO_F32, ADD_TO_F32 = range(3)
TYPE_NAMES = {
    torch.float32: "F32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.uint8: "U8",
    torch.int32: "I32",
}


def _named_bytes(name: str, tensor: object) -> tuple[str, str, list[int], object]:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(tensor).__name__}")
    host = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8)
    return name, TYPE_NAMES.get(tensor.dtype, str(tensor.dtype)), list(tensor.shape), capsule(host)


class Linear:
    """x @ W.T, from the tensors that a checkpoint holds for W.

    `tensors` maps what follows the module's name, such as "weight" and "weight_scale", to each
    tensor. Lists of them and of `out_features` fuse several layers of one input, side by side, or
    with `gated` as silu(first) * second. The tensors are repacked once, and are not kept.

    `activation_bits` is the fewest bits to which a kernel may round x, as in `--activation-bits`.
    With "auto", an input scale among the tensors counts as the checkpoint's declaration.
    """

    packed: torch.Tensor  # The bytes that the kernels read.

    def __init__(
        self,
        in_features: int,
        out_features: int | Sequence[int],
        tensors: Tensors | Sequence[Tensors],
        *,
        device: torch.device | str,
        gated: bool = False,
        activation_bits: Literal[16, 8, 4, "auto"] = 16,
        gptq_version: Literal[1, 2] | None = None,
    ) -> None:
        rows = [out_features] if isinstance(out_features, int) else list(out_features)
        parts = [tensors] if isinstance(tensors, Mapping) else list(tensors)
        if len(rows) != len(parts) or not rows:
            raise ValueError(
                f"there are {len(rows)} out_features and {len(parts)} sets of tensors, "
                "but there must be as many of each, and at least one"
            )
        if not all(1 <= size <= MAX_FEATURES for size in (in_features, *rows)):
            raise ValueError(f"the sizes {in_features} and {rows} must be 1 to {MAX_FEATURES}")
        if gated and (len(rows) != 2 or rows[0] != rows[1]):
            raise ValueError(f"a gated layer needs two parts of one size, and these have {rows}")
        if activation_bits not in (16, 8, 4, "auto"):
            raise ValueError(f'activation_bits must be 16, 8, 4 or "auto", not {activation_bits!r}')
        if gptq_version not in (1, 2, None):
            raise ValueError(f"gptq_version must be 1 or 2, not {gptq_version!r}")
        self.in_features = in_features
        self.out_features = rows[0] if gated else sum(rows)
        self.gated = gated
        self.device = torch.empty(0, device=device).device
        self._device = open_device(self.device)
        with self._device.held():
            self._device.expect_no_capture()
            self._layer = self._device.native.layer(
                [[_named_bytes(*item) for item in part.items()] for part in parts],
                rows,
                in_features,
                gated,
                None if activation_bits == "auto" else activation_bits,
                gptq_version or 0,
                self._allocate,
            )

    def _allocate(self, size: int) -> object:
        self.packed = self._device.allocate(size)
        # The weights are packed on another stream, and this one may still be using the block.
        if self.device.type == "cuda":
            torch.cuda.current_stream().synchronize()
        return capsule(self.packed)

    @property
    def format(self) -> str:
        """Such as "NVFP4 W4A16"."""
        return self._layer.format

    def __call__(self, x: torch.Tensor, out_dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        """`x` is BF16 [..., in_features]. The result is BF16, or FP32 if the layer is not gated."""
        if out_dtype not in (torch.bfloat16, torch.float32):
            raise TypeError(f"out_dtype must be torch.bfloat16 or torch.float32, not {out_dtype}")
        self._expect_input(x)
        padded = self.out_features + -self.out_features % STRIDE_MULTIPLE
        out = x.new_empty((*x.shape[:-1], padded), dtype=out_dtype)[..., : self.out_features]
        self._multiply(x, out, TO_BF16 if out_dtype == torch.bfloat16 else TO_F32)
        return out

    def add_to(self, residual: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        """Adds the layer's result to an FP32 tensor in place, and returns that."""
        self._expect_input(x)
        shape = (*x.shape[:-1], self.out_features)
        expect("residual", residual, [torch.float32], shape, self.device)
        expect_aligned("residual", residual)
        self._multiply(x, residual, ADD_TO_F32)
        return residual

    def _expect_input(self, x: torch.Tensor) -> None:
        leading = x.shape[:-1] if isinstance(x, torch.Tensor) else ()
        expect("x", x, [torch.bfloat16], (*leading, self.in_features), self.device)
        expect_aligned("x", x)

    def _multiply(self, x: torch.Tensor, out: torch.Tensor, output: int) -> None:
        if self.gated and output != TO_BF16:
            raise TypeError("a gated layer's result is torch.bfloat16 only")
        if x.numel() == 0:
            return
        x = as_rows("x", x, 1, STRIDE_MULTIPLE)
        out = as_rows("residual", out, 1, STRIDE_MULTIPLE)
        with self._device.held():
            for first in range(0, len(x), LAUNCH_ROWS):
                rows = slice(first, first + LAUNCH_ROWS)
                launch = self._layer.for_tokens(min(LAUNCH_ROWS, len(x) - first), output)
                place = self._device.place(launch, with_state=True)
                launch.linear(place, self._layer, capsule(x[rows]), capsule(out[rows]), output)
