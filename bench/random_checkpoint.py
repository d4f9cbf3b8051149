"""Writes a Qwen3.6 checkpoint, dense or MoE, at the speed of a copy, for measuring how it loads.

The text model's tensors have the names, types and shapes of Model Optimizer's mixed format. Their
bytes repeat a random block of valid values, scaled so that the logits stay finite.
"""

import json
import math
import random
import re
import shutil
import struct
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

PREFIX = "model.language_model."
INDEX = "model.safetensors.index.json"
SHARDS = 3
BLOCK_BYTES = (4 << 20) + 2
ELEMENT_BYTES = {"U8": 1, "F8_E4M3": 1, "BF16": 2, "F32": 4}
TOKENIZER = Path(__file__).resolve().parents[1] / "tests/fixtures/qwen3-fp8"


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: str
    shape: tuple[int, ...]
    block: bytes

    @property
    def size(self) -> int:
        return math.prod(self.shape) * ELEMENT_BYTES[self.dtype]


class Inventory:
    def __init__(self, configs: Path) -> None:
        self.config: dict[str, Any] = read_json(configs / "config.json")["text_config"]
        quantization = read_json(configs / "hf_quant_config.json")["quantization"]
        self.quantized: dict[str, Any] = quantization["quantized_layers"]

        self.codes = random.Random(0).randbytes(BLOCK_BYTES)
        # Any E4M3 but NaN; block scales of 32 to 120; BF16 values of size 1/128 to 1/32.
        self.e4m3 = self.codes.translate(bytes(0 if b & 0x7F == 0x7F else b for b in range(256)))
        self.block_scales = self.codes.translate(bytes(0x60 | b & 0x0F for b in range(256)))
        halves = bytearray(self.codes)
        halves[1::2] = halves[1::2].translate(bytes(0x3C | b & 0x80 for b in range(256)))
        self.halves = bytes(halves)

    def bf16(self, name: str, *shape: int) -> Tensor:
        return Tensor(name, "BF16", shape, self.halves)

    def matrix(self, module: str, size_n: int, size_k: int) -> Iterator[Tensor]:
        def scalar(name: str, value: float) -> Tensor:
            return Tensor(f"{module}.{name}", "F32", (), struct.pack("<f", value))

        # One entry covers all the experts of a layer.
        entry = self.quantized.get(re.sub(r"\.experts\..*", ".experts", module))
        if entry is None:
            yield self.bf16(module + ".weight", size_n, size_k)
            return
        if entry["quant_algo"] == "FP8":
            yield Tensor(module + ".weight", "F8_E4M3", (size_n, size_k), self.e4m3)
            yield scalar("weight_scale", 1 / (100 * math.sqrt(size_k)))
        else:
            yield Tensor(module + ".weight", "U8", (size_n, size_k // 2), self.codes)
            yield Tensor(
                module + ".weight_scale", "F8_E4M3", (size_n, size_k // 16), self.block_scales
            )
            yield scalar("weight_scale_2", 1 / (200 * math.sqrt(size_k)))
        yield scalar("input_scale", 0.05)

    def attention(self, name: str) -> Iterator[Tensor]:
        hidden, head_dim = self.config["hidden_size"], self.config["head_dim"]
        queries = self.config["num_attention_heads"] * head_dim
        keys = self.config["num_key_value_heads"] * head_dim
        yield from self.matrix(name + "q_proj", 2 * queries, hidden)
        yield from self.matrix(name + "k_proj", keys, hidden)
        yield from self.matrix(name + "v_proj", keys, hidden)
        yield from self.matrix(name + "o_proj", hidden, queries)
        yield self.bf16(name + "q_norm.weight", head_dim)
        yield self.bf16(name + "k_norm.weight", head_dim)

    def delta(self, name: str) -> Iterator[Tensor]:
        config = self.config
        hidden, heads = config["hidden_size"], config["linear_num_value_heads"]
        values = heads * config["linear_value_head_dim"]
        channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + values
        yield from self.matrix(name + "in_proj_qkv", channels, hidden)
        yield from self.matrix(name + "in_proj_z", values, hidden)
        yield from self.matrix(name + "in_proj_a", heads, hidden)
        yield from self.matrix(name + "in_proj_b", heads, hidden)
        yield from self.matrix(name + "out_proj", hidden, values)
        yield self.bf16(name + "conv1d.weight", channels, 1, config["linear_conv_kernel_dim"])
        yield self.bf16(name + "norm.weight", config["linear_value_head_dim"])
        yield self.bf16(name + "A_log", heads)
        yield self.bf16(name + "dt_bias", heads)

    def mlp(self, name: str, intermediate: int) -> Iterator[Tensor]:
        hidden = self.config["hidden_size"]
        yield from self.matrix(name + "gate_proj", intermediate, hidden)
        yield from self.matrix(name + "up_proj", intermediate, hidden)
        yield from self.matrix(name + "down_proj", hidden, intermediate)

    def moe(self, name: str) -> Iterator[Tensor]:
        config = self.config
        yield from self.matrix(name + "gate", config["num_experts"], config["hidden_size"])
        yield from self.matrix(name + "shared_expert_gate", 1, config["hidden_size"])
        yield from self.mlp(name + "shared_expert.", config["shared_expert_intermediate_size"])
        for expert in range(config["num_experts"]):
            yield from self.mlp(f"{name}experts.{expert}.", config["moe_intermediate_size"])

    def tensors(self) -> Iterator[Tensor]:
        hidden = self.config["hidden_size"]
        yield self.bf16(PREFIX + "embed_tokens.weight", self.config["vocab_size"], hidden)
        for index, kind in enumerate(self.config["layer_types"]):
            layer = f"{PREFIX}layers.{index}."
            yield self.bf16(layer + "input_layernorm.weight", hidden)
            yield self.bf16(layer + "post_attention_layernorm.weight", hidden)
            if kind == "full_attention":
                yield from self.attention(layer + "self_attn.")
            else:
                yield from self.delta(layer + "linear_attn.")
            if "num_experts" in self.config:
                yield from self.moe(layer + "mlp.")
            else:
                yield from self.mlp(layer + "mlp.", self.config["intermediate_size"])
        yield self.bf16(PREFIX + "norm.weight", hidden)
        yield from self.matrix("lm_head", self.config["vocab_size"], hidden)


def read_json(path: Path) -> Any:
    return json.loads(path.read_text())


def write_shard(path: Path, tensors: list[Tensor]) -> None:
    """As the safetensors library does: the widest types first, which keeps each tensor aligned."""
    tensors = sorted(tensors, key=lambda tensor: (-ELEMENT_BYTES[tensor.dtype], tensor.name))
    header, offset = {}, 0
    for tensor in tensors:
        offsets = [offset, offset := offset + tensor.size]
        header[tensor.name] = {
            "dtype": tensor.dtype,
            "shape": tensor.shape,
            "data_offsets": offsets,
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("xb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for tensor in tensors:
            for done in range(0, tensor.size, len(tensor.block)):
                file.write(memoryview(tensor.block)[: tensor.size - done])


def write_checkpoint(configs: Path, folder: Path) -> None:
    """A folder that already holds a whole checkpoint is left as it is."""
    if (folder / INDEX).exists():
        return
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.iterdir()):
        raise FileExistsError(f"{folder} is not empty and holds no whole checkpoint")
    for name in ("config.json", "hf_quant_config.json"):
        shutil.copyfile(configs / name, folder / name)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(TOKENIZER / name, folder / name)

    tensors = list(Inventory(configs).tensors())
    total = sum(tensor.size for tensor in tensors)
    shards: dict[str, list[Tensor]] = {}
    offset = 0
    for tensor in tensors:
        name = f"model-{1 + offset * SHARDS // total:05}-of-{SHARDS:05}.safetensors"
        shards.setdefault(name, []).append(tensor)
        offset += tensor.size
    with ThreadPoolExecutor(SHARDS) as pool:
        list(pool.map(write_shard, [folder / name for name in shards], shards.values()))
    files = {tensor.name: name for name, members in shards.items() for tensor in members}
    (folder / INDEX).write_text(
        json.dumps({"metadata": {"total_size": total}, "weight_map": files})
    )
