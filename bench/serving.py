"""Times whole workloads through any OpenAI-compatible server.

    python bench/serving.py http://127.0.0.1:8000 [--only REGEX] [--json FILE]
    python bench/serving.py MODEL [--only REGEX] [--json FILE] [FLAG...]

Given a running server's URL, it measures that, with the key in $VLLM_API_KEY. The server must take
prompts of token ids and `ignore_eos`. Given a MODEL, it starts $NYBBLE_BUILD_DIR/nybble with the
FLAGs. docs/performance.md describes the workloads. Needs only Python's standard library.
"""

import argparse
import contextlib
import http.client
import json
import os
import random
import re
import statistics
import sys
import sysconfig
import threading
import time
import urllib.parse
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests/oracle"))
from oracle_server import serve  # noqa: E402

GREEDY = {"temperature": 0}
SAMPLED = {"temperature": 1, "top_k": 20, "top_p": 0.95}
LOAD_FLAGS = (
    *("--max-model-len", "32768", "--max-num-seqs", "128"),
    *("--max-num-batched-tokens", "8192", "--speculative-config", "none"),
)
SHORT_OUTPUT = 32
LONG_PROMPT = 30_000
CACHED_PREFIX = 100_000
MESSAGE_CHARACTERS = 2000
TIMEOUT_SECONDS = 600

Figures = dict[str, float]  # by unit


class Refused(Exception):
    pass


class Server:
    def __init__(self, url: str, vocab: int) -> None:
        self.address = urllib.parse.urlsplit(url).netloc
        self.vocab = vocab
        # A server that is measured twice must not find the prompts in its cache.
        self.random = random.Random()
        self.writing_seconds = 0.0  # of the last request's JSON
        with self.request("GET", "/v1/models") as response:
            self.model = json.load(response)["data"][0]["id"]
        self.conversation: list[int] = []
        self.messages: list[dict[str, str]] = []

    @contextlib.contextmanager
    def request(self, method: str, route: str, body: Any = None) -> Iterator[Any]:
        key = os.environ.get("VLLM_API_KEY") or "none"
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}
        connection = http.client.HTTPConnection(self.address, timeout=TIMEOUT_SECONDS)
        start = time.perf_counter()
        text = body and json.dumps(body).encode()
        self.writing_seconds = time.perf_counter() - start
        with contextlib.closing(connection):
            connection.request(method, route, text, headers)
            response = connection.getresponse()
            if response.status != 200:
                raise Refused(f"status {response.status}: {response.read().decode()}")
            yield response

    def completion(self, prompt: list[int], count: int, **fields: Any) -> Any:
        body = {"model": self.model, "prompt": prompt, "max_tokens": count, "ignore_eos": True}
        return self.request("POST", "/v1/completions", body | fields)

    def prompt(self, length: int) -> list[int]:
        return self.random.choices(range(self.vocab), k=length)

    def seconds(self, prompt: list[int], count: int, sampling: dict[str, Any] = GREEDY) -> float:
        """Of one request, with the time that the client takes to write its JSON."""
        start = time.perf_counter()
        with self.completion(prompt, count, **sampling) as response:
            made = json.load(response)["usage"]["completion_tokens"]
        if made != count:
            raise Refused(f"{count} tokens were asked for and {made} came, despite ignore_eos")
        return time.perf_counter() - start

    def chat(self, *texts: str) -> tuple[float, int]:
        """Adds those turns to the chat, and asks for one token. Gives seconds and prompt tokens."""
        for text in texts:
            if self.messages:
                self.messages.append({"role": "assistant", "content": "Go on."})
            self.messages.append({"role": "user", "content": text})
        body = {"model": self.model, "messages": self.messages, "max_tokens": 1, **GREEDY}
        start = time.perf_counter()
        with self.request("POST", "/v1/chat/completions", body) as response:
            prompt_tokens = json.load(response)["usage"]["prompt_tokens"]
        return time.perf_counter() - start, prompt_tokens

    def seconds_at_once(self, lengths: list[tuple[int, int]], sampling: dict[str, Any]) -> float:
        """Of requests with these lengths of prompt and output."""
        requests = [(self.prompt(length), count) for length, count in lengths]
        with ThreadPoolExecutor(len(requests)) as pool:
            start = time.perf_counter()
            list(pool.map(lambda each: self.seconds(each[0], each[1], sampling), requests))
            return time.perf_counter() - start


def decode(sequences: int, context: int, sampling: dict[str, Any], server: Server) -> Figures:
    """By difference, so that the prompts drop out."""
    more = 512 if sequences == 1 else 256
    short, long = (
        server.seconds_at_once([(context, count)] * sequences, sampling)
        for count in (SHORT_OUTPUT, SHORT_OUTPUT + more)
    )
    return {
        "tokens/s": sequences * more / (long - short),
        "ms a token": 1e3 * (long - short) / more,
    }


def mixed_load(server: Server) -> Figures:
    draw = random.Random(0).randrange
    lengths = [(draw(64, 1024), draw(64, 448)) for _ in range(256)]
    seconds = server.seconds_at_once(lengths, SAMPLED)
    return {"tokens/s": sum(count for _, count in lengths) / seconds}


def first_token(length: int, server: Server) -> Figures:
    seconds = statistics.median(server.seconds(server.prompt(length), 1) for _ in range(3))
    return {"ms": 1e3 * seconds, "prompt tokens/s": length / seconds}


def cached_turn(server: Server) -> Figures:
    if not server.conversation:
        server.conversation = server.prompt(CACHED_PREFIX)
        server.seconds(server.conversation, 1)
    whole, sent = [], []
    for _ in range(5):
        server.conversation += server.prompt(20)
        whole.append(server.seconds(server.conversation, 1))
        sent.append(whole[-1] - server.writing_seconds)
    return {
        "ms": 1e3 * statistics.median(whole),
        "ms once the client has written its JSON": 1e3 * statistics.median(sent),
    }


def source_code() -> Iterator[str]:
    """Python's standard library, in messages."""
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        text = path.read_text(encoding="utf-8")
        for start in range(0, len(text), MESSAGE_CHARACTERS):
            yield text[start : start + MESSAGE_CHARACTERS]


def chat_turn(server: Server) -> Figures:
    """As an agent sends it: text, which the server has to render and tokenize."""
    code = source_code()
    _, prompt_tokens = server.chat(f"Read part {server.random.random()}.")
    while prompt_tokens < CACHED_PREFIX:
        _, prompt_tokens = server.chat(*islice(code, 4))
    return {"ms": 1e3 * statistics.median(server.chat("And then?")[0] for _ in range(5))}


def pause(server: Server) -> Figures:
    """The longest gap in one greedy stream while another client's prompt is computed."""
    alone = server.seconds(server.prompt(LONG_PROMPT), 1)
    prompt = server.prompt(LONG_PROMPT)
    arrivals: list[float] = []
    flowing, done = threading.Event(), threading.Event()

    def listen() -> None:
        try:
            # With their ids, tokens that make no text have events too.
            fields = {"stream": True, "return_token_ids": True, **GREEDY}
            with server.completion(server.prompt(128), 4096, **fields) as response:
                for line in response:
                    if not line.startswith(b"data: {"):
                        continue
                    arrivals.append(time.perf_counter())
                    if done.is_set():
                        return
                    if len(arrivals) == 8:
                        flowing.set()
            raise Refused("the stream ended before the long prompt did")
        finally:
            flowing.set()

    with ThreadPoolExecutor(1) as pool:
        listener = pool.submit(listen)
        flowing.wait()
        try:
            beside = server.seconds(prompt, 1)
        finally:
            done.set()
        listener.result()
    longest = max(later - earlier for earlier, later in pairwise(arrivals))
    return {"ms": 1e3 * longest, "% of the prompt's speed alone": 100 * alone / beside}


@dataclass
class Workload:
    name: str
    measure: Callable[[Server], Figures]
    flags: tuple[str, ...] = LOAD_FLAGS


# Heavy matrix work lowers a GPU's clock for a while, so decoding comes first.
WORKLOADS = [
    Workload("decode 1", partial(decode, 1, 128, GREEDY)),
    Workload("decode 8", partial(decode, 8, 768, GREEDY)),
    Workload("decode 32", partial(decode, 32, 768, GREEDY)),
    Workload("decode 128, sampled", partial(decode, 128, 128, SAMPLED)),
    *(Workload(f"first token {n}", partial(first_token, n)) for n in (64, 512, 2048, 8192)),
    Workload("mixed load", mixed_load),
    Workload("decode 1 at 30K", partial(decode, 1, LONG_PROMPT, GREEDY)),
    Workload("20 tokens after 100K cached", cached_turn, ()),
    Workload("chat turn after 100K cached", chat_turn, ()),
    Workload("pause beside 30K", pause, ()),
]


def measure(server: Server, workloads: list[Workload], runs: int) -> dict[str, Figures | None]:
    """Medians. A workload that the server refuses is None, and costs none of the others."""
    server.seconds(server.prompt(64), 4)
    results: dict[str, Figures | None] = {}
    for workload in workloads:
        try:
            each = [workload.measure(server) for _ in range(runs)]
            medians = {unit: statistics.median(run[unit] for run in each) for unit in each[0]}
            results[workload.name] = medians
            line = ", ".join(f"{figure:,.2f} {unit}" for unit, figure in medians.items())
        except Refused as error:
            results[workload.name], line = None, f"failed: {error}"
        print(f"{workload.name:<28} {line}", flush=True)
    return results


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("model", metavar="URL|MODEL")
    parser.add_argument("--only", default="", metavar="REGEX", help="the workloads to run")
    parser.add_argument("--runs", type=int, default=3, help="each figure is their median")
    parser.add_argument("--vocab", type=int, default=32000, help="token ids are below this")
    parser.add_argument("--json", type=Path, metavar="FILE", help="gets the figures")
    parser.add_argument("--device", default="cuda")
    options, flags = parser.parse_known_args()
    chosen = [each for each in WORKLOADS if re.search(options.only, each.name)]
    if not chosen:
        parser.error(f"--only matches none of: {'; '.join(each.name for each in WORKLOADS)}")

    results: dict[str, Figures | None] = {}
    if "://" in options.model:
        if flags or not options.model.startswith("http://"):
            parser.error("a URL starts with http://, and takes none of the server's flags")
        results = measure(Server(options.model, options.vocab), chosen, options.runs)
    else:
        for own in dict.fromkeys(each.flags for each in chosen):
            workloads = [each for each in chosen if each.flags == own]
            with serve(options.model, options.device, *own, *flags) as client:
                results |= measure(Server(client.url, options.vocab), workloads, options.runs)
    if options.json:
        options.json.write_text(json.dumps(results, indent=1) + "\n")
    return 1 if None in results.values() else 0


if __name__ == "__main__":
    sys.exit(main())
