"""One request cannot take the server's memory or its turns, and one that waits hears from it."""

import contextlib
import json
import resource
import socket

import pytest
from harness import CHAT, PATIENCE, TEXT, TOY, eventually, running_server

HELLO = [{"role": "user", "content": "Hello"}]
SCORED = {"messages": HELLO, "logprobs": True, "top_logprobs": 20, "ignore_eos": True}
TOKEN_BYTES = 128 + 16 * 20  # as the docs count a token with 20 alternatives
# Far more work than a test waits for, unless it is cancelled.
ENDLESS = {"prompt": [1], "n": 128, "max_tokens": 4000, "ignore_eos": True}


def skip_under_a_sanitizer(server):
    if server.memory("VmSize") > 1 << 40:
        pytest.skip("a sanitizer's allocator keeps what is freed")


def test_logprobs_take_what_the_docs_say_and_give_it_back(start_server):
    served = start_server(TOY, "--max-model-len", "128", "--max-num-seqs", "64")
    skip_under_a_sanitizer(served)
    body = {**SCORED, "n": 64, "max_tokens": 100}
    served.request(CHAT, {**body, "logprobs": False, "top_logprobs": 0})  # touches the cache
    before = served.memory("VmHWM")
    choices = served.request(CHAT, body)[1]["choices"]
    positions = [position for choice in choices for position in choice["logprobs"]["content"]]
    assert [len(position["top_logprobs"]) for position in positions] == [20] * 6400
    assert served.memory("VmHWM") - before < 6400 * TOKEN_BYTES + (4 << 20)
    eventually(lambda: served.metric("nybble:logprob_bytes") == 0)


def test_a_request_that_cannot_fit_is_refused_before_it_runs(toy):
    before = toy.metric("vllm:prompt_tokens_total")
    outputs = {"prompt": [[1]] * 8, "n": 128, "max_tokens": 4000, "logprobs": 20}
    prompts = {"prompt": [[1] * 4000] * 8, "n": 128, "echo": True, "logprobs": 20, "stream": True}
    for body in (outputs, prompts):
        assert f"may hold {512 << 20}" in toy.refusal(TEXT, body)
    assert toy.metric("vllm:prompt_tokens_total") == before


def test_an_answer_without_a_limit_ends_at_the_bound(start_server):
    small = start_server(
        TOY, "--max-model-len", "400", "--max-logprobs-bytes", str(400 * TOKEN_BYTES)
    )
    assert small.request(CHAT, {**SCORED, "max_tokens": 200})[0] == 200
    assert small.request(CHAT, {**SCORED, "max_tokens": 201})[0] == 400
    status, reply, _ = small.request(CHAT, SCORED)
    assert (status, reply["error"]["param"]) == (400, "logprobs")
    small.wait_until_idle()


def test_a_stream_that_is_not_read_ends_at_the_bound(start_server):
    small = start_server(TOY, "--max-logprobs-bytes", "2M")
    body = json.dumps({**SCORED, "n": 128, "stream": True}).encode()
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.settimeout(PATIENCE)
        connection.connect(("127.0.0.1", small.port))
        connection.sendall(
            b"POST %b HTTP/1.0\r\nContent-Length: %d\r\n\r\n%b" % (CHAT.encode(), len(body), body)
        )
        # It has ended, or made more than the bound and the kernel's buffers hold together.
        eventually(
            lambda: (
                small.metric("vllm:request_success_total", finished_reason="abort")
                or small.metric("vllm:generation_tokens_total") > 8000
            )
        )
        assert small.metric("nybble:logprob_bytes") <= 1 << 20
        _head, *events, error, done, _ = connection.makefile("rb").read().decode().split("\n\n")
    assert "one request may hold 1048576" in error and done == "data: [DONE]"
    assert all(json.loads(event.removeprefix("data: "))["choices"] for event in events)
    small.wait_until_idle()
    # This one passes the bound too, but what has been read no longer counts.
    body = {"prompt": [1], "logprobs": 0, "max_tokens": 2000, "ignore_eos": True, "stream": True}
    assert '"finish_reason":"length"' in small.request(TEXT, body)[1]


def test_all_requests_together_have_a_bound(start_server):
    small = start_server(
        TOY, "--max-num-seqs", "1", "--max-num-batched-tokens", "1", "--max-logprobs-bytes", "8M"
    )
    body = {**ENDLESS, "prompt": [1] * 70, "prompt_logprobs": 20}
    with small.post_without_reading(TEXT, body), small.post_without_reading(TEXT, body):
        eventually(lambda: small.metric("nybble:logprob_bytes") == 2 * 128 * 70 * TOKEN_BYTES)
        status, reply, headers = small.request(TEXT, body)
        assert (status, headers["Retry-After"]) == (503, "1")
        assert "--max-logprobs-bytes" in reply["error"]["message"]
    small.wait_until_idle()


def test_a_failed_allocation_is_an_error_that_the_client_gets(start_server):
    tight = start_server(TOY, "--max-model-len", "256")
    skip_under_a_sanitizer(tight)
    assert tight.complete([1], max_tokens=1).choices
    limit = tight.memory("VmSize") + (16 << 20)
    resource.prlimit(tight.process.pid, resource.RLIMIT_AS, (limit, limit))
    status, reply, _ = tight.request(TEXT, {"prompt": [1], "user": "a" * 31_000_000})
    assert status == 503
    assert "out of memory" in reply["error"]["message"]
    assert tight.complete([1], max_tokens=1).choices


@pytest.mark.parametrize("others", [1, 3])
@pytest.mark.parametrize(
    "limit", [("--max-num-seqs", "8"), ("--max-num-seqs", "128", "--kv-cache-memory-bytes", "8M")]
)
def test_many_choices_do_not_keep_a_short_request_waiting(start_server, toy, limit, others):
    busy = start_server(TOY, *limit)
    with contextlib.ExitStack() as stack:
        for count in range(1, others + 1):
            stack.enter_context(busy.post_without_reading(TEXT, ENDLESS))
            eventually(
                lambda least=128 * count - 64: busy.metric("vllm:num_requests_waiting") >= least
            )
        text = busy.complete([5, 6], max_tokens=4).choices[0].text
        assert busy.metric("vllm:request_generation_tokens_count") == 1  # None of theirs has ended.
    assert text == toy.complete([5, 6], max_tokens=4).choices[0].text
    busy.wait_until_idle()


def test_a_choice_that_gives_way_goes_on_with_the_same_tokens(start_server, toy):
    fields = {"n": 2, "seed": 1, "temperature": 1, "max_tokens": 600, "extra": {"ignore_eos": True}}
    narrow = start_server(TOY, "--max-num-seqs", "2")
    expected = [choice.text for choice in toy.complete([1], **fields).choices]
    for _ in range(20):  # On a busy machine, the choices may end before the newcomer arrives.
        texts = ["", ""]
        for count, chunk in enumerate(narrow.complete([1], stream=True, **fields)):
            texts[chunk.choices[0].index] += chunk.choices[0].text
            if count == 2:
                narrow.complete([2], max_tokens=1)
        assert texts == expected
        if narrow.metric("vllm:num_preemptions_total") > 0:
            break
    assert narrow.metric("vllm:num_preemptions_total") == 1


@pytest.fixture(scope="module")
def single():
    flags = ("--max-num-seqs", "1", "--max-num-batched-tokens", "1")
    with running_server(TOY, *flags, "--sse-keep-alive-interval", "0.01") as started:
        yield started


@contextlib.contextmanager
def kept_waiting(server):
    with server.post_without_reading(TEXT, {**ENDLESS, "n": 1}):
        eventually(lambda: server.metric("vllm:num_requests_running") == 1)
        yield


STREAMS = {
    TEXT: {"prompt": [1], "max_tokens": 3},
    CHAT: {"messages": HELLO, "max_tokens": 3},
    "/v1/messages": {"messages": HELLO, "max_tokens": 3},
    "/v1/responses": {"input": HELLO, "max_output_tokens": 3},
}


@pytest.mark.parametrize("path", STREAMS)
def test_a_stream_that_waits_is_kept_alive(single, path):
    with (
        kept_waiting(single),
        single.post_without_reading(path, {**STREAMS[path], "stream": True}) as connection,
    ):
        signs = (b": keep-alive\n", b"event: ping\n", b"event: response.in_progress\n")
        lines = (line for line in connection.makefile("rb") if line in signs)
        assert len([next(lines) for _ in range(3)]) == 3
        assert single.metric("vllm:num_requests_waiting") == 1
    single.wait_until_idle()


def test_the_official_clients_read_such_streams(single, toy):
    fields = {"model": "sample", "extra_body": {"temperature": 0}}
    chat = {"messages": HELLO, "max_tokens": 5, **fields}
    with contextlib.ExitStack() as streams:
        with kept_waiting(single):
            chunks = streams.enter_context(single.client.chat.completions.stream(**chat))
            response = single.client.responses.stream(input=HELLO, max_output_tokens=5, **fields)
            events = streams.enter_context(response)
            message = streams.enter_context(single.anthropic().messages.stream(**chat))
            # This one began last, so the others have been kept alive by now.
            with single.post_without_reading(TEXT, {**STREAMS[TEXT], "stream": True}) as connection:
                assert b": keep-alive\n" in connection.makefile("rb")
        texts = ["".join(event.delta for event in chunks if event.type == "content.delta")]
        texts.append(
            "".join(event.delta for event in events if event.type == "response.output_text.delta")
        )
        texts.append(message.get_final_text())
    assert texts == [toy.chat(HELLO, max_tokens=5).choices[0].message.content] * 3
