import os
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import pytest

# The tools reach nothing but the servers that a test gives them.
OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "DO_NOT_TRACK": "1",
    "NO_PROXY": "127.0.0.1",
    "no_proxy": "127.0.0.1",
}


@pytest.fixture(scope="session")
def chat_model():
    files = ["*.json", "*.safetensors"]
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    return huggingface_hub.snapshot_download(name, allow_patterns=files, ignore_patterns="*/*")


@pytest.fixture
def start_tool(tmp_path):
    """Starts a program that was installed beside this Python, in the test's folder."""
    started = []

    def start(name, *arguments):
        environment = {**os.environ, **OFFLINE, "HF_DATASETS_CACHE": str(tmp_path / "datasets")}
        command = [Path(sys.executable).with_name(name), *arguments]
        started.append(subprocess.Popen(command, cwd=tmp_path, env=environment))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()
