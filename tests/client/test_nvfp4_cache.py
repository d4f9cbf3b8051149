"""The 4-bit KV cache, in whole models."""

import json
import struct

import pytest
from harness import FIXTURES, explain, failure
from shards import copy_fixture, edit_shard, update_json

NVFP4 = ("--kv-cache-dtype", "nvfp4")
CARDS = """rtx3060 rtx3090 rtx4080 rtx4090 rtx5060ti rtx5070ti rtx5080 rtx5090 rtx-pro-6000
    dgx-spark a100 h100 h200 b200 mi250 mi300x rx7900xtx r9700 strix-halo""".split()


def mean_error(server, name):
    """Of the log-probabilities, from transformers'."""
    expected = json.loads((FIXTURES / name / "expected.json").read_text())
    pairs = zip(server.score(expected["ids"]), expected["logprobs"], strict=True)
    return sum(abs(ours - theirs) for ours, theirs in pairs) / len(expected["logprobs"])


@pytest.mark.parametrize("name", ["llama-tied-fp16", "qwen2-yarn", "qwen3-tied-nvfp4", "sample"])
def test_it_errs_at_most_as_its_bits_suggest(start_server, name):
    # On normal numbers, NVFP4's rounding error is three times E4M3's.
    fp8 = mean_error(start_server(FIXTURES / name, "--kv-cache-dtype", "fp8"), name)
    assert fp8 < mean_error(start_server(FIXTURES / name, *NVFP4), name) < 4.5 * fp8


def with_outliers(name, folder, tensor):
    """The same function, with one rotary pair 8 times larger in keys and smaller in queries."""
    copy = copy_fixture(name, folder)
    head_dim = json.loads((copy / "config.json").read_text())["head_dim"]

    def scale(tensors):
        for key, (dtype, shape, data) in tensors.items():
            if not key.endswith((f"q_{tensor}.weight", f"k_{tensor}.weight")):
                continue
            factor = 8 if key.endswith(f"k_{tensor}.weight") else 1 / 8
            pitch = len(data) // shape[0]
            edited = bytearray(data)
            for row in range(3, shape[0], head_dim // 2):
                for at in range(row * pitch, (row + 1) * pitch, 2):
                    if dtype == "F16":
                        (value,) = struct.unpack_from("<e", data, at)
                        edited[at : at + 2] = struct.pack("<e", value * factor)
                    else:
                        (value,) = struct.unpack("<f", b"\0\0" + data[at : at + 2])
                        edited[at : at + 2] = struct.pack("<f", value * factor)[2:]
            tensors[key] = dtype, shape, bytes(edited)

    edit_shard(copy, scale)
    assert (copy / "model.safetensors").read_bytes() != (
        FIXTURES / name / "model.safetensors"
    ).read_bytes()
    return copy


@pytest.mark.parametrize(
    ("name", "tensor"), [("llama-tied-fp16", "proj"), ("qwen3-tied-nvfp4", "norm")]
)
def test_outlying_key_channels_cost_nothing(start_server, tmp_path, name, tensor):
    ordinary = mean_error(start_server(FIXTURES / name, *NVFP4), name)
    outlying = mean_error(start_server(with_outliers(name, tmp_path, tensor), *NVFP4), name)
    assert outlying < 1.1 * ordinary


def test_chunks_drafts_and_the_prefix_cache_change_no_bit(start_server):
    def answer(server):
        prompt = "When the fog lifts, the goat comes down to the pier. " * 6
        logprobs = server.complete(prompt, max_tokens=90, logprobs=0).choices[0].logprobs
        return logprobs.tokens, logprobs.token_logprobs

    model = FIXTURES / "mtp/dense"
    plain = answer(start_server(model, *NVFP4, "--speculative-config", "none"))
    server = start_server(model, *NVFP4, "--max-num-batched-tokens", "13", "--max-num-seqs", "2")
    assert answer(server) == plain
    assert answer(server) == plain
    server.wait_until_idle()
    assert server.metric("vllm:spec_decode_num_accepted_tokens_total") > 0
    assert server.metric("vllm:prefix_cache_hits_total") > 0


@pytest.mark.parametrize("card", CARDS)
def test_every_card_has_tuned_kernels_and_stores_four_and_a_half_bits(card):
    def plan(cache):
        flags = "--kv-cache-dtype", cache, "--activation-bits", "8"
        return explain(FIXTURES / "sample", "--device", card, *flags)

    def token_bytes(report):
        return report["memory"]["kv_cache_bytes"] / report["memory"]["kv_cache_tokens"]

    def kernels(report):
        layers = [layer for layer in report["layers"] if layer["op"] == "attention"]
        return {kernel["name"] for layer in layers for kernel in layer["kernels"]}

    nvfp4, bf16 = plan("nvfp4"), plan("bfloat16")
    assert kernels(nvfp4) == kernels(bf16)
    assert kernels(nvfp4) and "attention_plain" not in kernels(nvfp4)
    assert token_bytes(nvfp4) == pytest.approx(token_bytes(bf16) * 4.5 / 16, rel=0.01)


def test_heads_that_split_a_group_are_refused(tmp_path):
    model = copy_fixture("llama-tied-fp16", tmp_path)
    update_json(model / "config.json", {"head_dim": 24})
    message = failure("explain", model, "--load-format", "dummy", *NVFP4)
    assert "a multiple of 16" in message and "has 24; use fp8" in message
