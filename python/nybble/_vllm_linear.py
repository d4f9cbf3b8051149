"""The linear method of the vLLM plugin. Written against vLLM 0.35."""

from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from vllm.model_executor.layers.linear import (
    LinearMethodBase,
    register_weight_loader_v2_supported_method,
)
from vllm.model_executor.layers.quantization import modelopt
from vllm.model_executor.parameter import PerTensorScaleParameter

from nybble import ops

# By the address of their packed weights, which is all that a compiled graph can pass.
_layers: WeakValueDictionary[int, ops.Linear] = WeakValueDictionary()


@torch.library.custom_op("nybble::linear", mutates_args=())  # type: ignore[untyped-decorator]
def _linear(x: torch.Tensor, packed: torch.Tensor, out_features: int) -> torch.Tensor:
    layer = _layers.get(packed.data_ptr())
    if layer is None:
        raise RuntimeError("the nybble plugin's weights were moved; turn offloading off")
    return layer(x.contiguous()).contiguous()


@_linear.register_fake  # type: ignore[untyped-decorator]
def _(x: torch.Tensor, packed: torch.Tensor, out_features: int) -> torch.Tensor:
    return x.new_empty((*x.shape[:-1], out_features))


@register_weight_loader_v2_supported_method
class ModelOptNybbleLinearMethod(LinearMethodBase):  # type: ignore[misc]
    """vLLM loads the checkpoint's tensors as usual, and each fused part keeps its own scales."""

    def __init__(self, algorithm: str, config: Any, prefix: str) -> None:
        self.spec, self.context, _ = modelopt.resolve(algorithm, config, prefix)
        self.prefix = prefix

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **extra: Any,
    ) -> None:
        if params_dtype != torch.bfloat16:
            raise ValueError(f"the nybble plugin needs --dtype bfloat16, and not {params_dtype}")
        self.sizes = input_size_per_partition, output_partition_sizes
        shapes = modelopt.Shapes(output_partition_sizes, input_size_per_partition, params_dtype)
        loader = extra.get("weight_loader")
        scheme = modelopt.SCHEME_FOR[self.spec.weight]
        scheme.create_weights(layer, modelopt.WEIGHT, self.context, shapes, loader)
        # Some W4A16 checkpoints have input scales too. A scale that is needed and never loaded
        # stays NaN, which ops.Linear refuses.
        for name in ("weight_scale_2", "input_scale"):
            scales = torch.full((len(output_partition_sizes),), torch.nan, dtype=torch.float32)
            layer.register_parameter(
                name, PerTensorScaleParameter(data=scales, weight_loader=loader)
            )

    def process_weights_after_loading(self, layer: Any) -> None:
        cols, rows = self.sizes
        columns = {
            "weight": layer.weight.split(rows),
            "weight_scale": layer.weight_scale.split(rows),
        }
        columns["weight_scale_2"] = layer.weight_scale_2.split(1)
        if self.spec.activation is not None:
            columns["input_scale"] = layer.input_scale.split(1)
        parts = [{name: each[i] for name, each in columns.items()} for i in range(len(rows))]
        try:
            self.linear = ops.Linear(
                cols, rows, parts, device=layer.weight.device, activation_bits="auto"
            )
        except ValueError as error:
            raise ValueError(f"the nybble plugin cannot load {self.prefix}: {error}") from None
        _layers[self.linear.packed.data_ptr()] = self.linear
        del layer.weight_scale, layer.weight_scale_2, layer.input_scale
        layer.weight = torch.nn.Parameter(self.linear.packed, requires_grad=False)

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        out: torch.Tensor = torch.ops.nybble.linear(x, layer.weight, sum(self.sizes[1]))
        return out if bias is None else out + bias


def install() -> None:
    for algorithm in ("NVFP4", "W4A16_NVFP4"):
        modelopt.LINEAR_METHOD_BUILDERS[algorithm] = partial(ModelOptNybbleLinearMethod, algorithm)
