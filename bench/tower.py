"""Times a Qwen3.5 vision tower on a screenshot, in transformers and in Nybble, on one GPU.

    python bench/tower.py MODEL [--build build] [--width 1920 --height 1088]

MODEL is a folder with a config.json. Both towers have random BF16 weights. transformers starts from
normalized patches on the GPU and leaves its result there, and is timed with each attention kernel
that torch has. Nybble starts from 8-bit pixels on the host and ends in its host-side cache.
"""

import argparse
import statistics
import subprocess
import time
from pathlib import Path
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoConfig
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5VisionModel

RUNS = 15


def median_ms(tower: Any, patches: torch.Tensor, grid: torch.Tensor) -> float:
    times = []
    for _ in range(3 + RUNS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        tower(patches, grid)
        torch.cuda.synchronize()
        times.append(1000 * (time.perf_counter() - start))
    return statistics.median(times[-RUNS:])


def time_transformers(model: Path, width: int, height: int) -> dict[str, float]:
    config = AutoConfig.from_pretrained(model).vision_config
    config._attn_implementation = "sdpa"
    with torch.device("cuda"):
        tower = Qwen3_5VisionModel(config).bfloat16().eval()
        rows, columns = height // config.patch_size, width // config.patch_size
        inputs = 3 * config.temporal_patch_size * config.patch_size**2
        patches = torch.rand(rows * columns, inputs).bfloat16() * 2 - 1
        grid = torch.tensor([[1, rows, columns]])
    times = {"default": median_ms(tower, patches, grid)}
    for backend in (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION):
        with sdpa_kernel(backend):
            times[backend.name.lower()] = median_ms(tower, patches, grid)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--build", type=Path, default=Path("build"))
    parser.add_argument("--width", type=int, default=1920)
    parser.add_argument("--height", type=int, default=1088, help="1080, once it is resized")
    args = parser.parse_args()

    torch.set_grad_enabled(False)
    peers = time_transformers(args.model, args.width, args.height)
    torch.cuda.empty_cache()
    print(torch.cuda.get_device_name())
    for name, milliseconds in peers.items():
        print(f"transformers, {name}: {milliseconds:.1f} ms", flush=True)
    command = [args.build / "tower_bench", args.model, str(args.width), str(args.height)]
    ours = float(subprocess.check_output(command))
    print(f"Nybble: {ours:.1f} ms, {min(peers.values()) / ours:.2f} times the fastest of those")


if __name__ == "__main__":
    main()
