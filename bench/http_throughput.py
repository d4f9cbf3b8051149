"""Measures decode speed through HTTP, beside that of `nybble bench`.

    python bench/http_throughput.py MODEL [--json-schema] [--cached-prefix 16384] [FLAG...]
    python bench/http_throughput.py http://127.0.0.1:8000

Given a MODEL, it starts $NYBBLE_BUILD_DIR/nybble once to serve and once to bench, both with the
FLAGs. Given a running server's URL, it measures that alone, with the key in $VLLM_API_KEY.
"""

import argparse
import contextlib
import http.client
import json
import os
import random
import statistics
import subprocess
import sys
import time
import urllib.parse
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests/oracle"))
from oracle_server import PROGRAM, serve  # noqa: E402

STEPS_PER_WINDOW = 8  # as in `nybble bench`
TOKEN_IDS = range(200)  # Every vocabulary has these, and a token's cost does not depend on its id.
NEW_TOKENS = 100  # after a cached prefix
CACHED_RUNS = 5


class Failed(Exception):
    pass


@dataclass
class Stream:
    sent: float
    times: list[float] = field(default_factory=list)  # of the events that had tokens
    tokens: list[int] = field(default_factory=list)  # how many each had
    text: str = ""
    cached_tokens: int | None = None


def read_stream(url: str, prompt: list[int], timeout: float, **fields: Any) -> Stream:
    body = json.dumps(
        {
            "prompt": prompt,
            "temperature": 0,
            "ignore_eos": True,
            "return_token_ids": True,
            "stream": True,
            "stream_options": {"include_usage": True},
            **fields,
        }
    ).encode()
    key = os.environ.get("VLLM_API_KEY") or "none"
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}
    connection = http.client.HTTPConnection(urllib.parse.urlsplit(url).netloc, timeout=timeout)
    stream = Stream(time.perf_counter())
    events = []  # They are parsed afterwards, to keep the client out of the measurement.
    with contextlib.closing(connection):
        connection.request("POST", "/v1/completions", body, headers)
        response = connection.getresponse()
        if response.status != 200:
            raise Failed(f"status {response.status}: {response.read().decode()}")
        for line in response:
            now = time.perf_counter()
            if now > stream.sent + timeout:
                raise Failed(f"a request took over {timeout} s; raise --timeout")
            if line.startswith(b"data: {"):
                events.append((now, line))

    for arrival, line in events:
        event = json.loads(line.removeprefix(b"data: "))
        if "error" in event:
            raise Failed(event["error"]["message"])
        details = (event.get("usage") or {}).get("prompt_tokens_details") or {}
        stream.cached_tokens = details.get("cached_tokens", stream.cached_tokens)
        for choice in event["choices"]:
            stream.text += choice["text"]
            if choice.get("token_ids"):
                stream.times.append(arrival)
                stream.tokens.append(len(choice["token_ids"]))
    if not stream.times:
        raise Failed("a stream had no tokens")
    return stream


def steady_decode(streams: list[Stream]) -> float:
    """Tokens a second of all streams: the median over windows in which every stream decodes, after
    one to warm up. Each stream times its own windows, since events of one step arrive in any order.
    """
    start = max(stream.times[0] for stream in streams)
    end = min(stream.times[-1] for stream in streams)
    rates = []
    for stream in streams:
        steps = [index for index, arrival in enumerate(stream.times) if start <= arrival <= end]
        edges = steps[STEPS_PER_WINDOW::STEPS_PER_WINDOW]
        for first, last in zip(edges, edges[1:], strict=False):
            tokens = sum(stream.tokens[first + 1 : last + 1])
            rates.append(tokens / (stream.times[last] - stream.times[first]))
    if not rates:
        raise Failed("the streams never decoded together; raise --output-tokens or --max-num-seqs")
    return len(streams) * statistics.median(rates)


def endless_schema(tokens: int) -> dict[str, Any]:
    """A list that takes more than `tokens` tokens, because each item takes several."""
    properties = {
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["owner", "editor", "reader"]},
        "name": {"type": "string"},
    }
    item = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "array", "items": item, "minItems": tokens // 4}


class Benchmark:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.random = random.Random(0)
        self.prompts = [self.prompt(options.context) for _ in range(options.streams)]
        self.label = f"decode, {options.streams} x {options.context} tokens"
        self.http_speed: float | None = None
        self.failures = 0

    def prompt(self, length: int) -> list[int]:
        return self.random.choices(TOKEN_IDS, k=length)

    def attempt(self, measure: Callable[..., str], *arguments: Any) -> None:
        """One measurement's failure costs none of the others."""
        try:
            print(measure(*arguments), flush=True)
        except (Failed, OSError, http.client.HTTPException, subprocess.SubprocessError) as error:
            print(f"{measure.__name__} failed: {error}", flush=True)
            self.failures += 1

    def run_streams(self, url: str, **fields: Any) -> list[Stream]:
        fields["max_tokens"] = self.options.output_tokens
        with ThreadPoolExecutor(len(self.prompts)) as pool:
            timeout = self.options.timeout
            reads = [pool.submit(read_stream, url, ids, timeout, **fields) for ids in self.prompts]
        return [read.result() for read in reads]

    def decode(self, url: str) -> str:
        self.http_speed = steady_decode(self.run_streams(url))
        return f"{self.label}, through HTTP: {self.http_speed:.1f} tokens/s"

    def json_schema(self, url: str) -> str:
        schema = {"name": "people", "schema": endless_schema(self.options.output_tokens)}
        streams = self.run_streams(
            url, response_format={"type": "json_schema", "json_schema": schema}
        )
        if not all(stream.text.lstrip().startswith("[") for stream in streams):
            raise Failed(f"the schema was not enforced: {streams[0].text[:80]!r}")
        speed = steady_decode(streams)
        share = f", {speed / self.http_speed:.3f} of that without" if self.http_speed else ""
        return f"{self.label}, with a JSON schema: {speed:.1f} tokens/s{share}"

    def cached_prefix(self, url: str) -> str:
        prefix = self.prompt(self.options.cached_prefix)
        prompts = [prefix] + [prefix + self.prompt(NEW_TOKENS) for _ in range(CACHED_RUNS)]
        streams = [read_stream(url, ids, self.options.timeout, max_tokens=1) for ids in prompts]
        cold, *warm = (1000 * (stream.times[0] - stream.sent) for stream in streams)
        return (
            f"first token after {len(prefix)} cached tokens and {NEW_TOKENS} new: "
            f"median {statistics.median(warm):.1f} ms of {[round(time, 1) for time in warm]}, "
            f"cached_tokens {[stream.cached_tokens for stream in streams[1:]]}; "
            f"{cold:.1f} ms for the prefix at first"
        )

    def nybble_bench(self, flags: list[str]) -> str:
        options = self.options
        command = [str(PROGRAM), "bench", options.model, "--device", options.device, *flags]
        command += ["--sequences", str(options.streams), "--context", str(options.context)]
        command += ["--prompt-tokens", "16", "--json"]
        report = json.loads(subprocess.check_output(command, timeout=options.timeout))
        speed = report["decode"][0]["tokens_per_second"]
        share = f"; HTTP has {self.http_speed / speed:.3f} of that" if self.http_speed else ""
        return f"{self.label}, in nybble bench: {speed:.1f} tokens/s{share}"

    def measure_server(self, url: str) -> None:
        self.attempt(self.decode, url)
        if self.options.json_schema:
            self.attempt(self.json_schema, url)
        if self.options.cached_prefix:
            self.attempt(self.cached_prefix, url)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("model", metavar="MODEL|URL")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--streams", type=int, default=32)
    parser.add_argument("--context", type=int, default=1024, help="tokens in each prompt")
    parser.add_argument("--output-tokens", type=int, default=144)
    parser.add_argument("--json-schema", action="store_true", help="also decode with a schema")
    parser.add_argument("--cached-prefix", type=int, metavar="N", help="also time a cached prompt")
    parser.add_argument("--timeout", type=float, default=60, help="seconds for a request or bench")
    options, flags = parser.parse_known_args()

    benchmark = Benchmark(options)
    if "://" in options.model:
        if flags or not options.model.startswith("http://"):
            parser.error("a URL starts with http://, and takes none of the server's flags")
        benchmark.measure_server(options.model)
    else:
        flags = ["--max-num-seqs", str(options.streams), *flags]  # The last one given counts.
        with serve(options.model, options.device, *flags) as client:
            benchmark.measure_server(client.url)
        benchmark.attempt(benchmark.nybble_bench, flags)
    return 1 if benchmark.failures else 0


if __name__ == "__main__":
    sys.exit(main())
