"""/v1/messages through the `anthropic` client, whose types check every event."""

import anthropic
import jsonschema
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from tool_use import WEATHER, WRITE, WRITTEN, qwen_call, saying, user

EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)
TOOLS = [{"name": "weather", "input_schema": WEATHER}, {"name": "write", "input_schema": WRITE}]


def request(messages, extra=(), **fields):
    fields = {"tools": TOOLS, "max_tokens": 400, **fields}
    extra = {"temperature": 0, **dict(extra)}
    return {"model": "sample", "messages": messages, "extra_body": extra, **fields}


def streamed(client, fields):
    with client.messages.stream(**fields) as stream:
        return stream.get_final_message()


def answered(message):
    """The two turns that follow a request which ended in a call."""
    result = {"type": "tool_result", "tool_use_id": message.content[-1].id, "content": "Done"}
    return [{"role": "assistant", "content": message.content}, user([result])]


def test_a_streamed_conversation_with_tools(server):
    client = server.anthropic()
    messages = [user("Note this down.")]
    fields = request(messages, saying("On it.\n\n" + qwen_call("write", WRITTEN)))
    first = streamed(client, fields)
    whole = Message.model_validate(client.messages.create(**fields).to_dict())
    for message in (first, whole):
        thinking, text, call = message.content
        assert thinking.signature
        assert thinking.thinking == first.content[0].thinking != ""
        assert (text.text, call.name, call.input) == ("On it.", "write", WRITTEN)
        assert message.stop_reason == "tool_use"
    events = [
        EVENT.validate_python(e.to_dict()) for e in client.messages.create(stream=True, **fields)
    ]
    assert [event.type for event in events if event.type != "content_block_delta"] == [
        "message_start",
        *["content_block_start", "content_block_stop"] * 3,
        "message_delta",
        "message_stop",
    ]

    messages += answered(first)
    thinking = {"type": "enabled", "budget_tokens": 4}
    named = {"type": "tool", "name": "weather"}
    second = streamed(client, request(messages, thinking=thinking, tool_choice=named))
    jsonschema.validate(second.content[-1].input, WEATHER)
    assert second.stop_reason == "tool_use"
    count = client.messages.count_tokens(model="sample", messages=messages, tools=TOOLS)
    assert second.usage.cache_read_input_tokens > 0
    assert second.usage.input_tokens + second.usage.cache_read_input_tokens == count.input_tokens

    messages += answered(second)
    last = streamed(client, request(messages, saying("Dry."), thinking={"type": "disabled"}))
    assert ([block.text for block in last.content], last.stop_reason) == (["Dry."], "end_turn")


def test_a_reply_says_why_it_ended(server):
    client = server.anthropic()
    stopped = streamed(client, request([user("Go.")], saying("a, b"), stop_sequences=[","]))
    assert (stopped.content[-1].text, stopped.stop_sequence) == ("a", ",")
    assert stopped.stop_reason == "stop_sequence"
    fields = request([user("Go.")], saying(qwen_call("write", {"text": "a " * 200})), max_tokens=60)
    cut = client.messages.create(**fields)
    assert cut.stop_reason == streamed(client, fields).stop_reason == "max_tokens"
    assert cut.content[-1].input["invalid_json"].startswith('{"text": "a a')


def test_max_tokens_may_exceed_the_context(server):
    fields = request([user("Go.")], saying("Yes"), max_tokens=32_000, betas=["a-beta"])
    assert server.anthropic().beta.messages.create(**fields).content[-1].text == "Yes"


def test_no_tokens_may_be_asked_for_to_warm_the_cache(server):
    client = server.anthropic()
    messages = [user("Warm this up. " * 40)]
    warmed = client.messages.create(**request(messages, max_tokens=0))
    assert (warmed.content, warmed.stop_reason, warmed.usage.output_tokens) == ([], "max_tokens", 0)
    assert streamed(client, request(messages, max_tokens=0)).usage.cache_read_input_tokens > 0


CLEARING = {"edits": [{"type": "clear_tool_uses_20250919"}]}


@pytest.mark.parametrize(
    ("fields", "kind", "message"),
    [
        ({"messages": [user("a " * 3000)]}, "invalid_request", "prompt is too long: "),
        ({"max_tokens": None}, "invalid_request", "max_tokens is required"),
        ({"tools": [{"name": "f"}]}, "invalid_request", "tools[0].input_schema is required"),
        ({"tool_choice": {"type": "tool", "name": "g"}}, "invalid_request", "not among the tools"),
        ({"tools": [{"type": "bash_20250124"}]}, "invalid_request", 'not "bash_20250124"'),
        ({"messages": [user("a " * 3_000_000)]}, "invalid_request", "prompt is too long: "),
        ({"thinking": {"type": "often"}}, "invalid_request", "thinking.type must be"),
        ({"extra_body": {"bad_words": ["a"]}}, "invalid_request", "bad_words"),
        ({"extra_body": {"compaction": {"type": "summarize"}}}, "invalid_request", "compaction"),
        ({"extra_body": {"thread": {"previous_message_id": "1"}}}, "invalid_request", "thread"),
        ({"extra_body": {"context_management": CLEARING}}, "invalid_request", "clear_tool_uses"),
        ({"model": "other"}, "not_found", '"other" does not exist'),
    ],
)
def test_errors_have_this_apis_shape(server, fields, kind, message):
    with pytest.raises(anthropic.APIStatusError) as caught:
        server.anthropic().messages.create(**{**request([user("Go.")]), **fields})
    assert caught.value.body["type"] == "error"
    assert caught.value.body["error"]["type"] == f"{kind}_error"
    assert message in caught.value.body["error"]["message"]


def test_the_clients_key_is_checked(start_server, sample):
    server = start_server(sample, "--max-model-len", "256", "--api-key", "secret")
    fields = {"model": "sample", "messages": [user("Go.")]}
    assert server.anthropic("secret").messages.count_tokens(**fields).input_tokens > 0
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        server.anthropic("wrong").messages.count_tokens(**fields)
