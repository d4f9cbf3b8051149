"""What the compiler made of the CUDA kernels. `make all-cuda-targets` builds them and runs this."""

import os
import re
import subprocess
from functools import cache
from importlib.metadata import files
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
LIBRARY = Path(os.environ.get("NYBBLE_BUILD_DIR", ROOT / "build")) / "libnybble_cuda.so"
TARGETS = ["sm_80", "sm_89", "sm_90a", "sm_100", "sm_120"]
HOT = "Vector|Strip|Mma|Linear|Gemm|Input|Decode|Attention|Prefill|Solve|Scan|Recurrent|Route"
HOT += "|Verify|Expert|DownAndCombine|Columns"


def cuobjdump(*arguments):
    tool = next(
        file for file in files("nvidia-cuda-cuobjdump") if file.name == "cuobjdump"
    ).locate()
    environment = os.environ | {"NVDISASM_PATH": str(tool.parent)}
    return subprocess.check_output([tool, *arguments, LIBRARY], text=True, env=environment)


@cache
def stack_bytes():
    """{target: {kernel: bytes}}. A spill, or an array that left the registers, needs a stack."""
    targets = {}
    for cubin in cuobjdump("-res-usage").split("Fatbin elf code:")[1:]:
        target = re.search(r"arch = (sm_\d+a?)", cubin)[1]
        found = re.findall(r"Function (\S+):\s+REG:\d+ STACK:(\d+)", cubin)
        targets.setdefault(target, {}).update({name: int(size) for name, size in found})
    return targets


def test_every_target_is_there_with_ptx_for_cards_to_come():
    assert sorted(stack_bytes()) == sorted(TARGETS)
    assert "sm_100.ptx" in cuobjdump("-lptx")


@pytest.mark.parametrize("target", TARGETS)
def test_no_hot_kernel_spills(target):
    hot = {name: size for name, size in stack_bytes()[target].items() if re.search(HOT, name)}
    assert len(hot) > 30
    assert {name: size for name, size in hot.items() if size != 0} == {}


@cache
def sm120_code(pattern):
    """{kernel: its instructions}"""
    kernels = [name for name in stack_bytes()["sm_120"] if re.search(pattern, name)]
    listing = cuobjdump("-sass", "-fun", ",".join(kernels))
    return {
        name: listing.split(f"Function : {name}")[1].split("Function : ")[0] for name in kernels
    }


def main_loop(code):
    """The innermost loop that both waits for a stage and multiplies."""
    lines = [
        (int(at, 16), text) for at, text in re.findall(r"/\*([0-9a-f]{4,5})\*/\s+(.*?);", code)
    ]
    jumps = [(at, re.search(r"BRA.* 0x([0-9a-f]+)", text)) for at, text in lines]
    loops = [
        "\n".join(text for at, text in lines if int(jump[1], 16) <= at <= end)
        for end, jump in jumps
        if jump
    ]
    return min((loop for loop in loops if "SYNCS.PHASECHK" in loop and "MMA" in loop), key=len)


def test_sm120_products_use_block_scaled_instructions_and_bulk_copies():
    assert len(sm120_code("GemmKernel")) == 8
    for kernel, code in sm120_code("GemmKernel").items():
        fp8 = "GemmKernelILb1" in kernel
        wanted = "QMMA.SF.16832.F32.E4M3.E4M3" if fp8 else "OMMA.SF.16864.F32.E2M1.E2M1.UE4M3.4X"
        # In FP4, a warp's step for 16 tokens is two products.
        assert code.count(wanted) >= (2 if "GemmKernelILb0ELi16E" in kernel else 8), kernel
        assert wanted in main_loop(code), kernel
        assert "UBLKCP" in code, kernel
        assert "HMMA" not in code, kernel


def test_sm120_main_loops_have_no_barrier_no_copy_and_no_switch():
    for kernel, code in sm120_code("GemmKernel").items():
        assert re.findall(r"\bBAR\b|UBLKCP|LDG|BRX", main_loop(code)) == [], kernel


def test_sm120_attention_multiplies_an_fp8_cache_as_it_is():
    assert len(sm120_code("Fp8Prefill")) == 3
    for kernel, code in sm120_code("Fp8Prefill").items():
        assert "QMMA.16832.F32.E4M3.E4M3" in code, kernel
        assert "HMMA" not in code, kernel


def test_sm120_rounds_its_input_with_the_hardware_conversion():
    (code,) = sm120_code("InputKernel.*QuantizedInputILb0").values()
    assert "F2FP.SATFINITE.E2M1" in code


@pytest.mark.parametrize("destination", ["cta", "cluster"])
def test_the_build_refuses_a_copy_that_calls_the_driver(tmp_path, destination):
    copy = f"cp.async.bulk.shared::{destination}.global.mbarrier::complete_tx::bytes"
    source = tmp_path / "copy.cu"
    source.write_text(
        "__global__ void copy(int to, void* from, int barrier) {"
        f'  asm volatile("{copy} [%0], [%1], 16, [%2];" :: "r"(to), "l"(from), "r"(barrier)); }}'
    )
    cache_file = (LIBRARY.parent / "CMakeCache.txt").read_text()
    nvcc = re.search(r"^CMAKE_CUDA_COMPILER:\w+=(.*)", cache_file, re.MULTILINE)[1]
    target = "-gencode=arch=compute_120f,code=sm_120f"
    subprocess.run([nvcc, target, "--no-compress", "-c", source], cwd=tmp_path, check=True)
    script = ROOT / "cmake/refuse_driver_calls.cmake"
    command = ["cmake", f"-DOBJECTS={tmp_path / 'copy.o'}", "-P", script]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (result.returncode != 0) == (destination == "cluster")
    assert ("__cuda_syscall" in result.stderr) == (destination == "cluster")
