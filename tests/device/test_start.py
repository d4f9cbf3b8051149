"""How the 27B starts: with defaults, where it cannot fit, and from a full-size checkpoint.

bench/startup.py measures the times. NYBBLE_DEVICE_CHECKPOINT names a folder that keeps the
checkpoint, as that script's --folder does.
"""

import os
import re
import subprocess
import tempfile
from pathlib import Path

import pytest
from device_support import DUMMY, GIB, Model, holding_all_but, serve_with_log
from oracle_server import GPU, PROGRAM, TIMEOUT_SECONDS, launch
from random_checkpoint import write_checkpoint
from startup import peak_host_bytes

pytestmark = pytest.mark.gpu

SMALL_GPU = 23 * GIB  # What a desktop leaves of 24 GiB.


def test_defaults_fit_and_every_chosen_kernel_passes_its_check():
    model = Model()
    with serve_with_log(model.folder, *DUMMY) as (client, log):
        client.generate([model.tokens(100)], 4, temperature=1)
    assert "model ready" in log
    assert "self-check" not in log


def test_what_cannot_fit_is_refused_with_a_flag_that_fits():
    model = Model()
    command = [PROGRAM, "serve", model.folder, "--device", GPU, "--port", "0", *DUMMY]
    command += ["--max-model-len", str(model.positions)]
    if GPU == "cpu":
        command += ["--kv-cache-memory-bytes", "64K"]
    with holding_all_but(SMALL_GPU):
        refused = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
        print(refused.stderr)
        assert refused.returncode == 1
        context = re.search(r"It would fit with --max-model-len (\d+)", refused.stderr)[1]
        with serve_with_log(model.folder, *DUMMY, "--max-model-len", context) as (client, log):
            client.generate([model.tokens(20)], 4, temperature=1)
    assert f"context {context} tokens" in log


def test_loading_takes_little_host_memory_beyond_the_mapping():
    model = Model()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(os.environ.get("NYBBLE_DEVICE_CHECKPOINT", scratch))
        write_checkpoint(model.folder, folder)
        with launch(folder, GPU) as client:
            peak = peak_host_bytes(client)
            print(f"peak host memory beyond the mapping: {peak / GIB:.2f} GiB")
            client.generate([model.tokens(100)], 4, temperature=1)
    assert 0 < peak <= 2 * GIB
