"""Two ranks on one card give what one rank does, with graphs and on both all-reduce paths."""

import contextlib
import json
import os
import random
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pytest
from oracle_server import GPU, PROGRAM, ROOT, SIXTEEN_BITS, Client, mean_difference, serve

pytestmark = pytest.mark.gpu

FIXTURES = ROOT / "tests/fixtures"
CARD = GPU.partition(":")[2] or "0"
TWICE = "cpu" if GPU == "cpu" else f"{GPU.partition(':')[0]}:{CARD},{CARD}"
PATHS = {"peer": "through peer memory", "host": "through pinned host memory"}
SMALL = ("--max-num-seqs", "8", "--kv-cache-memory-bytes", "64M", "--kv-offloading-size", "0")


@contextlib.contextmanager
def two_ranks(model: Path, path: str, *flags: str) -> Iterator[Client]:
    """Fails if the start took another path, or gave up its graphs. It prints the log."""
    flags += ("-tp", "2", "--all-reduce-path", path, "--distributed-timeout-seconds", "80")
    with tempfile.NamedTemporaryFile("w") as file:
        log = Path(file.name).read_text
        try:
            with serve(model, TWICE, *flags, log=file) as client:
                assert "2 ranks share the model" in log()
                assert GPU == "cpu" or PATHS[path] in log()
                assert GPU == "cpu" or "with decode graphs" in log()
                assert "failed its self-check" not in log()
                yield client
        finally:
            print(log())


def expected_of(folder: Path) -> dict:
    return dict(json.loads((folder / "expected.json").read_text()))


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("sample", "peer"),
        ("sample", "host"),
        ("llama-nvfp4", "peer"),
        ("awq", "host"),
        ("qwen3-fp8", "peer"),
        ("qwen3-tied-nvfp4", "host"),
        ("qwen3-moe-nvfp4", "peer"),
        ("gpt-oss-mxfp4", "host"),
        ("gemma4-moe-nvfp4", "peer"),
        ("nemotron-nvfp4", "host"),
        ("inkling2-nvfp4", "peer"),
    ],
)
def test_a_fixture_on_two_ranks(name: str, path: str) -> None:
    """The bounds are those of one rank, in test_small_checkpoints.py."""
    folder = FIXTURES / name
    expected = expected_of(folder)
    ids = expected["ids"]
    with two_ranks(folder, path, *SIXTEEN_BITS, *SMALL) as ranks:
        prefill = ranks.score(ids)
        decoded = ranks.generate([ids[:5], ids[:33], ids[:70], ids[:170]], 64, temperature=1)
    with serve(folder, "cpu", *SIXTEEN_BITS) as cpu:
        cpu_decoded = [p for one in decoded for p in cpu.score(one.ids).logprobs[-64:]]
    errors = (
        mean_difference(prefill.logprobs, expected["logprobs"]),
        mean_difference([p for one in decoded for p in one.logprobs], cpu_decoded),
    )
    print(f"{name}: prefill to transformers {errors[0]:.4f}, decode to the CPU {errors[1]:.4f}")
    assert max(errors) <= (0.03 if name == "sample" else 0.04)


@pytest.mark.parametrize(
    ("drafter", "path"), [(None, "host"), ("dflash2", "peer"), ("dspark", "host")]
)
def test_drafts_on_two_ranks(drafter: str | None, path: str) -> None:
    model = FIXTURES / "mtp/dense"
    ids = expected_of(model)["ids"]
    flags = ["--spec-model", str(FIXTURES / "drafters" / drafter)] if drafter else []
    with two_ranks(model, path, *SIXTEEN_BITS, *SMALL, "--max-model-len", "1K", *flags) as ranks:
        outputs = ranks.generate([ids[:60]], 200, temperature=0)
        outputs += ranks.generate([outputs[0].ids, ids[:9], ids[5:70]], 200, temperature=1)
        assert ranks.metric("vllm:spec_decode_num_accepted_tokens_total") > 50
    with serve(model, "cpu", *SIXTEEN_BITS, "--speculative-config", "none") as plain:
        for output in outputs:
            assert mean_difference(output.logprobs, plain.score(output.ids).logprobs[-200:]) < 0.01


def test_an_evicted_prefix_returns_to_both_ranks() -> None:
    model = FIXTURES / "llama-nvfp4"  # Each rank has a KV head of its own.
    ids = expected_of(model)["ids"][:170]
    sizes = ("--max-model-len", "256", "--max-num-seqs", "1", "--kv-cache-memory-bytes", "512K")
    with two_ranks(model, "host", *SIXTEEN_BITS, *sizes, "--kv-offloading-size", "0.25") as ranks:
        ranks.generate([ids], 1, temperature=0)
        for seed in range(12):
            ranks.generate([random.Random(seed).choices(range(300), k=240)], 1, temperature=0)
        (again,) = ranks.generate([ids], 32, temperature=1)
        assert ranks.metric("vllm:prefix_cache_hits_total") >= 128
    with serve(model, "cpu", *SIXTEEN_BITS) as cpu:
        assert mean_difference(again.logprobs, cpu.score(again.ids).logprobs[-32:]) <= 0.04


def test_the_27b_on_two_ranks(published: Path) -> None:
    """With dummy weights. One rank's own prefill and decode show how far rounding goes."""
    model = published / "checkpoint-configs/nvidia--Qwen3.6-27B-NVFP4"
    model = Path(os.environ.get("NYBBLE_DEVICE_MODEL", model))
    flags = ["--load-format", "dummy", "--tokenizer", str(FIXTURES / "sample"), *SIXTEEN_BITS]
    flags += ["--max-model-len", "4K", "--max-num-seqs", "8", "--kv-cache-memory-bytes", "2G"]
    flags += ["--kv-offloading-size", "0", "--no-enable-prefix-caching", "--language-model-only"]
    prompts = [random.Random(count).choices(range(300), k=count) for count in (700, 9, 40, 130)]
    outputs = {}
    for path in PATHS:
        with two_ranks(model, path, *flags) as ranks:
            outputs[path] = ranks.generate(prompts[:1], 64, temperature=1)
            outputs[path] += ranks.generate(prompts[1:], 64, temperature=1)
    with serve(model, GPU, *flags) as one:
        outputs["one rank"] = one.generate(prompts, 64, temperature=1)
        errors = {
            name: mean_difference(
                [p for each in texts for p in each.logprobs],
                [p for each in texts for p in one.score(each.ids).logprobs[-64:]],
            )
            for name, texts in outputs.items()
        }
    print("decode to one rank's prefill:", errors)
    assert all(errors[path] <= 2 * errors["one rank"] + 0.01 for path in PATHS), errors


@pytest.mark.parametrize(
    ("tool", "path"), [("memcheck", "peer"), ("memcheck", "host"), ("racecheck", "peer")]
)
def test_two_ranks_under_the_sanitizer(tool: str, path: str) -> None:
    """The tool may run one kernel at a time. Without graphs, no kernel waits for a later one."""
    sanitizer = shutil.which(os.environ.get("NYBBLE_SANITIZER", "compute-sanitizer"))
    if GPU == "cpu" or sanitizer is None:
        pytest.skip("needs a GPU, and compute-sanitizer on PATH or in NYBBLE_SANITIZER")
    command = [sanitizer, "--tool", tool, "--error-exitcode", "1", str(PROGRAM), "run"]
    command += [str(FIXTURES / "mtp/dense"), "-p", "When the fog lifts,", "--max-tokens", "12"]
    command += ["--device", TWICE, "--all-reduce-path", path, "--enforce-eager", *SIXTEEN_BITS]
    command += ["--max-model-len", "64", "--max-num-batched-tokens", "16", "--max-num-seqs", "1"]
    command += ["--kv-cache-memory-bytes", "8M", "--kv-offloading-size", "0"]
    command += ["--distributed-timeout-seconds", "800"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
