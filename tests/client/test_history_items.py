"""Every item and block that the SDKs' types allow in a history is served."""

import base64
import collections.abc
import json
import typing

import pytest
import typing_extensions
from anthropic.types.beta import BetaContentBlockParam, BetaToolResultBlockParam
from harness import running_server
from openai.types.chat import ChatCompletionMessageParam
from openai.types.responses import ResponseInputItemParam
from prompts import (
    assistant,
    calling,
    chat_prompt,
    in_order,
    message_prompt,
    response_prompt,
    result,
    system,
)
from scripted_model import ScriptedModel
from tool_use import WRITE, user


@pytest.fixture(scope="module", params=["sample", "Qwen--Qwen3.6-27B"])
def server(request, template_of, tmp_path_factory):
    """The template on a model that is quick to run."""
    template = template_of(request.param)
    model = ScriptedModel(tmp_path_factory.mktemp("model"), [], template, corpus=template)
    with running_server(model.folder, "--max-model-len", "16K") as started:
        yield started


def examples(kind, full, depth=0):
    """Values of a type, among which each branch of each union occurs.

    With `full`, they have their optional fields too.
    """
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if isinstance(kind, typing_extensions.TypeAliasType):
        return examples(kind.__value__, full, depth)
    if origin in (typing_extensions.Required, typing.Annotated):
        return examples(arguments[0], full, depth)
    if origin is typing.Literal:
        return list(arguments)
    if origin is typing.Union:
        return [value for branch in arguments for value in examples(branch, full, depth)]
    if origin is dict or kind is object:
        return [{}]
    if origin is not None and issubclass(origin, collections.abc.Iterable):
        return [[value] for value in examples(arguments[0], full, depth)]
    if typing_extensions.is_typeddict(kind):
        hints = typing_extensions.get_type_hints(kind, include_extras=True)
        fields = {
            name: examples(hint, full, depth + 1) or [None]
            for name, hint in hints.items()
            if typing.get_origin(hint) is typing_extensions.Required or (full and depth < 2)
        }
        count = max(map(len, fields.values()), default=1)
        return [{name: v[i % len(v)] for name, v in fields.items()} for i in range(count)]
    return {str: ["text"], int: [1], float: [1.5], bool: [True]}.get(kind, [])


def all_examples(kind):
    values = examples(kind, full=False) + examples(kind, full=True)
    return list({json.dumps(value): value for value in values}.values())


def refused(server, path, bodies):
    """The errors, but for those that name a tool which the client would run and no model knows."""
    replies = [(body, *server.request(path, body)[:2]) for body in bodies]
    errors = [(body, reply["error"]["message"]) for body, status, reply in replies if status != 200]
    assert len(errors) < len(replies) / 4
    return [(body, error) for body, error in errors if "knows no built-in tool" not in error]


def test_every_message_of_a_chat(server):
    messages = all_examples(ChatCompletionMessageParam)
    assert len(messages) > 15
    bodies = [{"messages": [user("Go."), message]} for message in messages]
    assert refused(server, "/tokenize", bodies) == []


def test_every_item_of_a_response(server):
    items = all_examples(ResponseInputItemParam)
    assert len({item.get("type") for item in items}) > 30
    for item in items:
        if item.get("type") == "configuration_update":  # These are settings, and not history.
            item.pop("text", None)
    bodies = [
        {"input": [user("Go."), item, user("And?")], "max_output_tokens": 1} for item in items
    ]
    assert refused(server, "/v1/responses", bodies) == []


def test_every_block_of_a_message(server):
    blocks = all_examples(BetaContentBlockParam) + all_examples(BetaToolResultBlockParam)
    assert len({block["type"] for block in blocks}) > 20
    bodies = [
        {"messages": [user("Go."), {"role": role, "content": [block]}]}
        for block in blocks
        for role in ("user", "assistant")
    ]
    assert refused(server, "/v1/messages/count_tokens", bodies) == []


PNG = "iVBORw0KGgo" * 50
NOTE = "[image left out: this model reads only text]"
USE = {"type": "tool_use", "id": "1", "name": "read", "input": {}}
CALL = {"type": "function_call", "call_id": "1", "name": "read", "arguments": "{}"}


def after_use(*blocks, **fields):
    content = [{"type": "tool_result", "tool_use_id": "1", "content": list(blocks), **fields}]
    return [user("Go."), assistant([USE]), user(content)]


def test_an_image_becomes_a_note_and_is_logged(server):
    url = f"data:image/png;base64,{PNG}"
    block = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}}
    output = [{"type": "input_image", "image_url": url}]
    answer = {"type": "function_call_output", "call_id": "1", "output": output}
    part = {"type": "image_url", "image_url": {"url": url}}
    for prompt in (
        message_prompt(server, after_use(block)),
        response_prompt(server, [user("Go."), CALL, answer]),
        chat_prompt(server, [user("Go."), calling("1"), result("1", [part])]),
    ):
        assert f"<tool_response>\n{NOTE}\n</tool_response>" in prompt
    for path in (
        "messages[2].content[0].content[0]",
        "input[2].output[0]",
        "messages[2].content[0]",
    ):
        assert f"image at {path}\n" in server.log()


def test_documents_are_text_where_they_hold_text(server):
    plain = {"type": "document", "title": "T1", "source": {"type": "text", "data": "Plain."}}
    nested = {"type": "document", "source": {"type": "content", "content": "Nested."}}
    found = {"type": "search_result", "source": "a.html", "title": "T2", "content": ["Found."]}
    pdf = {"type": "document", "source": {"type": "base64", "data": PNG}}
    prompt = message_prompt(server, after_use(plain, nested, found, pdf))
    in_order(prompt, "T1", "Plain.", "Nested.", "T2", "a.html", "Found.", "[document left out")
    assert PNG not in prompt
    data = "data:text/plain;base64," + base64.b64encode("Café.".encode()).decode()
    file = {"type": "input_file", "filename": "menu.txt", "file_data": data}
    in_order(response_prompt(server, [user([file])]), "menu.txt", "Café.")


def test_a_failed_result_says_so(server):
    in_order(message_prompt(server, after_use("No file.", is_error=True)), "an error", "No file.")


def test_other_servers_spellings_of_a_turn_mean_the_same(server):
    expected = chat_prompt(server, [user("Go."), assistant("Yes.", reasoning="R")])
    parts = [{"type": "thinking", "thinking": "R"}, {"type": "text", "text": "Yes."}]
    assert chat_prompt(server, [user("Go."), assistant(parts)]) == expected
    refusal = assistant(None, refusal="Yes.", reasoning="R")
    assert chat_prompt(server, [user("Go."), refusal]) == expected

    modern = calling("ls")
    old = [assistant("", function_call=modern["tool_calls"][0]["function"])]
    old.append({"role": "function", "name": "sh", "content": "a.txt"})
    assert chat_prompt(server, old) == chat_prompt(server, [modern, result("ls", "a.txt")])

    content = [
        {"type": "input_text", "text": "Go"},
        {"type": "encrypted_content", "encrypted_content": "."},
    ]
    item = {"type": "agent_message", "author": "a", "recipient": "b", "content": content}
    assert response_prompt(server, [item]) == response_prompt(server, "Go.")


def test_what_a_vendors_server_ran_is_shown_without_its_opaque_data(server):
    items = [
        user("Go."),
        {"type": "web_search_call", "id": "ws", "action": {"type": "search", "query": "rivers"}},
        {"type": "image_generation_call", "id": "ig", "result": PNG},
        {"type": "mcp_call", "id": "m", "name": "f", "arguments": "{}", "output": "Nile"},
        {"type": "shell_call", "call_id": "s", "action": {"commands": ["pwd"]}},
        {"type": "shell_call_output", "call_id": "s", "output": [{"stdout": "/home"}]},
        {"type": "compaction", "encrypted_content": PNG},
        {"type": "item_reference", "id": "msg_1"},
    ]
    prompt = response_prompt(server, items)
    in_order(prompt, "rivers", "Nile", "<function=shell>", "pwd", "<tool_response>", "/home")
    in_order(prompt, "[compaction left out", "[an earlier item left out")
    assert PNG not in prompt
    assert "web_search_call at input[1]" in server.log()


READ = {"name": "read", "input_schema": WRITE}
DEFERRED = {
    "name": "fetch",
    "description": "Fetches.",
    "input_schema": WRITE,
    "defer_loading": True,
}


def test_loading_a_deferred_tool_keeps_the_prefix(server):
    before = message_prompt(server, [user("Go.")], tools=[READ])
    reference = {"type": "tool_reference", "tool_name": "fetch"}
    after = message_prompt(server, after_use(reference), tools=[READ, DEFERRED])
    assert after.startswith(before)
    in_order(after, "<tool_response>", '"name":"fetch"', "Fetches.", '"line":{"type":"integer"}')

    tools = [{"function": {"name": "read"}}, {"function": DEFERRED}]
    messages = [
        user("Go."),
        calling("1"),
        result("1", [{"type": "tool_reference", "name": "fetch"}]),
    ]
    in_order(chat_prompt(server, messages, tools=tools), "<tool_response>", "Fetches.")


def test_deferred_tools_are_listed_when_only_a_hosted_search_could_find_them(server):
    search = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
    assert "Fetches." in message_prompt(server, [user("Go.")], tools=[READ, search, DEFERRED])
    tools = [
        {"type": "tool_search"},
        {"type": "function", **READ},
        {"type": "function", **DEFERRED},
    ]
    assert "Fetches." in response_prompt(server, "Go.", tools=tools)


def test_references_cannot_expand_without_end(server):
    tools = [READ, DEFERRED | {"description": "a" * 2**20}]
    messages = after_use(*[{"type": "tool_reference", "tool_name": "fetch"}] * 5000)
    body = {"messages": messages, "tools": tools}
    assert "expand to more than" in server.refusal("/v1/messages/count_tokens", body)


def test_a_history_adds_and_removes_tools(server):
    start = [user("Go."), assistant("Yes.")]
    addition = {
        "type": "tool_addition",
        "tool": {"type": "tool_definition", "definition": DEFERRED},
    }
    added = [*start, system([addition])]
    in_order(message_prompt(server, added, tools=[READ]), '"read"', "Yes.", "Fetches.")
    removals = [
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": name}}
        for name in ("read", "fetch")
    ]
    assert message_prompt(server, [*added, system(removals), user("So?")], tools=[READ]) == (
        message_prompt(server, [*start, user("So?")])
    )

    tool = {"type": "function", "name": "fetch", "description": "Fetches.", "parameters": WRITE}
    item = {"type": "additional_tools", "role": "developer", "tools": [tool]}
    expected = response_prompt(server, "Go.", tools=[tool])
    assert response_prompt(server, [item, user("Go.")]) == expected
    update = {"type": "configuration_update", "reasoning": {"effort": "none"}}
    update["tools"] = {"remove": [{"type": "function", "name": "fetch"}]}
    expected = response_prompt(server, "Go.", reasoning={"effort": "none"})
    assert response_prompt(server, [user("Go."), update], tools=[tool]) == expected


def test_anthropics_hosted_tools_are_left_out_and_logged(server):
    search = {"type": "web_search_20250305", "name": "web_search"}
    servers = [{"type": "url", "name": "a", "url": "https://example.com"}]
    prompt = message_prompt(server, [user("Go.")], tools=[search, READ], mcp_servers=servers)
    assert prompt == message_prompt(server, [user("Go.")], tools=[READ])
    in_order(server.log(), "mcp_servers[0]", "web_search_20250305 at tools[0]")
    assert "not available" in message_prompt(server, [user("Go.")], tools=[search])


def test_the_request_says_how_much_reasoning_stays(server):
    def turn(mark):
        return [assistant([{"type": "thinking", "thinking": mark}, "Yes."]), user("And?")]

    def kept(keep):
        edits = {"edits": [{"type": "clear_thinking_20251015", "keep": keep}]} if keep else None
        messages = [user("Go."), *turn("R1"), *turn("R2")]
        prompt = message_prompt(server, messages, context_management=edits)
        return [mark for mark in ("R1", "R2") if mark in prompt]

    assert kept(None) == []
    assert kept("all") == kept({"type": "all"}) == ["R1", "R2"]
    assert kept({"type": "thinking_turns", "value": 1}) == ["R2"]
    reasoning = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "R1"}]}
    items = [user("Go."), reasoning, assistant("Yes."), user("And?")]
    assert "R1" not in response_prompt(server, items)
    assert "R1" in response_prompt(server, items, reasoning={"context": "all_turns"})
    carried = {"include": ["reasoning.encrypted_content"]}
    assert "R1" in response_prompt(server, items, **carried)
    assert "R1" not in response_prompt(
        server, items, reasoning={"context": "current_turn"}, **carried
    )


def test_a_summary_stands_for_the_turns_before_it(server):
    summary = {"type": "compaction", "content": "We met."}
    messages = [user("Old."), assistant([summary, "Yes."]), user("And?")]
    prompt = message_prompt(server, messages, system="Be brief.")
    in_order(prompt, "Be brief.", "We met.", "Yes.", "And?")
    assert "Old." not in prompt


def test_a_system_message_can_end_with_its_turn(server):
    messages = [user("Go."), {**system("Hush."), "clear_at": "next_user_message"}]
    assert "Hush." in message_prompt(server, messages)
    assert "Hush." not in message_prompt(server, [*messages, assistant("Yes."), user("And?")])


@pytest.mark.parametrize("gap", ["\n", "\r\n\r\n", " "])
def test_only_the_billing_header_is_dropped(server, gap):
    text = f"x-anthropic-billing-header: cc_version=2.1; cch=1a2b;{gap}Be brief."
    expected = message_prompt(server, [user("Go.")], system="Be brief.")
    for given in (text, [{"type": "text", "text": text}]):
        assert message_prompt(server, [user("Go.")], system=given) == expected
    assert server.post("/v1/messages/count_tokens", {"messages": [user(text)]})["input_tokens"] > 50
