"""Checkpoint folders as people really have them give the same answer, or say what to do."""

import json
import shutil

import pytest
from harness import explain, failure, nybble
from random_checkpoint import write_checkpoint
from shards import INDEX, edit_json, update_json

QUESTION = ["-p", "Why?", "--temperature", "0", "--max-tokens", "8", "--max-model-len", "256"]
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 1914268\n"
SHARD = "model-00002-of-00003.safetensors"


@pytest.fixture
def folder(sample, tmp_path):
    return shutil.copytree(sample, tmp_path / "Mes modèles/Qwen (copie)")


def hub_cache(folder):
    (folder / "blobs").mkdir()
    snapshot = folder / "snapshots/0893e160"
    snapshot.mkdir(parents=True)
    for index, file in enumerate([path for path in folder.iterdir() if path.is_file()]):
        file.rename(folder / f"blobs/{index}")
        (snapshot / file.name).symlink_to(f"../../blobs/{index}")
    return snapshot


def saved_on_windows(folder):
    for file in [*folder.glob("*.json"), *folder.glob("*.jinja")]:
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))


def copied_by_macos(folder):
    (folder / INDEX).unlink()
    (folder / f"._{SHARD}").write_bytes(b"\x00\x05\x16\x07")


def lower_case_algorithms(folder):
    for file in (folder / "config.json", folder / "hf_quant_config.json"):
        text = file.read_text()
        for name in ('"MIXED_PRECISION"', '"W4A16_NVFP4"', '"FP8"'):
            text = text.replace(name, name.lower())
        file.write_text(text)


def null_optional_keys(folder):
    keys = "hidden_act", "attention_bias", "layer_types", "rope_scaling", "attn_output_gate"
    update_json(folder / "config.json", dict.fromkeys(keys), "text_config")
    nulls = dict.fromkeys(["exclude_modules", "group_size", "kv_cache_quant_algo"])
    update_json(folder / "hf_quant_config.json", nulls, "quantization")
    update_json(folder / "tokenizer_config.json", {"chat_template": None})
    (folder / "generation_config.json").unlink()


def only_config_json(folder):
    (folder / "hf_quant_config.json").unlink()


def only_hf_quant_config(folder):
    edit_json(folder / "config.json", lambda config: config.pop("quantization_config"))


def hf_quant_config_inside_config_json(folder):
    whole = json.loads((folder / "hf_quant_config.json").read_text())
    update_json(folder / "config.json", {"quantization_config": whole})
    only_config_json(folder)


@pytest.mark.parametrize(
    "change",
    [
        hub_cache,
        saved_on_windows,
        copied_by_macos,
        lower_case_algorithms,
        null_optional_keys,
        only_config_json,
        only_hf_quant_config,
        hf_quant_config_inside_config_json,
    ],
)
def test_the_plan_and_the_answer_are_the_same(sample, folder, change):
    def behaviour(model):
        plan = explain(model, "--device", "h100")
        return plan["layers"], plan["memory"], nybble("run", model, *QUESTION, status=0).stdout

    assert behaviour(change(folder) or folder) == behaviour(sample)


def refusal(model):
    return failure("run", model, *QUESTION, status=1).splitlines()[-1]


@pytest.mark.parametrize("name", [SHARD, INDEX, "tokenizer.json"])
def test_a_git_lfs_pointer_is_named(folder, name):
    (folder / name).write_text(LFS_POINTER)
    message = refusal(folder)
    assert name in message and "git lfs pull" in message


def test_a_truncated_shard_is_named(folder):
    (folder / SHARD).write_bytes((folder / SHARD).read_bytes()[:-1000])
    message = failure("run", folder, *QUESTION, status=1)
    assert SHARD in message and "truncated" in message


def test_a_missing_shard_is_named_with_or_without_the_index(folder):
    for name in (SHARD, INDEX):
        (folder / name).unlink()
        assert f"{SHARD} is missing" in refusal(folder)


def test_a_hub_cache_that_is_misnamed_or_has_lost_its_blobs_is_explained(folder):
    snapshot = hub_cache(folder)
    assert "inside snapshots/" in refusal(folder)
    for name in (SHARD, "hf_quant_config.json", "config.json"):
        (snapshot / name).resolve().unlink()
        assert f"{name} is a link to" in refusal(snapshot)


def test_gguf_is_named_as_a_file_and_in_a_folder(tmp_path):
    (tmp_path / "model-Q4_K_M.gguf").write_bytes(b"GGUF\x03\x00\x00\x00")
    for model in (tmp_path, tmp_path / "model-Q4_K_M.gguf"):
        message = refusal(model)
        assert "GGUF" in message and "safetensors" in message


def test_the_124_000_tensors_of_the_35b_load(published, tmp_path):
    configs, folder = tmp_path / "configs", tmp_path / "checkpoint"
    real = published / "checkpoint-configs/nvidia--Qwen3.6-35B-A3B-NVFP4"
    configs.mkdir()
    for file in real.iterdir():
        shutil.copyfile(file, configs / file.name)
    tiny = dict.fromkeys(["hidden_size", "moe_intermediate_size"], 32) | {"vocab_size": 384}
    tiny |= {"shared_expert_intermediate_size": 32, "num_attention_heads": 2}
    tiny |= {"linear_num_key_heads": 1, "linear_num_value_heads": 1}
    update_json(configs / "config.json", tiny, "text_config")
    write_checkpoint(configs, folder)
    assert len(json.loads((folder / INDEX).read_text())["weight_map"]) > 124_000
    assert nybble("run", folder, *QUESTION, "--max-num-seqs", "1", status=0).stdout
