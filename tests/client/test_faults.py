"""Bad requests, vanishing clients and overload."""

import pytest
from harness import CHAT, TEXT, eventually, failure
from tool_use import chat_tool as tool

USER = {"role": "user", "content": "Hello"}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
BAD_CALL = {"function": {"name": "f", "arguments": 4}}
# Far more work than a test waits for, unless it is cancelled.
ENDLESS = {"prompt": [1], "n": 64, "max_tokens": 65_000, "ignore_eos": True}


def chat(**fields):
    return CHAT, {"messages": [USER], **fields}


def text(**fields):
    return TEXT, {"prompt": "Hello", **fields}


BAD_REQUESTS = [
    ((TEXT, b""), 400, "not valid JSON"),
    ((TEXT, b'{"prompt": "a",'), 400, "not valid JSON"),
    ((TEXT, b'{"prompt": "\xff"}'), 400, "UTF-8"),
    ((TEXT, b'{"prompt": "a", "temperature": NaN}'), 400, "not valid JSON"),
    ((TEXT, b'{"prompt": "a", "temperature": 1e999}'), 400, "overflow"),
    ((TEXT, b"[1]"), 400, "must be a JSON object"),
    ((TEXT, b"[" * 100_000), 400, "nesting"),
    ((TEXT, b" " * (33 << 20)), 413, "limit of 33554432 bytes"),
    ((TEXT, {}), 400, "prompt is required"),
    ((TEXT, None), 405, "takes POST"),
    (("/v1/nothing", {}), 404, "/v1/nothing"),
    (text(model="other"), 404, '"other" does not exist'),
    (text(prompt=""), 400, "prompt is empty"),
    (text(prompt=7), 400, "prompt must be"),
    (text(prompt=[1, -1]), 400, "prompt[1] must be a token id"),
    (text(prompt=[[1], [1024]]), 400, "prompt[1][0] must be a token id"),
    (text(prompt=[[1]] * 9, n=128), 400, "1152 choices"),
    (text(prompt=[1] * 2048, max_tokens=1), 400, "prompt contains at least 2048 input tokens"),
    (text(max_tokens=2048), 400, "requested 2048 output tokens"),
    (text(max_tokens=-1), 400, "max_tokens"),
    (text(max_tokens=2**40), 400, "max_tokens"),
    (text(max_tokens=2, min_tokens=3), 400, "min_tokens"),
    (text(temperature="hot"), 400, 'temperature must be a number from 0 to 100, not "hot"'),
    (text(top_p=0), 400, "top_p"),
    (text(n=0), 400, "n must be"),
    (text(logprobs=21), 400, "logprobs"),
    (text(logit_bias={"1024": 1}), 400, "logit_bias"),
    (text(stop=[""]), 400, "stop: a string"),
    (text(stream="yes"), 400, "stream must be true or false"),
    (text(stream_options={"include_usage": True}), 400, "stream_options"),
    (text(stream=True, prompt_logprobs=1), 400, "prompt_logprobs"),
    (text(suffix="end"), 400, "suffix is not supported"),
    (chat(messages=[]), 400, "at least one message"),
    (chat(messages=["Hello"]), 400, "messages[0] must be an object"),
    (chat(messages=[{"role": "king"}]), 400, "messages[0].role"),
    (chat(messages=[{"role": "user", "content": 4}]), 400, "messages[0].content"),
    (chat(messages=[{"role": "assistant", "tool_calls": [BAD_CALL]}]), 400, "function.arguments"),
    (chat(tools=[{"type": "function"}]), 400, "tools[0].function.name"),
    (chat(tool_choice="required"), 400, "tool_choice"),
    (chat(tool_choice={"type": "function", "function": {"name": "f"}}), 400, "tool_choice"),
    (chat(tool_choice="any"), 400, "tool_choice must be"),
    (chat(tools=[tool("a>b", {})], tool_choice="required"), 400, "function.name must be"),
    (chat(tools=[tool("f", {"type": "nail"})], tool_choice="required"), 400, "tools cannot be"),
    (chat(response_format={"type": "yaml"}), 400, "response_format.type"),
    (chat(response_format={"type": "json_schema"}), 400, "json_schema.schema is required"),
    (chat(structured_outputs={"regex": "(a"}), 400, "structured_outputs cannot be enforced"),
    (chat(structured_outputs={"grammar": "a ::= b"}), 400, "cannot be enforced"),
    (chat(structured_outputs={"regex": "a" * (2 << 20)}), 400, "the limit is 1048576"),
    (chat(structured_outputs={"json": '{"items":' * 99}), 400, "64 levels"),
    (chat(structured_outputs={"regex": "a", "choice": ["a"]}), 400, "only one"),
    (chat(structured_outputs={"choice": []}), 400, "at least one string"),
    (chat(guided_regex="a"), 400, "use structured_outputs.regex"),
    (chat(thinking_token_budget=-2), 400, "thinking_token_budget"),
    (text(cache_salt="a" * 1025), 400, "cache_salt"),
    (text(prompt=[IMAGE]), 400, "prompt[0]"),
    (chat(chat_template="{{ 1 }}"), 400, "chat_template"),
    (chat(chat_template_kwargs={"chat_template": "{{ 1 }}"}), 400, "chat_template"),
    (chat(top_logprobs=2), 400, "top_logprobs"),
    (chat(continue_final_message=True, add_generation_prompt=True), 400, "cannot both"),
    (("/tokenize", {}), 400, "prompt or messages"),
    (("/detokenize", {"tokens": [5000]}), 400, "tokens[0]"),
]


@pytest.mark.parametrize(
    ("sent", "status", "message"), BAD_REQUESTS, ids=[case[2] for case in BAD_REQUESTS]
)
def test_a_bad_request_is_explained_and_harms_nothing(server, sent, status, message):
    got, reply, _ = server.request(*sent)
    assert got == status
    assert set(reply["error"]) == {"message", "type", "param", "code"}
    assert reply["error"]["code"] == status
    assert message in reply["error"]["message"]
    assert server.complete([1], max_tokens=1).usage.completion_tokens == 1


def test_harmless_fields_are_accepted(server):
    fields = {"response_format": {"type": "text"}, "tool_choice": "none", "tools": [], "stop": None}
    assert server.request(*chat(max_tokens=1, user="u", unknown={"a": 1}, **fields))[0] == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_answers_503_until_its_client_leaves(start_server, sample, stream):
    # One choice runs and the others wait, so both kinds must be cancelled.
    small = start_server(sample, "--max-num-seqs", "1", "--max-num-queued-reqs", "64")

    def refusal_beside_endless_work():  # None when the probe wins the race
        with small.post_without_reading(TEXT, {**ENDLESS, "stream": stream}):
            status, _, headers = small.request(*text(max_tokens=1))
            assert small.request("/health")[0] == 200
            return headers if status == 503 else None

    assert eventually(refusal_beside_endless_work)["Retry-After"] == "1"
    eventually(lambda: small.request(*text(n=64, max_tokens=1))[0] == 200)


def test_a_busy_port_fails_before_the_model_loads(server, tmp_path):
    message = failure("serve", tmp_path, "--port", str(server.port), status=1)
    assert f"port {server.port}: Address already in use" in message
