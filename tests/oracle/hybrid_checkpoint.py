"""A random four-layer Qwen3.6 checkpoint in Model Optimizer's mixed format.

Its projections are FP8 with a scale each, its MLPs and head are W4A16_NVFP4, and it declares an
FP8 cache with no scales, all as in nvidia/Qwen3.6-27B-NVFP4.
"""

import json
import math
import shutil
from dataclasses import dataclass

import torch
from oracle_server import ROOT
from safetensors.torch import save_file

PREFIX = "model.language_model."
LAYER_TYPES = ["linear_attention"] * 3 + ["full_attention"]
HEAD_DIM = 256
DELTA_DIM = 128
E4M3_MAX = 448.0
E2M1 = [sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]


@dataclass(frozen=True)
class Size:
    vocab: int
    hidden: int
    mlp: int
    query_heads: int
    kv_heads: int
    delta_key_heads: int
    delta_value_heads: int


FULL = Size(248320, 5120, 17408, 24, 4, 16, 48)
TOY = Size(1024, 256, 528, 2, 1, 1, 3)


def text_config(size):
    return {
        "vocab_size": size.vocab,
        "hidden_size": size.hidden,
        "intermediate_size": size.mlp,
        "num_hidden_layers": len(LAYER_TYPES),
        "layer_types": LAYER_TYPES,
        "num_attention_heads": size.query_heads,
        "num_key_value_heads": size.kv_heads,
        "head_dim": HEAD_DIM,
        "linear_num_key_heads": size.delta_key_heads,
        "linear_num_value_heads": size.delta_value_heads,
        "linear_key_head_dim": DELTA_DIM,
        "linear_value_head_dim": DELTA_DIM,
        "linear_conv_kernel_dim": 4,
        "max_position_embeddings": 262144,
        "rms_norm_eps": 1e-6,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e7,
            "partial_rotary_factor": 0.25,
            "mrope_interleaved": True,
            "mrope_section": [11, 11, 10],
        },
        "tie_word_embeddings": False,
    }


class RandomTensors(dict):
    """A matrix's `gain` is the size of its outputs for inputs of size 1. The gains let each
    sublayer add about as much to the residual stream as the embedding does."""

    def __init__(self, size, device):
        self.size = size
        self.random = {"generator": torch.Generator(device).manual_seed(0), "device": device}
        self.bf16(PREFIX + "embed_tokens.weight", (size.vocab, size.hidden), 1.0)
        for index, kind in enumerate(LAYER_TYPES):
            layer = f"{PREFIX}layers.{index}."
            self.bf16(layer + "input_layernorm.weight", (size.hidden,), 0.2)
            self.bf16(layer + "post_attention_layernorm.weight", (size.hidden,), 0.2)
            if kind == "full_attention":
                self.attention(layer + "self_attn.")
            else:
                self.delta(layer + "linear_attn.")
            self.nvfp4(layer + "mlp.gate_proj", size.mlp, size.hidden, gain=1.2)
            self.nvfp4(layer + "mlp.up_proj", size.mlp, size.hidden, gain=0.7)
            self.nvfp4(layer + "mlp.down_proj", size.hidden, size.mlp, gain=1.0)
        self.bf16(PREFIX + "norm.weight", (size.hidden,), 0.2)
        self.nvfp4("lm_head", size.vocab, size.hidden, gain=2.0)

    def attention(self, name):
        hidden = self.size.hidden
        queries, keys = self.size.query_heads * HEAD_DIM, self.size.kv_heads * HEAD_DIM
        self.fp8(name + "q_proj", 2 * queries, hidden, gain=1.0)
        self.fp8(name + "k_proj", keys, hidden, gain=0.6)
        self.fp8(name + "v_proj", keys, hidden, gain=1.5)
        self.fp8(name + "o_proj", hidden, queries, gain=3.0)
        # Scores spread by 1.7 squared, so that a handful of thousands of keys take most weight.
        self.bf16(name + "q_norm.weight", (HEAD_DIM,), 0.2, mean=0.7)
        self.bf16(name + "k_norm.weight", (HEAD_DIM,), 0.2, mean=0.7)

    def delta(self, name):
        hidden, heads = self.size.hidden, self.size.delta_value_heads
        values = heads * DELTA_DIM
        channels = 2 * self.size.delta_key_heads * DELTA_DIM + values
        self.fp8(name + "in_proj_qkv", channels, hidden, gain=0.5)
        self.fp8(name + "in_proj_z", values, hidden, gain=1.2)
        self.fp8(name + "out_proj", hidden, values, gain=0.8)
        self.bf16(name + "in_proj_a.weight", (heads, hidden), hidden**-0.5)
        self.bf16(name + "in_proj_b.weight", (heads, hidden), 1.5 * hidden**-0.5)
        self.bf16(name + "conv1d.weight", (channels, 1, 4), 0.5)
        self.bf16(name + "norm.weight", (DELTA_DIM,), 0.2, mean=1.0)
        self.bf16(name + "A_log", (heads,), 0.3)
        # From head to head, the state fades over 10,000 down to 30 tokens.
        fading = torch.linspace(math.log(1e-4), math.log(1 / 30), heads)
        self[name + "dt_bias"] = fading.to(self.random["device"], torch.bfloat16)

    def bf16(self, name, shape, spread, mean=0.0):
        self[name] = torch.randn(shape, **self.random).mul_(spread).add_(mean).bfloat16()

    def fp8(self, module, size_n, size_k, gain):
        weight = torch.randn(size_n, size_k, **self.random) * (gain / size_k**0.5)
        scale = weight.abs().max() / E4M3_MAX
        self[module + ".weight"] = to_e4m3(weight / scale)
        self[module + ".weight_scale"] = scale

    def nvfp4(self, module, size_n, size_k, gain):
        codes = torch.randint(256, (size_n, size_k // 2), dtype=torch.uint8, **self.random)
        scales = to_e4m3(64 * (torch.randn(size_n, size_k // 16, **self.random) / 2).exp())
        power = torch.tensor(E2M1).square().mean().item() * scales.float().square().mean()
        self[module + ".weight"] = codes
        self[module + ".weight_scale"] = scales
        self[module + ".weight_scale_2"] = gain / (power * size_k).sqrt()


def to_e4m3(values):
    return values.clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn)


def modules_of(tensors, dtype):
    return [
        name.removesuffix(".weight")
        for name, tensor in tensors.items()
        if name.endswith(".weight") and tensor.dtype == dtype
    ]


def dequantize(tensors):
    """The model's parameters in FP32."""
    weights = {}
    for name, tensor in tensors.items():
        if tensor.dtype == torch.bfloat16:
            weights[name] = tensor.float()
        elif tensor.dtype == torch.uint8:
            pairs = torch.tensor(
                [(low, high) for high in E2M1 for low in E2M1], device=tensor.device
            )
            scales = tensors[name + "_scale"].float() * tensors[name + "_scale_2"]
            weight = torch.empty(len(tensor), 2 * tensor.shape[1], device=tensor.device)
            for rows, codes in zip(weight.split(8192), tensor.split(8192), strict=True):
                rows.copy_(pairs[codes.long()].flatten(1))
            weights[name] = weight.view(*scales.shape, 16).mul_(scales[..., None]).flatten(1)
        elif name.endswith(".weight"):
            weights[name] = tensor.float() * tensors[name + "_scale"]
    return weights


def write_checkpoint(folder, size, tensors):
    layers = {name: {"quant_algo": "FP8"} for name in modules_of(tensors, torch.float8_e4m3fn)}
    for name in modules_of(tensors, torch.uint8):
        layers[name] = {"quant_algo": "W4A16_NVFP4", "group_size": 16}
    files = {
        "config.json": {
            "architectures": ["Qwen3_5ForConditionalGeneration"],
            "model_type": "qwen3_5",
            "text_config": text_config(size) | {"model_type": "qwen3_5_text"},
        },
        "hf_quant_config.json": {
            "producer": {"name": "modelopt"},
            "quantization": {
                "quant_algo": "MIXED_PRECISION",
                "kv_cache_quant_algo": "FP8",
                "quantized_layers": layers,
            },
        },
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(ROOT / "tests/fixtures/qwen3-fp8" / name, folder / name)
    save_file(tensors, folder / "model.safetensors")
