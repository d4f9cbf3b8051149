"""Measures how the server starts: the time to ready, host memory, and the first request's time.

    python bench/startup.py CONFIGS [--folder /dev/shm/checkpoint]

CONFIGS holds config.json and hf_quant_config.json of a Qwen3.6 model in Model Optimizer's mixed
format. The program is $NYBBLE_BUILD_DIR/nybble. Other flags go to `nybble serve`.
"""

import argparse
import contextlib
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

from random_checkpoint import read_json, write_checkpoint

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests/oracle"))
from oracle_server import Client, launch, serve  # noqa: E402

GIB = 1 << 30
PROMPT_LENGTHS = (16, 2000)
ANSWER_TOKENS = 4
LATER_REQUESTS = 5


def host_bytes(pid: int) -> int:
    """RssAnon + RssShmem, less the shards' mappings, which count as RssShmem in /dev/shm."""
    total, field = 0, ""
    for line in Path(f"/proc/{pid}/smaps").read_text().splitlines():
        first, second = [*line.split(), ""][:2]
        if not first.endswith(":"):  # A mapping's addresses, then its permissions.
            shared = second.endswith("s") and not line.endswith(".safetensors")
            field = "Rss:" if shared else "Anonymous:"
        elif first == field:
            total += int(second) * 1024
    return total


def peak_host_bytes(client: Client) -> int:
    """Samples a server that has just been launched, until it is ready."""
    with ThreadPoolExecutor(1) as pool:
        ready = pool.submit(client.wait_until_ready)
        peak = 0
        while not wait([ready], timeout=0.01).done:
            with contextlib.suppress(OSError):  # If the server has exited, `ready` says so.
                peak = max(peak, host_bytes(client.process.pid))
        ready.result()
    return max(peak, host_bytes(client.process.pid))


@contextlib.contextmanager
def timed_start(label: str, model: Path, device: str, *flags: str) -> Iterator[Client]:
    start = time.perf_counter()
    with serve(model, device, *flags) as client:
        print(f"ready {label}: {time.perf_counter() - start:.2f} s", flush=True)
        yield client


def time_first_request(client: Client, prompt: list[int]) -> None:
    def milliseconds() -> float:
        start = time.perf_counter()
        client.generate([prompt], ANSWER_TOKENS, temperature=1)
        return 1000 * (time.perf_counter() - start)

    first = milliseconds()
    later = statistics.median(milliseconds() for _ in range(LATER_REQUESTS))
    print(
        f"first request, {len(prompt)} tokens in and {ANSWER_TOKENS} out: {first:.1f} ms, "
        f"later {later:.1f} ms, ratio {first / later:.2f}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("configs", type=Path)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--folder", type=Path, help="keeps the checkpoint here, and reuses it")
    options, flags = parser.parse_known_args()
    configs, device = options.configs, options.device
    vocab = read_json(configs / "config.json")["text_config"]["vocab_size"]

    for length in PROMPT_LENGTHS:  # A server has only one first request.
        dummy = ("--load-format", "dummy", *flags)
        with timed_start("with dummy weights", configs, device, *dummy) as client:
            time_first_request(client, random.Random(0).choices(range(vocab), k=length))

    with tempfile.TemporaryDirectory() as scratch:
        folder = options.folder or Path(scratch)
        start = time.perf_counter()
        write_checkpoint(configs, folder)
        size = sum(shard.stat().st_size for shard in folder.glob("*.safetensors"))
        print(f"checkpoint of {size / 1e9:.2f} GB: {time.perf_counter() - start:.1f} s", flush=True)
        with timed_start("from the checkpoint", folder, device, *flags):
            pass
        # Sampling holds up the server's page faults, so it gets a start of its own.
        with launch(folder, device, *flags) as client:
            print(f"peak host memory beyond the mapping: {peak_host_bytes(client) / GIB:.2f} GiB")


if __name__ == "__main__":
    main()
