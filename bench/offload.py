"""Times a model with weights in host memory, beside the resident model and the bus.

    python bench/offload.py experts MODEL [--offload GIB...] [FLAG...]
    python bench/offload.py embedding MODEL [FLAG...]

Both hold the engine to a small card's memory, with dummy weights and no drafts. The bus is timed
with a copy from pinned memory, in torch.
"""

import argparse
import json
import statistics
import subprocess
import time
from dataclasses import dataclass
from typing import Any

import torch
from serving import SAMPLED, SHORT_OUTPUT, Server, first_token

from oracle_server import PROGRAM, serve  # isort: skip


GIB = 1 << 30
COMMON = (
    *("--load-format", "dummy", "--speculative-config", "none"),
    *("--max-model-len", "65536", "--max-num-seqs", "2", "--max-num-batched-tokens", "8192"),
)
STEPS = 512
RUNS = 3


@dataclass
class Timed:
    step: float  # seconds, for one sequence
    fetched: float  # experts in a step
    used: float
    prefill: float  # seconds, for 8192 tokens


def bus_bytes_per_second() -> float:
    host = torch.empty(GIB, dtype=torch.uint8, pin_memory=True)
    device = host.cuda()
    seconds = []
    for _ in range(5):
        start = time.perf_counter()
        device.copy_(host)
        seconds.append(time.perf_counter() - start)
    return GIB / statistics.median(seconds)


def held_to(gibibytes: float) -> tuple[str, ...]:
    return ("--gpu-memory-utilization", str(gibibytes * GIB / torch.cuda.mem_get_info()[1]))


def planned(model: str, *flags: str) -> Any:
    return json.loads(subprocess.check_output([PROGRAM, "explain", model, "--json", *flags]))


def time_model(model: str, *flags: str) -> Timed:
    with serve(model, "cuda", *flags) as client:
        server = Server(client.url, 32000)

        def request(count: int) -> torch.Tensor:
            """Its seconds, and the experts that it fetched and used."""
            names = ("nybble:experts_fetched_total", "nybble:experts_used_total")
            before = [client.metric(name) for name in names]
            seconds = server.seconds(server.prompt(1), count, SAMPLED)
            counts = [client.metric(name) - old for name, old in zip(names, before, strict=True)]
            return torch.tensor([seconds, *counts], dtype=torch.float64)

        request(STEPS)
        runs = [request(SHORT_OUTPUT + STEPS) - request(SHORT_OUTPUT) for _ in range(RUNS)]
        step, fetched, used = sorted((run / STEPS).tolist() for run in runs)[RUNS // 2]
        return Timed(step, fetched, used, first_token(8192, server)["ms"] / 1e3)


def time_experts(model: str, offloads: list[str], flags: tuple[str, ...]) -> None:
    bus = bus_bytes_per_second()
    resident = time_model(model, *flags)
    print(f"The bus: {bus / 1e9:.1f} GB/s")
    print(f"Resident: {1e3 * resident.step:.3f} ms a step, {1e3 * resident.prefill:.0f} ms prefill")
    for own in (held_to(15), *(("--cpu-offload-gb", size) for size in offloads)):
        plan = planned(model, *flags, *own)
        fetch = next(layer for layer in plan["layers"] if layer["op"] == "fetch_experts")
        routed, cached = fetch["experts"]["routed"], plan["memory"]["cached_experts"]
        stored = fetch["count"] * (routed + fetch["experts"]["shared"])
        expert_seconds = plan["memory"]["host_experts_bytes"] / stored / bus
        timed = time_model(model, *flags, *own)
        missed = timed.fetched * expert_seconds
        transfer = fetch["count"] * (routed - cached) * expert_seconds
        print(
            f"{' '.join(own)}: {cached} of {routed} cached, {1 - timed.fetched / timed.used:.0%} "
            f"hits, {1 / timed.step:.0f} tokens/s. A step takes {1e3 * timed.step:.3f} ms: the "
            f"resident one and {(timed.step - resident.step) / missed:.2f} times its misses. "
            f"Prefill takes {1e3 * timed.prefill:.0f} ms, and its transfer {1e3 * transfer:.0f}: "
            f"{timed.prefill / max(resident.prefill, transfer):.2f} times the longer part",
            flush=True,
        )


def time_embedding(model: str, flags: tuple[str, ...]) -> None:
    for own in ((), held_to(29)) * 2:
        on_host = planned(model, *flags, *own)["memory"]["host_embedding_bytes"] > 0
        timed = time_model(model, *flags, *own)
        print(
            f"On the {'host' if on_host else 'device'}: {1e3 * timed.step:.3f} ms a step, "
            f"{1e3 * timed.prefill:.0f} ms prefill",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("part", choices=["experts", "embedding"])
    parser.add_argument("model")
    parser.add_argument("--offload", nargs="*", default=[], metavar="GIB", help="further plans")
    options, flags = parser.parse_known_args()
    print(torch.cuda.get_device_name())
    if options.part == "experts":
        time_experts(options.model, options.offload, (*COMMON, *flags))
    else:
        time_embedding(options.model, (*COMMON, *flags))


if __name__ == "__main__":
    main()
