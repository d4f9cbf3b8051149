"""Starts the real program on 127.0.0.1."""

import contextlib
import http.client
import json
import os
import re
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import anthropic
import openai
from prometheus_client.parser import text_string_to_metric_families

ROOT = Path(__file__).resolve().parents[2]
PROGRAM = ROOT / os.environ.get("NYBBLE_BUILD_DIR", "build") / "nybble"
FIXTURES = ROOT / "tests/fixtures"
TOY = FIXTURES / "llama-nvfp4"
# At these settings results do not depend on the batch, so tests can compare them exactly.
UNSEEDED = "--device cpu --threads 1 --activation-bits 16 --kv-cache-dtype bfloat16".split()
EXACT = [*UNSEEDED, "--seed", "0"]
TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
PATIENCE = 120  # seconds; only a failing test waits this long


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def environment(variables):
    return {name: value for name, value in os.environ.items() if name != "VLLM_API_KEY"} | variables


def nybble(
    command, *arguments, stdin="", status=None, settings=EXACT, program=PROGRAM, **variables
):
    """Runs a command to its end, and checks its exit status if `status` is given.

    Its output is text, or bytes if `stdin` is.
    """
    line = [program, command, *(settings if command in ("serve", "run", "bench") else ())]
    streams = {"input": stdin, "capture_output": True, "text": isinstance(stdin, str)}
    done = subprocess.run(
        [*line, *arguments], env=environment(variables), timeout=PATIENCE, **streams
    )
    assert status in (None, done.returncode), done.stderr
    return done


def failure(*arguments, **options):
    """The log of a command that must fail, and print no result."""
    done = nybble(*arguments, **options)
    assert done.returncode != 0 and not done.stdout, done.stderr
    return done.stderr


def explain(*arguments):
    return json.loads(nybble("explain", *arguments, "--json").stdout)


class Server:
    def __init__(self, process, log_path):
        self.process = process
        self.log = log_path.read_text
        self.port = int(eventually(self._ready)[1])
        self.client = self.client_with_key("key")

    def _ready(self):
        assert self.process.poll() is None, self.log()
        return re.search(r"ready at http://[\d.]+:(\d+)\n", self.log())

    def _sdk(self, sdk, kind, path, key):
        url, direct = f"http://127.0.0.1:{self.port}{path}", sdk.DefaultHttpxClient(trust_env=False)
        return kind(base_url=url, api_key=key, max_retries=0, timeout=PATIENCE, http_client=direct)

    def client_with_key(self, key):
        return self._sdk(openai, openai.OpenAI, "/v1", key)

    def anthropic(self, key="key"):
        return self._sdk(anthropic, anthropic.Anthropic, "", key)

    def complete(self, prompt, extra=None, **fields):
        fields = {"model": "sample", "temperature": 0, **fields}
        return self.client.completions.create(prompt=prompt, extra_body=extra, **fields)

    def score(self, ids):
        """The log-probability of each token from the second on."""
        reply = self.complete(ids, max_tokens=0, echo=True, logprobs=0)
        return reply.choices[0].logprobs.token_logprobs[1:]

    def chat(self, messages, extra=None, **fields):
        fields = {"model": "sample", "temperature": 0, "max_tokens": 12, **fields}
        return self.client.chat.completions.create(messages=messages, extra_body=extra, **fields)

    def request(self, path, body=None, headers=(), method=None):
        """A GET, or a POST of bytes or JSON. Returns the status, JSON or text, and the headers."""
        if body is not None and not isinstance(body, bytes):
            body = json.dumps(body).encode()
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        with contextlib.closing(connection):
            method = method or ("GET" if body is None else "POST")
            connection.request(method, path, body, dict(headers))
            response = connection.getresponse()
            data = response.read()
            is_text = response.headers.get("Content-Type", "").startswith("text/")
            reply = data.decode() if is_text else json.loads(data or "null")
            return response.status, reply, response.headers

    def post(self, path, body):
        status, reply, _ = self.request(path, body)
        assert status == 200, reply
        return reply

    def refusal(self, path, body):
        status, reply, _ = self.request(path, body)
        assert status == 400, reply
        return reply["error"]["message"]

    def memory(self, name):
        """A size in /proc/PID/status, in bytes."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.search(rf"{name}:\s+(\d+) kB", status)[1]) << 10

    def samples(self):
        families = text_string_to_metric_families(self.request("/metrics")[1])
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        named = [sample for sample in self.samples() if sample.name == name]
        (value,) = [sample.value for sample in named if labels.items() <= sample.labels.items()]
        return value

    def wait_until_idle(self):
        """Until no request is left, and every KV block and state slot has been returned."""
        gauges = {"vllm:num_requests_running", "vllm:num_requests_waiting"}
        gauges |= {"vllm:kv_cache_usage_perc", "nybble:state_slots_used"}
        gauges |= {"nybble:queued_prompt_tokens", "nybble:logprob_bytes"}
        eventually(lambda: gauges <= {sample.name for sample in self.samples() if not sample.value})

    def post_without_reading(self, path, body):
        data = json.dumps(body).encode()
        connection = socket.create_connection(("127.0.0.1", self.port), PATIENCE)
        head = f"POST {path} HTTP/1.1\r\nContent-Length: {len(data)}\r\n\r\n"
        connection.sendall(head.encode() + data)
        return connection


@contextlib.contextmanager
def running_server(model, *flags, settings=EXACT, **variables):
    command = [PROGRAM, "serve", model, "--port", "0"]
    if "--served-model-name" not in flags:
        command += ["--served-model-name", "sample", "alias"]
    command += [*settings, *flags]
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(command, stderr=log, env=environment(variables))
        try:
            server = Server(process, Path(log.name))
            yield server
            process.terminate()
            assert process.wait(PATIENCE) == 0, server.log()
        finally:
            process.kill()
            process.wait()
