"""ops.Linear against dequantize-then-multiply."""

import json
import zlib
from pathlib import Path

import pytest
import torch
from nybble import ops
from safetensors.torch import load_file
from torch_support import dequantize, random_weight, relative_error

FIXTURES = Path(__file__).parents[1] / "fixtures"
MODULE = "model.layers.0.mlp.down_proj"
BF16_ERROR = 4e-3  # of the result's rounding, and on a GPU that of an int4 weight


def stored(fixture):
    """A layer's sizes and tensors, and its exporter's checksum of its values in FP32."""
    folder = FIXTURES / fixture
    config = json.loads((folder / "config.json").read_text())
    tensors = {
        name.removeprefix(MODULE + "."): tensor
        for name, tensor in load_file(folder / "model.safetensors").items()
        if name.startswith(MODULE + ".")
    }
    checksum = json.loads((folder / "dequantized.json").read_text())[MODULE].get("crc32")
    return config["intermediate_size"], config["hidden_size"], tensors, checksum


def crc32(weight):
    return zlib.crc32((weight + 0.0).contiguous().numpy().data)


@pytest.mark.parametrize(
    ("fixture", "format"),
    [
        ("llama-nvfp4", "NVFP4 W4A4"),
        ("qwen3-fp8", "FP8 W8A8"),
        ("awq", "INT4 W4A16 by 128 with zero points"),
    ],
)
def test_takes_the_tensors_of_an_exported_checkpoint(device, fixture, format):
    size_k, size_n, tensors, checksum = stored(fixture)
    weight = dequantize(tensors)
    assert crc32(weight) == checksum
    layer = ops.Linear(size_k, size_n, tensors, device=device)
    x = torch.randn(2, 5, size_k).bfloat16()
    assert layer.format == format
    assert relative_error(layer(x.to(device)), x.double() @ weight.double().T) < BF16_ERROR


@pytest.mark.parametrize(
    ("fixture", "version"),
    [
        ("gptq", 1),
        ("gptq-v2", 2),
        ("ct-int4", None),
        ("ct-int4-asymmetric", None),
        ("ct-mxfp4", None),
        ("block-fp8", None),
    ],
)
def test_the_identity_gives_back_the_exporters_weights(fixture, version):
    size_k, size_n, tensors, checksum = stored(fixture)
    layer = ops.Linear(size_k, size_n, tensors, device="cpu", gptq_version=version)
    assert crc32(layer(torch.eye(size_k).bfloat16(), torch.float32).T) == checksum


@pytest.mark.parametrize("format", ["nvfp4", "int4", "fp8"])
def test_every_token_count_and_output(device, format):
    size_k, sizes = (4096, [2048, 1032]) if device == "cuda" else (384, [72, 40])
    parts = [random_weight(format, size_n, size_k) for size_n in sizes]
    weight = torch.cat([dequantize(part) for part in parts]).to(device).double()
    layer = ops.Linear(size_k, sizes, parts, device=device)
    for tokens in (1, 2, 7, 19, 64, 130, 300, 4100):
        x = torch.randn(tokens, size_k + 8, device=device).bfloat16()[:, 8:]
        expected = x.double() @ weight.T
        assert relative_error(layer(x), expected) < BF16_ERROR, ops.last_kernel()
        assert relative_error(layer(x, torch.float32), expected) < BF16_ERROR
        wide = torch.ones(tokens, sum(sizes) + 8, device=device)
        layer.add_to(wide[:, :-8], x)
        assert relative_error(wide[:, :-8] - 1, expected) < BF16_ERROR
        assert (wide[:, -8:] == 1).all()


def test_gated_parts_keep_their_own_scales(device):
    parts = [random_weight("nvfp4", 203, 256) for _ in range(2)]
    layer = ops.Linear(256, [203, 203], parts, device=device, gated=True)
    for tokens in (1, 50):
        x = torch.randn(tokens, 256).bfloat16()
        gate, up = (x.double() @ dequantize(part).double().T for part in parts)
        expected = torch.nn.functional.silu(gate) * up
        assert relative_error(layer(x.to(device)), expected) < 2 * BF16_ERROR


def test_no_tokens_and_more_than_a_launch_takes(device):
    tensors = random_weight("nvfp4", 16, 32)
    layer = ops.Linear(32, 16, tensors, device=device)
    assert layer(torch.empty(0, 32, device=device).bfloat16()).shape == (0, 16)
    x = torch.randn(32768 + 3, 32).bfloat16()
    assert relative_error(layer(x.to(device)), x.double() @ dequantize(tensors).double().T) < 5e-3


def test_narrow_activations_are_used_only_when_allowed(device):
    size_k, size_n = (4096, 4096) if device == "cuda" else (256, 64)
    tensors = random_weight("nvfp4", size_n, size_k)
    x = torch.randn(4096 if device == "cuda" else 8, size_k, device=device).bfloat16()
    expected = x.float() @ dequantize(tensors).to(device).T
    kernels = {}
    for bits, bound in ((16, BF16_ERROR), ("auto", BF16_ERROR), (8, 0.06)):
        layer = ops.Linear(size_k, size_n, tensors, device=device, activation_bits=bits)
        assert relative_error(layer(x), expected) < bound
        kernels[bits] = ops.last_kernel()
    assert kernels[16] == kernels["auto"]
    if device == "cpu" or torch.cuda.get_device_capability() >= (8, 9):
        assert kernels[8] != kernels[16]


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        (lambda x: x.float(), TypeError, "x is torch.float32, but must be torch.bfloat16"),
        (lambda x: x.tolist(), TypeError, "not list"),
        (lambda x: x.to("meta"), ValueError, "x is on meta"),
        (lambda x: x[:, :32], ValueError, r"shape \[4, 32\], but must have \[4, 64\]"),
        (lambda x: x[0, 0], ValueError, r"shape \[\]"),
        (lambda x: x.T.contiguous().T, ValueError, "rows must be contiguous"),
        (lambda x: x[:1].expand(4, 64), ValueError, "must not overlap"),
        (lambda x: x.new_empty(4, 68)[:, :64], ValueError, "a multiple of 8 elements apart"),
        (lambda x: x.new_empty(4, 72)[:, 1:65], ValueError, "a multiple of 16 bytes"),
        (lambda x: x.new_empty(2, 3, 64)[:, :2], ValueError, "evenly spaced"),
        (lambda x: x.requires_grad_(), ValueError, "no backward pass"),
    ],
)
def test_refuses_a_wrong_input(device, change, error, words):
    layer = ops.Linear(64, 16, random_weight("nvfp4", 16, 64), device=device)
    with pytest.raises(error, match=words):
        layer(change(torch.randn(4, 64, device=device).bfloat16()))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"weight_scale": None}, "layer.weight_scale is missing"),
        ({"weight_scale": torch.ones(16, 4)}, "NVFP4 block scales are F8_E4M3"),
        ({"weight_scale_2": torch.tensor(torch.nan)}, "layer.weight_scale_2 holds NaN"),
        ({"weight": torch.zeros(16, 16).byte()}, r"the layer's size implies \[16, 32\]"),
        ({"weight": torch.zeros(16, 32).long()}, "torch.int64, which is not a supported format"),
        ({"pre_quant_scale": torch.ones(64)}, "layer.pre_quant_scale is not supported"),
        ({"bias": torch.ones(16)}, "tensor layer.bias, but this architecture has no bias"),
    ],
)
def test_refuses_wrong_tensors(change, words):
    tensors = random_weight("nvfp4", 16, 64) | change
    with pytest.raises(ValueError, match=words):
        ops.Linear(64, 16, {k: v for k, v in tensors.items() if v is not None}, device="cpu")


def test_refuses_what_only_a_config_could_settle():
    with pytest.raises(ValueError, match="pass gptq_version"):
        ops.Linear(*stored("gptq")[:3], device="cpu")
    with pytest.raises(ValueError, match="g_idx is not supported"):
        ops.Linear(*stored("gptq-act-order")[:3], device="cpu", gptq_version=1)
    tensors = random_weight("int4", 16, 256)
    tensors["qweight"] = tensors["qweight"][:192]
    with pytest.raises(ValueError, match="the last group must be whole"):
        ops.Linear(192, 16, tensors, device="cpu")


def test_refuses_parts_that_do_not_fit():
    nvfp4, fp8 = random_weight("nvfp4", 16, 64), random_weight("fp8", 16, 64)
    with pytest.raises(ValueError, match="fused parts need one format"):
        ops.Linear(64, [16, 16], [nvfp4, fp8], device="cpu")
    with pytest.raises(ValueError, match="as many of each"):
        ops.Linear(64, [16, 16], nvfp4, device="cpu")
    with pytest.raises(ValueError, match="two parts of one size"):
        ops.Linear(64, 16, nvfp4, device="cpu", gated=True)
    with pytest.raises(ValueError, match="not on meta"):
        ops.Linear(64, 16, nvfp4, device="meta")
