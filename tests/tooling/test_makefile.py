"""The commands that `make` would run, with stand-ins for nvidia-smi, nvcc and AMD's driver."""

import os
import shlex
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


def dry_run(folder, *arguments, gpus="", toolkit="13.0"):
    for name, output in [("nvidia-smi", gpus), ("nvcc", toolkit and f"tools, release {toolkit},")]:
        (folder / name).write_text(f"#!/bin/sh\necho '{output}'\n")
        (folder / name).chmod(0o755)
    environment = {"PATH": f"{folder}:{os.environ['PATH']}", "KFD_NODES": str(folder / "nodes")}
    command = ["make", "--dry-run", *arguments]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return shlex.split(done.stdout), done.stderr


@pytest.mark.parametrize(
    ("gpus", "toolkit", "architectures", "warning"),
    [
        ("9.0", "13.0", "90a", ""),
        ("12.1\n8.6\n12.0\n10.0", "13.0", "86;100;120f", ""),
        ("", "13.0", "", ""),
        ("No devices were found", "13.0", "", ""),
        ("7.5\n8.9", "12.8", "89", "Ampere or newer"),
        ("12.0", "12.8", "", "needs nvcc 12.9"),
        ("9.0", "", "", "Install the CUDA toolkit"),
    ],
)
def test_builds_for_the_gpus_that_are_present(tmp_path, gpus, toolkit, architectures, warning):
    words, errors = dry_run(tmp_path, gpus=gpus, toolkit=toolkit)
    assert f"-DNYBBLE_CUDA_ARCHITECTURES={architectures}" in words
    assert warning in errors if warning else not errors


@pytest.mark.parametrize(
    ("versions", "architectures", "warning"),
    [
        ([0], "", ""),
        ([0, 90402, 90402], "gfx942", ""),
        ([0, 90500, 90010], "gfx90a;gfx950", ""),
        ([0, 110000, 90010], "gfx90a", "gfx1100"),
        ([0, 90008], "", "gfx908"),
    ],
)
def test_builds_for_the_amd_gpus_that_are_present(tmp_path, versions, architectures, warning):
    for index, version in enumerate(versions):
        node = tmp_path / "nodes" / str(index)
        node.mkdir(parents=True)
        (node / "properties").write_text(f"simd_count 4\ngfx_target_version {version}\n")
    words, errors = dry_run(tmp_path, "test-gpu")
    assert f"-DNYBBLE_HIP_ARCHITECTURES={architectures}" in words
    assert words[words.index("--device") + 1] == ("hip" if architectures else "cuda")
    assert warning in errors if warning else not errors


def test_the_prompt_stays_text(tmp_path):
    prompt = """What's "$(HOME)" times `$5`; and $(error why)?"""
    words, _ = dry_run(tmp_path, "run", f"PROMPT={prompt}", "MODEL=my models/a")
    assert words[words.index("run") + 1] == "my models/a"
    assert words[-2:] == ["-p", prompt]
