"""The layouts, configs and flaws of published checkpoints give a fixture's own results."""

import functools
import math
import os
import re

import pytest
from harness import FIXTURES, nybble
from shards import (
    INDEX,
    SINGLE,
    copy_fixture,
    edit_shard,
    mtp_apart,
    read_shard,
    scalar,
    split,
    update_json,
    write_index,
    write_shard,
)

MTP = "mtp/dense"
DRAFTS = "from the checkpoint's MTP layer"
EXPERT = "model.layers.0.mlp.experts.1.down_proj"


def run(model, *flags, **options):
    prompt = ["--raw", "-p", "When the fog lifts", "--temperature", "1", "--max-tokens", "32"]
    line = [model, "--seed", "0", "--max-model-len", "256", *flags, *prompt]
    return nybble("run", *line, **options)


@functools.cache
def usual_answer(fixture):
    return run(FIXTURES / fixture).stdout


def log_of_same_answer(folder, fixture, *flags):
    result = run(folder, *flags, status=0)
    assert result.stdout.strip() and result.stdout == usual_answer(fixture)
    return result.stderr


def refusal(folder, *flags):
    result = run(folder, *flags)
    assert (result.returncode, result.stdout) == (1, "")
    return result.stderr.splitlines()[-1]


def quantization(folder, **changes):
    update_json(folder / "config.json", changes, "quantization_config")


def side_shard(folder):
    split(folder, mtp_apart)


def an_old_single_file_beside_the_index(folder):
    split(folder, lambda _: "model-00001-of-00001.safetensors")
    write_shard(folder / SINGLE, {"model.norm.weight": scalar(1)})


def other_safetensors_files(folder):
    write_shard(folder / "model - Copy.safetensors", read_shard(folder / SINGLE))
    write_shard(folder / "optimizer.safetensors", {"state.0.step": scalar(1)})
    (folder / "consolidated.safetensors").write_text("never read")


def the_names_that_vllm_uses(folder):
    def renamed(name):
        name = name.replace("model.language_model.", "model.")
        return name if name.startswith("mtp.") else "language_model." + name

    edit_shard(folder, lambda tensors: {renamed(name): t for name, t in tensors.items()})
    side_shard(folder)


TOWER = {"model.language_model.visual.merger.norm.weight": scalar(1)}
LAYOUTS = {
    "a side shard": side_shard,
    "a side shard with no index": lambda folder: split(folder, mtp_apart, indexed=False),
    "decoder tensors in a side shard": lambda folder: split(
        folder, lambda name: "model_extra_tensors.safetensors" if "norm" in name else SINGLE
    ),
    "a subfolder": lambda folder: split(folder, lambda name: "weights/" + mtp_apart(name)),
    "an index of shards that were merged": lambda folder: write_index(
        folder, dict.fromkeys(read_shard(folder / SINGLE), "model-00001-of-00001.safetensors")
    ),
    "an old single file beside the index": an_old_single_file_beside_the_index,
    "other safetensors files": other_safetensors_files,
    "vLLM's names": the_names_that_vllm_uses,
    "a misplaced vision tower": lambda folder: edit_shard(folder, lambda tensors: tensors | TOWER),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_drafts_and_gives_the_same_answer(tmp_path, layout):
    folder = copy_fixture(MTP, tmp_path)
    LAYOUTS[layout](folder)
    assert DRAFTS in log_of_same_answer(folder, MTP, "--speculative-config", '{"method":"mtp"}')


def test_a_side_shard_that_the_index_lists_must_be_there(tmp_path):
    folder = copy_fixture(MTP, tmp_path)
    side_shard(folder)
    (folder / "model_mtp.safetensors").unlink()
    assert "model_mtp.safetensors is missing" in refusal(folder)


def test_an_index_may_list_a_dropped_mtp_layer_but_no_lost_scale(tmp_path):
    folder = copy_fixture("llama-nvfp4", tmp_path)
    names = [*read_shard(folder / SINGLE), "mtp.fc.weight", "model.visual.pos_embed.weight"]
    split(folder, lambda _: "weights.safetensors")
    write_index(folder, dict.fromkeys(names, "weights.safetensors"))
    log_of_same_answer(folder, "llama-nvfp4")
    lost = "model.layers.0.mlp.up_proj.pre_quant_scale"
    update_json(folder / INDEX, {lost: "weights.safetensors"}, "weight_map")
    assert f"{lost} is missing" in refusal(folder)


@pytest.mark.parametrize(
    "fixture, config",
    [
        ("gptq", {"packing_format": "auto_round:auto_gptq"}),
        ("gptq", {"quant_method": "intel/auto-round", "backend": "auto_round:gptq:exllamav2"}),
        ("gptq-v2", {"packing_format": "auto_round", "checkpoint_format": None}),
        ("awq", {"packing_format": "auto_round:auto_awq", "sym": False}),
    ],
)
def test_auto_round_s_packing_format_decides_the_layout(tmp_path, fixture, config):
    folder = copy_fixture(fixture, tmp_path)
    quantization(folder, **{"quant_method": "auto-round"} | config)
    log_of_same_answer(folder, fixture)


@pytest.mark.parametrize(
    "config, named",
    [
        ({"bits": 2}, "bits is 2"),
        ({"extra_config": {"model.layers.1.mlp.up_proj": {"bits": 8}}}, "up_proj.bits is 8"),
        ({"extra_config": {r"layers\.1\.mlp": {"bits": 8}}}, "bits is 8"),
        ({"packing_format": "auto_round:llm_compressor"}, "packing_format"),
        ({"data_type": "nv_fp"}, "data_type"),
        ({"act_bits": 8}, "act_bits"),
        ({"rotation_config": {"block_size": 32}}, "rotation"),
        ({"packing_format": None, "sym": False}, "packing_format is missing"),
    ],
)
def test_what_cannot_be_read_of_auto_round_is_named(tmp_path, config, named):
    folder = copy_fixture("auto-round", tmp_path)
    quantization(folder, **config)
    assert named in refusal(folder)


@pytest.mark.parametrize("value", [0, 1e-40, 1e-30, -1, math.inf, math.nan])
@pytest.mark.parametrize(
    "fixture, tensor",
    [
        ("qwen3-moe-nvfp4", EXPERT + ".input_scale"),
        ("ct-nvfp4", "model.layers.0.mlp.up_proj.input_global_scale"),
        ("qwen3-fp8", "model.layers.1.self_attn.k_proj.input_scale"),
        ("llama-nvfp4", "model.layers.0.self_attn.v_proj.v_scale"),
    ],
)
def test_an_unusable_scale_that_is_not_read_changes_nothing(tmp_path, fixture, tensor, value):
    folder = copy_fixture(fixture, tmp_path)
    edit_shard(folder, lambda tensors: tensors.update({tensor: scalar(value)}))
    assert re.search(f"no usable value in {tensor};", log_of_same_answer(folder, fixture))


@pytest.mark.parametrize(
    "fixture, tensors",
    [
        ("qwen3-fp8", ["mlp.up_proj.input_scale"]),
        ("llama-nvfp4", ["self_attn.k_proj.k_scale", "self_attn.v_proj.v_scale"]),
    ],
)
def test_an_unusable_scale_that_would_be_read_counts_as_absent(tmp_path, fixture, tensors):
    names = [f"model.layers.0.{name}" for name in tensors]
    flawed, without = (copy_fixture(fixture, tmp_path / name) for name in ("flawed", "without"))
    edit_shard(flawed, lambda all: all.update({names[0]: scalar(0)}))
    edit_shard(without, lambda all: {name: t for name, t in all.items() if name not in names})
    settings = ["--device", "cpu", "--activation-bits", "4", "--kv-cache-dtype", "fp8"]
    answers = [run(folder, settings=settings) for folder in (flawed, without)]
    assert answers[0].returncode == 0 and answers[0].stdout == answers[1].stdout


def test_zero_points_and_scales_that_nothing_reads_are_skipped(tmp_path):
    folder = copy_fixture("ct-nvfp4", tmp_path)
    names = "k_zero_point", "v_zero_point", "q_zero_point", "o_proj.weight_zero_point"
    extra = {f"model.layers.0.self_attn.{name}": scalar(0) for name in names}
    edit_shard(folder, lambda tensors: tensors | extra)
    log_of_same_answer(folder, "ct-nvfp4")
    point = "model.layers.0.self_attn.o_proj.weight_zero_point"
    edit_shard(folder, lambda tensors: tensors | {point: scalar(1)})
    assert point in refusal(folder)


INT8 = {"type": "int", "num_bits": 8, "strategy": "channel"}


@pytest.mark.parametrize(
    "config",
    [
        {
            "quant_method": "modelopt",
            "quant_algo": "MIXED_PRECISION",
            "quantized_layers": {"mtp.fc": {"quant_algo": "W8A16"}},
        },
        {
            "quant_method": "compressed-tensors",
            "config_groups": {"mtp": {"targets": ["re:.*mtp.*"], "weights": INT8}},
        },
        {"quant_method": "gptq", "bits": 4, "dynamic": {"+:.*mtp.*": {"bits": 8}}},
        {"quant_method": "auto-round", "bits": 4, "extra_config": {"mtp.fc": {"bits": 8}}},
    ],
    ids=lambda config: config["quant_method"],
)
def test_an_unreadable_mtp_layer_only_turns_drafting_off(tmp_path, config):
    folder = copy_fixture(MTP, tmp_path)
    quantization(folder, **config)
    assert DRAFTS in log_of_same_answer(folder, MTP)  # The layer is 16-bit after all.

    def to_int8(tensors):
        _, shape, data = tensors["mtp.fc.weight"]
        tensors["mtp.fc.weight"] = "I8", shape, data[: math.prod(shape)]

    edit_shard(folder, to_int8)
    assert re.search("MTP layer cannot be used: .*not supported", log_of_same_answer(folder, MTP))
    assert "not supported" in refusal(folder, "--speculative-config", '{"method":"mtp"}')


@pytest.mark.parametrize(
    "fixture, old, new",
    [("modelopt-fp8-block", "FP8_PB_WO", "FP8_BLOCK_SCALES"), ("qwen3-fp8", "FP8", "W8A16_FP8")],
)
def test_model_optimizer_s_other_names_for_fp8(tmp_path, fixture, old, new):
    folder = copy_fixture(fixture, tmp_path)
    file = folder / "hf_quant_config.json"
    text, count = re.subn(f'"{old}"', f'"{new}"', file.read_text(), flags=re.IGNORECASE)
    assert count
    file.write_text(text)
    log_of_same_answer(folder, fixture)


def test_a_lora_adapter_is_never_passed_over_in_silence(tmp_path):
    folder = copy_fixture("gptq", tmp_path)
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    write_shard(folder / "adapter_model.safetensors", {"base_model.lora_A.weight": scalar(1)})
    assert "adapter_config.json is not applied" in log_of_same_answer(folder, "gptq")
    for name in (SINGLE, "config.json"):
        (folder / name).unlink()
        assert "LoRA adapter" in refusal(folder)


@pytest.mark.parametrize("share", [0.01, 0.1, 0.5, 0.9])
@pytest.mark.parametrize("fixture", ["llama-tied-fp16", "llama-nvfp4", "gptq", "ct-int4", MTP])
def test_a_shard_with_a_zeroed_tail_is_refused(tmp_path, fixture, share):
    file = copy_fixture(fixture, tmp_path) / SINGLE
    size = file.stat().st_size
    os.truncate(file, size - int(share * size))
    os.truncate(file, size)
    assert re.search(f"{SINGLE} has .* zeros .* download it again", refusal(file.parent))


def zeroed(tensor, start=0):
    dtype, shape, data = tensor
    return dtype, shape, data[:start] + bytes(len(data) - start)


def test_a_shard_that_is_all_zeros_among_trained_ones_is_refused(tmp_path):
    folder = copy_fixture("llama-tied-fp16", tmp_path)
    edit_shard(folder, lambda all: {n: zeroed(t) if ".1." in n else t for n, t in all.items()})
    split(folder, lambda name: "b.safetensors" if ".1." in name else "a.safetensors")
    assert "b.safetensors has" in refusal(folder)


def test_a_hole_that_a_second_connection_left_is_refused(tmp_path):
    file = copy_fixture("llama-tied-fp16", tmp_path) / SINGLE
    content = file.read_bytes()
    with open(file, "wb") as parts:
        parts.write(content[:300_000])
        parts.seek(500_000)
        parts.write(content[500_000:])
        if os.lseek(parts.fileno(), 0, os.SEEK_HOLE) > 500_000:
            pytest.skip("this file system keeps no holes")
    assert "download it again" in refusal(file.parent)


def last(tensors, changed):
    return {name: tensor for name, tensor in tensors.items() if name not in changed} | changed


def padded_rows(name, rows):
    def change(tensors):
        _, shape, data = tensors[name]
        return last(tensors, {name: zeroed(tensors[name], len(data) - rows * 2 * shape[1])})

    return change


def padded_columns(tensors, name="model.layers.1.mlp.down_proj.weight"):
    dtype, shape, data = tensors[name]
    rows = (data[start : start + 2 * shape[1]] for start in range(0, len(data), 2 * shape[1]))
    return last(tensors, {name: (dtype, shape, b"".join(row[:-80] + bytes(80) for row in rows))})


def pruned_expert(tensors):
    return last(tensors, {n: zeroed(t) for n, t in tensors.items() if "0.mlp.experts.5." in n})


@pytest.mark.parametrize(
    "fixture, change",
    [
        ("llama-tied-fp16", lambda all: {name: zeroed(t) for name, t in all.items()}),
        (
            "llama-tied-fp16",
            lambda all: {n: t if "emb" in n else zeroed(t) for n, t in all.items()},
        ),
        ("llama-tied-fp16", padded_rows("model.embed_tokens.weight", 64)),
        ("llama-tied-fp16", padded_rows("model.layers.1.mlp.up_proj.weight", 8)),
        ("llama-tied-fp16", padded_columns),
        ("gptq", lambda all: last(all, {n: t for n, t in all.items() if n.endswith("bias")})),
        ("qwen3-moe-nvfp4", pruned_expert),
    ],
    ids=["all", "layers", "vocabulary", "rows", "columns", "biases", "expert"],
)
def test_sound_shards_may_end_in_zeros(tmp_path, fixture, change):
    folder = copy_fixture(fixture, tmp_path)
    edit_shard(folder, change)
    assert (folder / SINGLE).read_bytes().endswith(bytes(80))
    run(folder, status=0)
