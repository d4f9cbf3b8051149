"""An FP8 cache with no stored scales holds keys and values of any size.

Each fixture is rescaled by powers of two so that its function stays the same, while its keys and
values lie far above 448, or far below 2^-9, where E4M3 ends.
"""

import json
import struct

import pytest
from harness import FIXTURES
from shards import copy_fixture, edit_shard

FP8 = ("--kv-cache-dtype", "fp8")
FACTORS = [2**12, 2**-14]

# The power of the factor by which the tensors whose names end so are multiplied.
THROUGH_THE_INPUT_NORM = {
    "input_layernorm.weight": 1,
    "q_proj.weight_scale_2": -2,
    "o_proj.weight_scale_2": -1,
}
THROUGH_THE_PROJECTIONS = {
    f"{name}_proj.weight_scale_2": power for name, power in zip("qkvo", (-1, 1, 1, -1), strict=True)
}
THROUGH_THE_KEY_NORM = {
    "q_norm.weight": -1,
    "k_norm.weight": 1,
    "v_proj.weight_scale_2": 1,
    "o_proj.weight_scale_2": -1,
}


def rescaled(fixture, folder, factor, powers):
    def scale(tensors):
        for ending, power in powers.items():
            names = [name for name in tensors if name.endswith(ending)]
            assert names, ending
            for name in names:
                dtype, shape, data = tensors[name]
                size = {"BF16": 2, "F32": 4}[dtype]
                words = (data[at : at + size].rjust(4, b"\0") for at in range(0, len(data), size))
                values = (struct.unpack("<f", word)[0] * factor**power for word in words)
                tensors[name] = dtype, shape, b"".join(struct.pack("<f", v)[-size:] for v in values)

    copy = copy_fixture(fixture, folder)
    edit_shard(copy, scale)
    return copy


@pytest.mark.parametrize(
    ("name", "powers"),
    [
        ("modelopt-nvfp4-awq", THROUGH_THE_INPUT_NORM),
        ("modelopt-nvfp4-awq", THROUGH_THE_PROJECTIONS),
        ("qwen3-tied-nvfp4", THROUGH_THE_KEY_NORM),
    ],
)
def test_the_size_of_keys_and_values_changes_nothing(start_server, tmp_path, name, powers):
    expected = json.loads((FIXTURES / name / "expected.json").read_text())
    server = start_server(FIXTURES / name, *FP8)
    ordinary = server.score(expected["ids"])
    errors = [abs(a - b) for a, b in zip(ordinary, expected["logprobs"], strict=True)]
    assert sum(errors) / len(errors) < 0.1
    for factor in FACTORS:
        folder = rescaled(name, tmp_path / str(factor), factor, powers)
        assert start_server(folder, *FP8).score(expected["ids"]) == ordinary


def test_nor_does_it_in_the_mtp_layer(start_server, tmp_path):
    def drafts(model):
        server = start_server(model, *FP8)
        reply = server.complete("When the fog lifts,", max_tokens=100, logprobs=0).choices[0]
        server.wait_until_idle()
        counts = [f"vllm:spec_decode_num_{kind}_tokens_total" for kind in ("accepted", "draft")]
        return *map(server.metric, counts), reply.logprobs.token_logprobs

    ordinary = drafts(FIXTURES / "mtp/dense")
    assert ordinary[0] > 30
    for factor in FACTORS:
        powers = {"v_proj.weight": 1, "o_proj.weight": -1}
        folder = rescaled("mtp/dense", tmp_path / str(factor), factor, powers)
        assert drafts(folder) == ordinary
