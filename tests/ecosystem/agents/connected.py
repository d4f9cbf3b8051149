"""Runs a real client as `nybble connect` sets it up."""

import socket
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "client"))

from harness import PATIENCE, nybble

KEY = {"VLLM_API_KEY": "secret"}


def use_only_loopback() -> None:
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run this under unshare --net"
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


def connect(client: str, url: str) -> str:
    return nybble("connect", client, "--url", url, status=0, **KEY).stdout


def run_client(setup: str, home: Path, command: Sequence[str | Path]) -> str:
    """In `home`/work, from a shell that has run `setup`. Returns what it prints."""
    finished = subprocess.run(
        ["sh", "-ec", f'{setup}exec "$@"', "sh", *command],
        cwd=home / "work",
        env=KEY | {"HOME": str(home), "TMPDIR": str(home), "PATH": "/usr/bin:/bin"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        text=True,
        timeout=2 * PATIENCE,
    )
    return finished.stdout.strip()
