"""Many clients at once, some of them careless, must leave the server as they found it."""

import asyncio
import json
import random
import re
import resource
import socket
import struct
from pathlib import Path

import pytest
from harness import CHAT, PATIENCE, TEXT, eventually

STREAMS = 500
REQUESTS = 10_000
CLIENTS = 48
GREEDY = {"temperature": 0, "ignore_eos": True, "max_tokens": 4}
# Some share a KV block of 64 tokens, for the prefix cache.
PROMPTS = [[*range(1, 70), last] for last in range(3)] + [[5, last] for last in range(29)]
# Together these outgrow the cache of the mixed load, so some are preempted.
OUTGROWING = [[first, *range(100, 162)] for first in range(6)]
LONG_ANSWER = 140
PATTERNS = ["[a-z ]+", "[0-9]{2}", "yes|no"]
RESET_ON_CLOSE = (socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def post(path, body):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nConnection: close\r\nContent-Length: {len(data)}\r\n\r\n"
    return head.encode() + data


async def connect(port, data):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(data)
    return reader, writer


async def exchange(port, data):
    reader, writer = await connect(port, data)
    reply = await reader.read()
    writer.close()
    return int(reply.split()[1]), reply


async def greedy_tokens(port, prompt, **fields):
    body = {"prompt": prompt, "return_token_ids": True, **GREEDY, **fields}
    status, reply = await exchange(port, post(TEXT, body))
    assert status == 200 and (b"data: [DONE]" in reply) == fields.get("stream", False), reply
    lists = re.findall(rb'"token_ids":(\[[^\]]*\])', reply)
    return [token for text in lists for token in json.loads(text)]


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, 10 * PATIENCE))


def answers_alone(server, prompts=PROMPTS, **fields):
    return [run(greedy_tokens(server.port, prompt, **fields)) for prompt in prompts]


@pytest.fixture(autouse=True)
def enough_files():
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def test_500_streams_at_once(start_server, sample):
    server = start_server(sample, "--max-num-seqs", str(STREAMS), "--kv-cache-memory-bytes", "1G")
    alone = answers_alone(server, max_tokens=12)

    async def hold_streams():
        endless = post(TEXT, {"prompt": [1], **GREEDY, "max_tokens": 60_000, "stream": True})
        clients = await asyncio.gather(*(connect(server.port, endless) for _ in range(STREAMS)))
        await asyncio.gather(*(reader.readuntil(b"data: ") for reader, _ in clients))
        assert server.metric("vllm:num_requests_running") == STREAMS
        assert server.metric("nybble:state_slots_used") == STREAMS
        for _, writer in clients:
            writer.close()

    async def finish_streams():
        prompts = (PROMPTS[index % len(PROMPTS)] for index in range(STREAMS))
        streams = (greedy_tokens(server.port, ids, max_tokens=12, stream=True) for ids in prompts)
        return await asyncio.gather(*streams)

    run(hold_streams())
    assert run(finish_streams()) == [alone[index % len(alone)] for index in range(STREAMS)]
    server.wait_until_idle()
    assert server.metric("vllm:request_success_total", finished_reason="abort") == STREAMS


class Crowd:
    """Each method is one client's visit."""

    def __init__(self, server):
        self.port = server.port
        self.alone = answers_alone(server)
        self.long_answers = answers_alone(server, OUTGROWING, max_tokens=LONG_ANSWER)
        self.random = random.Random(0)

    def generating_request(self, max_tokens):
        pick = self.random.choice
        fields = {"max_tokens": max_tokens, "stream": pick([False, True]), "ignore_eos": True}
        messages = [{"role": "user", "content": f"Is {self.random.random():.3f} small?"}]
        prompt = [self.random.randrange(1000) for _ in range(pick([1, 3, 3, 9]))]
        path, body = pick(
            [
                (TEXT, {"prompt": prompt, "n": 2, "presence_penalty": 1, "top_k": 5}),
                (TEXT, {"prompt": prompt, "echo": True, "logprobs": 3}),
                (TEXT, {"prompt": "Once", "stop": ["never"], "logit_bias": {"7": 4}}),
                (TEXT, {"prompt": prompt, "response_format": {"type": "json_object"}}),
                (TEXT, {"prompt": prompt, "structured_outputs": {"regex": pick(PATTERNS)}}),
                (CHAT, {"messages": messages}),
                ("/v1/messages", {"model": "sample", "messages": messages}),
                ("/v1/responses", {"input": messages, "max_output_tokens": max_tokens}),
            ]
        )
        return post(path, {**body, **fields})

    async def check_an_answer(self):
        index = self.random.randrange(len(PROMPTS))
        stream = self.random.choice([False, True])
        assert await greedy_tokens(self.port, PROMPTS[index], stream=stream) == self.alone[index]

    async def outgrow_the_cache(self):
        tokens = await greedy_tokens(self.port, OUTGROWING, max_tokens=LONG_ANSWER)
        assert tokens == sum(self.long_answers, [])

    async def generate(self):
        status, reply = await exchange(self.port, self.generating_request(3))
        assert status == 200 and b'"error":{' not in reply, reply

    async def send_something_wrong(self):
        wrong = [
            post(TEXT, b'{"prompt": "a",'),
            post(TEXT, b"[" * 1000),
            post(TEXT, self.random.randbytes(200)),
            post(TEXT, {"prompt": [[1], [99_999]]}),
            post(TEXT, {"prompt": [1], "max_tokens": 99_999}),
            post(CHAT, {"messages": [{"role": "user", "content": 7}]}),
            post(TEXT, {"prompt": [1], "structured_outputs": {"json": 7}}),
            b"not HTTP\r\n\r\n",
        ]
        status, reply = await exchange(self.port, self.random.choice(wrong))
        assert status == 400, reply

    async def leave_early(self):
        data = self.generating_request(200)
        moment = self.random.choice(["mid-request", "at once", "soon", "mid-reply"])
        reader, writer = await connect(self.port, data[:-9] if moment == "mid-request" else data)
        if moment == "mid-reply" and b'"stream": true' in data:
            await reader.readuntil(b"data: ")
        elif moment != "at once":
            await asyncio.sleep(self.random.uniform(0, 0.05))
        if self.random.random() < 0.5:
            writer.get_extra_info("socket").setsockopt(*RESET_ON_CLOSE)
        writer.close()

    async def look(self):
        path = self.random.choice(["/health", "/metrics", "/v1/models"])
        assert (await exchange(self.port, f"GET {path} HTTP/1.0\r\n\r\n".encode()))[0] == 200

    async def visit(self, count):
        kinds = [self.check_an_answer, self.generate, self.send_something_wrong, self.leave_early]
        plan = self.random.choices([*kinds, self.look], weights=[3, 2, 2, 2, 1], k=count)
        plan[::500] = [self.outgrow_the_cache] * len(plan[::500])
        visits = iter(plan)

        async def client():
            for visit in visits:
                await asyncio.wait_for(visit(), PATIENCE)

        await asyncio.gather(*(client() for _ in range(CLIENTS)))


def test_10000_mixed_requests_leave_nothing_behind(start_server, sample):
    sizes = ("--max-model-len", "256", "--max-num-seqs", "16", "--kv-cache-memory-bytes", "1M")
    server = start_server(sample, *sizes)
    process = Path(f"/proc/{server.process.pid}")

    # A sanitizer is ten times slower, holds on to freed memory, and reports leaks by itself.
    sanitized = re.search(r"lib[at]san", (process / "maps").read_text())
    count = REQUESTS // 10 if sanitized else REQUESTS
    crowd = Crowd(server)
    run(crowd.visit(count // 4))
    warm = server.memory("RssAnon")
    run(crowd.visit(count - count // 4))
    server.wait_until_idle()
    growth = server.memory("RssAnon") - warm
    print(f"{warm / 2**20:.1f} MiB resident after a quarter, and then {growth / 2**20:+.1f} MiB")

    assert server.metric("vllm:request_success_total", finished_reason="error") == 0
    assert server.metric("vllm:request_success_total", finished_reason="abort") > count / 20
    assert server.metric("vllm:num_preemptions_total") > 0
    assert answers_alone(server) == crowd.alone
    eventually(lambda: len(list((process / "fd").iterdir())) < 20)
    assert sanitized or growth < 2 * 2**20
