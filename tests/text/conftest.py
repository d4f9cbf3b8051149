import json
import os
import subprocess
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

ROOT = Path(__file__).resolve().parents[2]


class DriverError(Exception):
    pass


class Driver:
    """The C++ text layer, behind the program in driver/."""

    Error = DriverError

    def __init__(self, process):
        self.process = process

    def __call__(self, call, **arguments):
        self.process.stdin.write(json.dumps({"call": call, **arguments}).encode() + b"\n")
        self.process.stdin.flush()
        line = self.process.stdout.readline()
        assert line, f"the driver died with status {self.process.wait()}"
        reply = json.loads(line)
        if "error" in reply:
            raise DriverError(reply["error"])
        return reply["result"]


@pytest.fixture
def driver():
    program = ROOT / os.environ.get("NYBBLE_BUILD_DIR", "build") / "text_driver"
    with subprocess.Popen([program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield Driver(process)


@pytest.fixture(scope="session")
def smollm2_file():
    def download(name):
        try:
            return Path(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name))
        except OSError as error:
            pytest.skip(f"SmolLM2 cannot be downloaded: {error}")

    return download
