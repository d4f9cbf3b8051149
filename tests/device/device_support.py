"""The model and the device of these tests.

The model is the 27B's configs. To debug elsewhere, set NYBBLE_ORACLE_DEVICE=cpu and point
NYBBLE_DEVICE_MODEL at a small model of the same kind. A CPU has no memory of its own, so there
everything runs, and the comparisons of free memory are skipped.
"""

import contextlib
import os
import random
import tempfile
from pathlib import Path

import pytest
from oracle_server import GPU, serve
from random_checkpoint import read_json

MIB = 1 << 20
GIB = 1 << 30
DUMMY = ("--load-format", "dummy")


class Model:
    def __init__(self, folder=None, published="nvidia--Qwen3.6-27B-NVFP4"):
        if other := os.environ.get("NYBBLE_DEVICE_MODEL", folder):
            self.folder = Path(other)
        elif data := os.environ.get("NYBBLE_TEST_DATA"):
            self.folder = Path(data) / "checkpoint-configs" / published
        else:
            pytest.skip("NYBBLE_TEST_DATA is not set")
        config = read_json(self.folder / "config.json")["text_config"]
        self.vocab = config["vocab_size"]
        self.positions = config["max_position_embeddings"]

    def tokens(self, count):
        return random.Random(count).choices(range(self.vocab), k=count)


def free_bytes():
    if GPU == "cpu":
        return 0
    import torch

    return torch.cuda.mem_get_info(torch.device(GPU).index or 0)[0]


def skip_on_cpu():
    if GPU == "cpu":
        pytest.skip("a CPU has no memory of its own")


@contextlib.contextmanager
def holding_all_but(size):
    if GPU == "cpu":
        yield
        return
    import torch

    held = torch.empty(max(0, free_bytes() - size), dtype=torch.uint8, device=GPU)
    try:
        yield
    finally:
        del held
        torch.cuda.empty_cache()


@contextlib.contextmanager
def serve_with_log(folder, *flags):
    """Yields the client and the log up to ready. The whole log is printed at the end."""
    with tempfile.NamedTemporaryFile("w") as log:
        try:
            with serve(folder, GPU, *flags, log=log) as client:
                yield client, Path(log.name).read_text()
        finally:
            print(Path(log.name).read_text())
