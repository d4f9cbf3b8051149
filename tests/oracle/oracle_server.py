"""Runs `nybble serve` on the loopback address, and asks it for tokens and log-probabilities."""

import contextlib
import json
import os
import re
import socket
import subprocess
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

ROOT = Path(__file__).resolve().parents[2]
PROGRAM = Path(os.environ.get("NYBBLE_BUILD_DIR", ROOT / "build")) / "nybble"
# The device of the tests that are marked `gpu`. With "cpu" they can be debugged anywhere.
GPU = os.environ.get("NYBBLE_ORACLE_DEVICE", "cuda")
SIXTEEN_BITS = ("--activation-bits", "16", "--kv-cache-dtype", "bfloat16")
TIMEOUT_SECONDS = 600 if GPU == "cpu" else 120


@dataclass
class Scored:
    """A sequence, with the server's log-probabilities of its last len(logprobs) tokens."""

    ids: list[int]
    prompt_length: int
    logprobs: list[float]


class Client:
    def __init__(self, process: "subprocess.Popen[bytes]", port: int) -> None:
        self.process = process
        self.url = f"http://127.0.0.1:{port}"
        self.opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def is_ready(self) -> bool:
        with contextlib.suppress(OSError), self.opener.open(self.url + "/health", timeout=5):
            return True
        return False

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not self.is_ready():
            assert self.process.poll() is None, f"the server exited with {self.process.returncode}"
            assert time.monotonic() < deadline, "the server did not become ready"
            time.sleep(0.01)

    def post(self, route: str, **fields: Any) -> Any:
        request = urllib.request.Request(
            self.url + route, json.dumps(fields).encode(), {"Content-Type": "application/json"}
        )
        try:
            with self.opener.open(request, timeout=TIMEOUT_SECONDS) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            raise AssertionError(f"{route}: {error.code} {error.read().decode()}") from None

    def choices(self, route: str, **fields: Any) -> list[Any]:
        return sorted(self.post(route, **fields)["choices"], key=lambda choice: choice["index"])

    def score(self, ids: list[int]) -> Scored:
        (choice,) = self.choices(
            "/v1/completions", prompt=ids, echo=True, logprobs=1, max_tokens=1, temperature=0
        )
        logprobs = choice["logprobs"]["token_logprobs"]
        assert len(logprobs) == len(ids) + 1
        return Scored(ids, len(ids), logprobs[1:-1])

    def generate(self, prompts: list[list[int]], count: int, temperature: float) -> list[Scored]:
        """The prompts go in one request, so that they are decoded together."""
        choices = self.choices(
            "/v1/completions",
            prompt=prompts,
            max_tokens=count,
            temperature=temperature,
            seed=1,
            logprobs=1,
            ignore_eos=True,
            return_token_ids=True,
        )
        results = []
        for prompt, choice in zip(prompts, choices, strict=True):
            tokens, logprobs = choice["token_ids"], choice["logprobs"]["token_logprobs"]
            assert len(tokens) == len(logprobs) == count
            results.append(Scored(prompt + tokens, len(prompt), logprobs))
        return results

    def metric(self, name: str) -> float:
        with self.opener.open(self.url + "/metrics", timeout=TIMEOUT_SECONDS) as response:
            text = response.read().decode()
        return float(re.findall(rf"^{name}\S* (\S+)", text, re.MULTILINE)[0])

    def answer(self, question: str) -> str:
        messages = [{"role": "user", "content": question}]
        (choice,) = self.choices(
            "/v1/chat/completions", messages=messages, max_tokens=40, temperature=0
        )
        return str(choice["message"]["content"])


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


@contextlib.contextmanager
def launch(
    model: Path | str, device: str, *flags: str, log: IO[str] | None = None
) -> Iterator[Client]:
    """Does not wait for the server to be ready."""
    port = free_port()
    command = [str(PROGRAM), "serve", str(model), "--device", device, "--port", str(port), *flags]
    with subprocess.Popen(command, stderr=log) as process:
        try:
            yield Client(process, port)
        finally:
            process.kill()


@contextlib.contextmanager
def serve(
    model: Path | str, device: str, *flags: str, log: IO[str] | None = None
) -> Iterator[Client]:
    with launch(model, device, *flags, log=log) as client:
        client.wait_until_ready()
        yield client


def mean_difference(ours: list[float], theirs: list[float]) -> float:
    return sum(abs(a - b) for a, b in zip(ours, theirs, strict=True)) / len(ours)
