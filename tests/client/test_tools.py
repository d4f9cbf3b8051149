"""Reasoning and tool calls in chat completions, through the `openai` client."""

import jsonschema
import pytest
from prompts import chat_prompt, result
from replies import calls_of, joined
from tool_use import THINK_BRIEFLY, WEATHER, WRITE, WRITTEN, chat_tool, qwen_call, saying, user

TOOLS = [chat_tool("weather", WEATHER), chat_tool("write", WRITE)]
TWO_CALLS = "On it.\n\n" + qwen_call("write", WRITTEN) + "\n" + qwen_call("weather", {"city": "7"})


def ask(server, extra, messages=None, **fields):
    fields = {"tools": TOOLS, "max_tokens": 400, **fields}
    return server.chat(messages or [user("Go.")], extra, **fields)


def test_a_streamed_conversation_with_tools(server):
    messages = [user("Note this down.")]
    chunks = list(ask(server, saying(TWO_CALLS), messages, stream=True))
    first = joined(chunks).choices[0]
    whole = ask(server, saying(TWO_CALLS), messages).choices[0]
    for choice in (first, whole):
        assert calls_of(choice) == [("write", WRITTEN), ("weather", {"city": "7"})]
        assert (choice.message.content, choice.finish_reason) == ("On it.", "tool_calls")
        assert len({call.id for call in choice.message.tool_calls}) == 2
    assert first.message.reasoning == whole.message.reasoning_content != ""
    assert sum(bool(chunk.choices[0].delta.tool_calls) for chunk in chunks) > 15

    messages.append(first.message.to_dict())
    messages += [result(call.id, "Done") for call in first.message.tool_calls]
    last = joined(ask(server, saying("Noted."), messages, stream=True)).choices[0]
    assert (last.message.content, last.finish_reason, calls_of(last)) == ("Noted.", "stop", [])
    # The model sees its turn again as it wrote it.
    prompt = chat_prompt(server, messages)
    assert f"{first.message.reasoning.strip()}\n</think>\n\n{TWO_CALLS}<|im_end|>" in prompt


def test_the_budget_ends_the_reasoning_which_can_be_left_out(server, tokenizer):
    reply = ask(server, {**saying("Yes"), "return_token_ids": True})
    tokens = reply.choices[0].token_ids
    assert tokens.index(tokenizer.token_to_id("</think>")) == 6
    assert reply.usage.completion_tokens_details.reasoning_tokens == 7
    assert reply.choices[0].message.reasoning == tokenizer.decode(tokens[:6]).strip("\n")
    for fields in ({"include_reasoning": False}, {"reasoning_effort": "none"}):
        message = ask(server, {**saying("Yes"), **fields}).choices[0].message
        assert (message.reasoning, message.content) == (None, "Yes")


def test_a_request_can_allow_one_call_or_none(server):
    one = ask(server, saying(TWO_CALLS), parallel_tool_calls=False).choices[0]
    assert calls_of(one) == [("write", WRITTEN)]
    none = ask(server, saying(TWO_CALLS), tool_choice="none").choices[0]
    assert (none.message.content, none.finish_reason, calls_of(none)) == (TWO_CALLS, "stop", [])


def test_a_call_that_is_cut_off_says_so_and_can_be_sent_back(server):
    text = qwen_call("write", {"text": "one two " * 100})
    stopped = ask(server, saying(text), stop=" two").choices[0]
    assert stopped.finish_reason == "stop"
    assert stopped.message.tool_calls[0].function.arguments == '{"text": "one'
    cut = ask(server, saying(text), max_tokens=80).choices[0]
    assert cut.finish_reason == "length"
    (call,) = cut.message.tool_calls
    assert call.function.arguments.startswith('{"text": "one two')
    messages = [user("Go."), cut.message, result(call.id, "Invalid JSON")]
    assert ask(server, saying("Oh."), messages).choices[0].message.content


@pytest.mark.parametrize(
    ("model", "flags", "parsers"),
    [
        ("sample", [], "qwen3 for reasoning, qwen3_coder for"),
        ("sample", ["--tool-call-parser", "hermes"], "qwen3 for reasoning, hermes for"),
        ("Qwen--Qwen3.6-27B", [], "qwen3 for reasoning, qwen3_coder for"),
        ("Qwen--Qwen3-8B", [], "qwen3 for reasoning, hermes for"),
        (
            "meta-llama--Llama-3.1-8B-Instruct",
            [],
            "none for reasoning, llama3_json for",
        ),
        (
            "Qwen--Qwen3-8B",
            ["--tool-call-parser", "none"],
            "qwen3 for reasoning, none for",
        ),
    ],
)
def test_demanded_calls_follow_their_schemas(
    start_server, sample, template_of, model, flags, parsers
):
    flags = ["--chat-template", template_of(model), *flags]
    server = start_server(sample, "--max-model-len", "2K", *flags)
    assert parsers in server.log()
    schemas = {"weather": WEATHER, "now": {"type": "object", "additionalProperties": False}}
    tools = [chat_tool("weather", WEATHER), {"type": "function", "function": {"name": "now"}}]
    extra = THINK_BRIEFLY if parsers.startswith("qwen3") else None
    fields = {"tools": tools, "temperature": 2, "seed": 1, "n": 6, "parallel_tool_calls": False}
    for choice in ask(server, extra, tool_choice="required", **fields).choices:
        ((name, arguments),) = calls_of(choice)
        jsonschema.validate(arguments, schemas[name])
        assert (choice.message.content, choice.finish_reason) == (None, "tool_calls")
    for wanted, schema in schemas.items():
        named = {"type": "function", "function": {"name": wanted}}
        for choice in ask(server, extra, tool_choice=named, **fields).choices:
            ((name, arguments),) = calls_of(choice)
            jsonschema.validate(arguments, schema)
            assert (name, choice.finish_reason) == (wanted, "stop")


def test_a_strict_tool_is_held_to_its_schema_when_the_model_chooses_to_call(server, tokenizer):
    eager = {tokenizer.token_to_id("<tool_call>"): 100}
    tools = [chat_tool("weather", WEATHER, strict=True)]
    reply = ask(
        server, THINK_BRIEFLY, tools=tools, logit_bias=eager, parallel_tool_calls=False, seed=1
    )
    ((_, arguments),) = calls_of(reply.choices[0])
    jsonschema.validate(arguments, WEATHER)


@pytest.mark.parametrize("user_speaks", [False, True], ids=["tool loop", "user in every turn"])
def test_twenty_turns_come_from_the_cache(start_server, sample, user_speaks):
    server = start_server(sample, "--max-model-len", "8K")
    messages = [{"role": "system", "content": "You plan trips."}, user("Where is it dry?")]
    forced = {"tool_choice": {"type": "function", "function": {"name": "weather"}}}
    usages = []
    for turn in range(20):
        reply = ask(server, {"thinking_token_budget": 24}, messages, **forced)
        usages.append(reply.usage)
        message = reply.choices[0].message
        report = " ".join(f"Hour {hour}: {turn * hour % 7} mm." for hour in range(8))
        messages += [message, result(message.tool_calls[0].id, report)]
        messages += [user("And then?")] if user_speaks else []
    cached = sum(usage.prompt_tokens_details.cached_tokens for usage in usages[1:])
    total = sum(usage.prompt_tokens for usage in usages[1:])
    print(f"{cached} of {total} prompt tokens were cached: {cached / total:.1%}")
    assert usages[0].prompt_tokens_details.cached_tokens == 0
    assert cached >= 0.9 * total


def test_only_the_same_salt_shares_a_prefix(server):
    def cached(salt):
        chat = ask(server, {"cache_salt": salt}, max_tokens=1, n=2).usage
        text = server.complete(list(range(300)), {"cache_salt": salt}, max_tokens=1).usage
        assert chat.prompt_tokens_details.cached_tokens < chat.prompt_tokens
        return [usage.prompt_tokens_details.cached_tokens > 0 for usage in (chat, text)]

    assert [cached(salt) for salt in "aab"] == [[False, False], [True, True], [False, False]]
