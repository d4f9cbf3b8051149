"""Which of CI's slow stages a change makes run."""

import subprocess
from pathlib import Path

import pytest

INPUTS = Path(__file__).resolve().parents[2] / ".ci/inputs"
CUDA, HIP, ORACLE = "all-cuda-targets", "all-hip-targets", "test-oracle"


@pytest.mark.parametrize(
    ("changed", "stages"),
    [
        ("docs/dev/a.md", set()),
        (".ci/passed", set()),
        ("src/models/a.cpp", {ORACLE}),
        ("src/kernels/cuda/sm90/a.cu", {CUDA}),
        ("src/kernels/gpu/a.h", {CUDA, HIP}),
        ("src/base/a.h", {CUDA, HIP, ORACLE}),
        ("src/new_folder/a.h", {CUDA, HIP, ORACLE}),
        ("Makefile", {CUDA, HIP, ORACLE}),
    ],
)
def test_a_stage_runs_when_its_inputs_change(tmp_path, changed, stages):
    def hashes(text):
        (tmp_path / changed).write_text(text)
        return set(subprocess.check_output(INPUTS, cwd=tmp_path, text=True).splitlines())

    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    (tmp_path / changed).parent.mkdir(parents=True, exist_ok=True)
    assert {line.split()[0] for line in hashes("before") - hashes("after")} == stages
