"""`nybble quantize`, and what it leaves on disk. tests/oracle has Model Optimizer read it."""

import contextlib
import json
import math
import os
import resource
import shutil
import signal
import struct
import subprocess

import pytest
from harness import FIXTURES, PATIENCE, PROGRAM, eventually, nybble
from shards import update_json

WIDE = FIXTURES / "llama-tied-fp16"
TEXT = json.loads((WIDE / "expected.json").read_text())["text"]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def write_zeros(path, shapes):
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[name + ".weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with open(path, "wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(file.tell() + end)


def header_of(path):
    """With each tensor's offset from the start of the file."""
    content = path.read_bytes()
    (length,) = struct.unpack_from("<Q", content)
    header = json.loads(content[8 : 8 + length])
    assert header.pop("__metadata__") == {"format": "pt"}
    return {name: (t["dtype"], 8 + length + t["data_offsets"][0]) for name, t in header.items()}


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(WIDE, tmp_path / "mon modèle")


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """400 MB of zeros in tensors of 2 MB, as a sparse file. It takes seconds to quantize."""
    folder, width, layers = tmp_path_factory.mktemp("large"), 1024, 28
    sizes = {"hidden_size": width, "intermediate_size": width, "vocab_size": width}
    config = {"model_type": "llama", "num_hidden_layers": layers, "num_attention_heads": 8}
    (folder / "config.json").write_text(json.dumps(config | sizes | {"tie_word_embeddings": True}))
    shapes = {"model.embed_tokens": [width, width], "model.norm": [width]}
    for layer in (f"model.layers.{index}." for index in range(layers)):
        shapes |= {f"{layer}{name}_layernorm": [width] for name in ("input", "post_attention")}
        shapes |= {f"{layer}self_attn.{name}_proj": [width, width] for name in "qkvo"}
        shapes |= {f"{layer}mlp.{name}_proj": [width, width] for name in ("gate", "up", "down")}
    write_zeros(folder / "model.safetensors", shapes)
    return folder


@contextlib.contextmanager
def paused_halfway(model, out):
    with subprocess.Popen([PROGRAM, "quantize", model, out]) as process:
        try:
            eventually((out / "nybble-unfinished/model.safetensors").exists)
            process.send_signal(signal.SIGSTOP)
            yield process
        finally:
            process.kill()


def test_the_result_computes_what_quantizing_while_loading_does(tmp_path):
    out = tmp_path / "new/déjà vu"
    assert "12 matrices in NVFP4" in nybble("quantize", WIDE, out).stdout
    flags = "--device", "cpu", "--text", "/dev/stdin", "--json", "--baseline-quantize", "nvfp4"
    report = json.loads(nybble("eval", out, "--baseline", WIDE, *flags, stdin=TEXT).stdout)
    assert report["perplexity"] == report["baseline_perplexity"]
    assert report["kl_lower_bound"]["value"] == 0
    # The MLP is 168 wide, which is no multiple of 16.
    declared = json.loads((out / "hf_quant_config.json").read_text())["quantization"]
    assert declared["exclude_modules"] == [
        "lm_head",
        "model.embed_tokens",
        "model.layers.0.mlp.down_proj",
        "model.layers.1.mlp.down_proj",
    ]


def test_an_mtp_layer_is_kept_and_excluded_and_tensors_are_aligned(copy, tmp_path):
    (copy / "model.safetensors").rename(copy / "main.safetensors")
    shapes = {"mtp.norm": [3], "mtp.layers.0.mlp.up_proj": [16, 16]}
    write_zeros(copy / "mtp.safetensors", shapes)
    out = tmp_path / "out"
    assert nybble("quantize", copy, out).returncode == 0
    assert "mtp*" in json.loads((out / "config.json").read_text())["quantization_config"]["ignore"]
    main, mtp = (header_of(out / f"model-0000{index}-of-00002.safetensors") for index in (1, 2))
    assert [dtype for dtype, _ in mtp.values()] == ["BF16", "BF16"]
    assert mtp["mtp.layers.0.mlp.up_proj.weight"][1] % 8 == 0
    assert {offset % 4 for dtype, offset in main.values() if dtype == "F32"} == {0}


def test_companions_are_copied_as_plain_files_without_a_byte_order_mark(copy, tmp_path):
    for name in ("config.json", "tokenizer_config.json"):
        (copy / name).write_text("\ufeff" + (WIDE / name).read_text())
    (tmp_path / "blob").write_text("{{ messages }}")
    (copy / "chat_template.jinja").symlink_to("../blob")
    assert nybble("quantize", copy, tmp_path / "out").returncode == 0
    written = contents(tmp_path / "out")
    assert not any(path.is_symlink() for path in (tmp_path / "out").iterdir())
    assert written.pop("chat_template.jinja") == b"{{ messages }}"
    for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        assert written.pop(name) == (WIDE / name).read_bytes()
    config = json.loads(written.pop("config.json").decode())
    del config["quantization_config"]
    assert config == json.loads((WIDE / "config.json").read_text())
    assert set(written) == {"hf_quant_config.json", "model.safetensors"}


def test_a_tiktoken_vocabulary_is_copied(copy, tmp_path):
    (copy / "tokenizer.json").unlink()
    (copy / "words.tiktoken").write_text("IQ== 0\n")
    assert "--tokenizer" not in nybble("quantize", copy, tmp_path / "out").stderr
    assert (tmp_path / "out/words.tiktoken").read_text() == "IQ== 0\n"


def test_an_ngram_table_and_its_hash_are_kept(tmp_path):
    source, out = FIXTURES / "qwen4", tmp_path / "out"
    assert nybble("quantize", source, out).returncode == 0
    flags = "--device", "cpu", "--text", "/dev/stdin", "--json", "--baseline-quantize", "nvfp4"
    report = json.loads(nybble("eval", out, "--baseline", source, *flags, stdin=TEXT).stdout)
    assert report["perplexity"] == report["baseline_perplexity"]


def test_nothing_is_overwritten(copy):
    before = contents(copy)
    for out, message in [(copy, "already holds"), (copy / "config.json", "is a file")]:
        assert message in nybble("quantize", copy, out, status=1).stderr
    assert contents(copy) == before


def test_a_wrong_source_leaves_nothing(copy, tmp_path):
    def refusal(model):
        result = nybble("quantize", model, tmp_path / "out")
        assert result.returncode == 1 and not (tmp_path / "out").exists()
        return result.stderr

    assert "quantized already" in refusal(WIDE.parent / "qwen3-fp8")
    shard = (WIDE / "model.safetensors").read_bytes()
    (copy / "model.safetensors").write_bytes(shard[:-1000] + b"\x00\x7c" + shard[-998:])
    assert "v_proj.weight holds infinity" in refusal(copy)
    update_json(copy / "config.json", {"num_hidden_layers": 1})
    assert "has no use" in refusal(copy)


def failure_with_files_of_at_most_100_kb(model, out):
    result = subprocess.run(
        [PROGRAM, "quantize", model, out],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000)),
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert result.returncode == 1
    return result.stderr


def test_a_failed_write_leaves_the_folder_as_it_was(tmp_path):
    (tmp_path / ".gitattributes").write_text("mine")
    assert "cannot write" in failure_with_files_of_at_most_100_kb(WIDE, tmp_path)
    assert contents(tmp_path) == {".gitattributes": b"mine"}


def test_a_disk_without_room_is_reported_at_the_start(copy, tmp_path):
    (copy / "model.safetensors").rename(copy / "main.safetensors")
    write_zeros(copy / "sparse.safetensors", {"mtp.fc": [shutil.disk_usage(tmp_path).free]})
    message = failure_with_files_of_at_most_100_kb(copy, tmp_path / "out")
    (copy / "sparse.safetensors").unlink()
    assert "MB free" in message and not (tmp_path / "out").exists()


def test_an_interrupt_leaves_nothing(large, tmp_path):
    with paused_halfway(large, tmp_path / "out") as process:
        process.terminate()
        process.send_signal(signal.SIGCONT)
        assert process.wait(PATIENCE) == 128 + signal.SIGTERM
    assert contents(tmp_path) == {}


def test_a_killed_run_is_cleared_away_by_the_next(large, tmp_path):
    with paused_halfway(large, tmp_path):
        assert "another process is writing" in nybble("quantize", WIDE, tmp_path).stderr
    assert os.listdir(tmp_path) == ["nybble-unfinished"]
    assert "no config.json" in nybble("run", tmp_path / "nybble-unfinished").stderr
    assert nybble("quantize", WIDE, tmp_path).returncode == 0
    assert "nybble-unfinished" not in os.listdir(tmp_path)


def test_memory_does_not_grow_with_the_model(large, tmp_path):
    """Reads the kernel's high-water mark, since a child's rusage starts at its parent's size."""
    peak = 0
    with subprocess.Popen([PROGRAM, "quantize", large, tmp_path]) as process:

        def finished():
            nonlocal peak
            with open(f"/proc/{process.pid}/status") as status:
                marks = [int(line.split()[1]) << 10 for line in status if "VmHWM" in line]
            peak = max([peak, *marks])
            return process.poll() is not None

        eventually(finished)
    assert process.returncode == 0
    assert 0 < peak < (tmp_path / "model.safetensors").stat().st_size / 2
