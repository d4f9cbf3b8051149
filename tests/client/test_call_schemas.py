"""Tool calls that are held to their schemas, in Qwen's format and in JSON."""

import json
import random

import pytest
from harness import CHAT, TOY, running_server
from random_schemas import Schemas, is_valid
from scripted_model import CHATML, ScriptedModel, in_pieces
from tool_use import chat_tool, hermes_call, qwen_call, user

TEMPLATE = "{{ tools | tojson }}" + CHATML
STRING = {"type": "string"}
EMAIL = r"^(?!\.)(?!.*\.\.)[a-z.]+@[a-z]+\.[a-z]{2,}$"
SEND = {
    "type": "object",
    "properties": {
        "to": STRING | {"pattern": EMAIL},
        "text": STRING | {"minLength": 2, "maxLength": 40},
        "slug": STRING | {"pattern": "^[A-Za-z0-9_-]{1,255}$"},
        "rows": {"type": "array", "items": {"type": "object"}, "uniqueItems": True},
    },
    "anyOf": [{"required": ["to"]}, {"required": ["text"]}],
    "additionalProperties": False,
}
GREP = {"type": "object", "properties": {"text": STRING, "-i": {"type": "boolean"}}}
GREP["properties"]["file-type"] = STRING
STRICT = [chat_tool("send", SEND, strict=True), chat_tool("grep", GREP)]
LOOSE = [chat_tool("send", SEND), chat_tool("grep", GREP)]

VALID = [
    {"to": "a.b@c.de"},
    {"text": 'x = "</parameter>"', "slug": "a" * 255},
    {"text": '\n"é"\\\t\n', "rows": [{"a": "</parameter>"}, {}]},
]
INVALID = [{}, {"to": "a..b@c.de"}, {"text": "x"}, {"text": "x" * 41}, {"text": "ab", "cc": "x"}]
REPEATED = {"text": "ab", "rows": [{}, {}]}
FREE = [
    {"text": "a", "-i": True, "file-type": "py"},
    {"text": 'x = "</parameter>"; y = "<tool_call>"', "undeclared": "z"},
]
QUOTED = "The tag <tool_call>, or `<tool_call>`:\n```\n<tool_call>\n<function=NAME>\n```"
PYTHON_TRUE = qwen_call("grep", {"-i": "True"})


WRITERS = {"qwen3_coder": qwen_call, "hermes": hermes_call}


@pytest.fixture(scope="module", params=WRITERS)
def setup(request, tmp_path_factory):
    call = WRITERS[request.param]
    scripts = [call("send", arguments) for arguments in [*VALID, *INVALID]]
    scripts.append(in_pieces(call("send", REPEATED)))
    scripts += [call("grep", arguments) for arguments in FREE] + [call("nope", {}), QUOTED]
    scripts += [in_pieces("A stray `.\n\n" + call("send", VALID[0])), PYTHON_TRUE]
    model = ScriptedModel(tmp_path_factory.mktemp("model"), scripts, TEMPLATE)
    flags = ["--max-model-len", "4K", "--tool-call-parser", request.param]
    with running_server(model.folder, *flags) as server:
        yield server, model, call, flags


def calls_made(server, model, script, **fields):
    message = server.chat([user(model.cue(script))], max_tokens=99, **fields).choices[0].message
    return [json.loads(call.function.arguments) for call in message.tool_calls or []]


def can_begin(server, model, script, **fields):
    """Whether the opening tag and the rest of the call, which is one token, may be written."""
    reply = server.chat(
        [user(model.cue(script))], {"return_token_ids": True}, max_tokens=2, **fields
    )
    return reply.choices[0].token_ids == model.token_ids(script)[:2]


@pytest.mark.parametrize("fields", [{"tools": STRICT}, {"tools": LOOSE, "tool_choice": "required"}])
def test_a_call_can_be_made_if_and_only_if_it_is_valid(setup, fields):
    server, model, call, _ = setup
    for arguments in VALID:
        assert is_valid(SEND, json.dumps(arguments))
        assert calls_made(server, model, call("send", arguments), **fields) == [arguments]
    for arguments in INVALID:
        assert not is_valid(SEND, json.dumps(arguments))
        assert not model.can_say(server, call("send", arguments), **fields)


def test_a_strict_tool_leaves_the_others_and_the_text_free(setup):
    server, model, call, _ = setup
    for arguments in FREE:
        assert calls_made(server, model, call("grep", arguments), tools=STRICT) == [arguments]
    assert model.can_say(server, QUOTED, tools=STRICT)
    assert not model.can_say(server, call("nope", {}), tools=STRICT)


def test_a_call_that_breaks_its_schema_never_ends(setup):
    server, model, call, _ = setup
    script = in_pieces(call("send", REPEATED))
    body = {"messages": [user(model.cue(script))], "max_tokens": 99}
    message = server.refusal(CHAT, {**body, "tools": STRICT})
    assert "breaks the schema's uniqueItems at /rows" in message
    tools = [{"name": "send", "input_schema": SEND, "strict": True}]
    events = server.request("/v1/messages", {**body, "tools": tools, "stream": True})[1]
    assert "uniqueItems" in events
    assert "content_block_stop" not in events
    assert calls_made(server, model, script, tools=LOOSE) == [REPEATED]


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_allowed_tools(setup, mode):
    server, model, call, _ = setup
    allowed = {"mode": mode, "tools": [{"type": "function", "function": {"name": "grep"}}]}
    fields = {"tools": LOOSE, "tool_choice": {"type": "allowed_tools", "allowed_tools": allowed}}
    assert model.can_say(server, call("grep", FREE[0]), **fields)
    assert not can_begin(server, model, call("send", VALID[0]), **fields)
    assert model.can_say(server, QUOTED, **fields) == (mode == "auto")
    if mode == "auto":  # The grammar takes this one for a quotation.
        cue = model.cue(in_pieces("A stray `.\n\n" + call("send", VALID[0])))
        assert "allowed tools" in server.refusal(CHAT, {"messages": [user(cue)], **fields})


def test_a_bare_boolean_may_be_pythons(setup):
    server, model, call, _ = setup
    said = model.can_say(server, PYTHON_TRUE, tools=LOOSE, tool_choice="required")
    assert said == (call is qwen_call)


@pytest.mark.parametrize(
    ("level", "allowed"),
    [("auto", [True, True]), ("function", [False, True]), ("parameter", [False, False])],
)
def test_the_strict_level_holds_tools_that_are_not_strict(setup, start_server, level, allowed):
    _, model, call, flags = setup
    server = start_server(model.folder, *flags, "--tool-strict-level", level)
    scripts = [call("nope", {}), call("send", INVALID[1])]
    assert [can_begin(server, model, script, tools=LOOSE) for script in scripts] == allowed


def test_random_calls_in_qwens_format_parse_to_valid_arguments(start_server, tmp_path):
    (template := tmp_path / "template.jinja").write_text("{{ tools | length }}" + CHATML)
    flags = ["--chat-template", template, "--tool-call-parser", "qwen3_coder"]
    server = start_server(TOY, *flags)
    marks = {"\n": 6, "<": 4, "/": 4, '"': 5, "]": 3, "}": 3, ",": 3}
    marks |= dict.fromkeys("parmet>", 1.5)
    tokens = {mark: server.request("/tokenize", {"prompt": mark})[1]["tokens"] for mark in marks}
    body = {"messages": [user("Go.")], "max_tokens": 400, "temperature": 1.5}
    body |= {"logit_bias": {tokens[mark][-1]: bias for mark, bias in marks.items()}}
    body |= {"tool_choice": "required", "parallel_tool_calls": False}
    finished = errors = 0
    for seed in range(150):
        # A bare string needs a bound, since this model would never spell its closing tag.
        schema = {"type": "object", "properties": {}, "required": ["a", "b"]}
        for name in "ab":
            part = Schemas(random.Random(f"{seed}{name}")).schema(2)
            schema["properties"][name] = {"allOf": [part, {"maxLength": 4}]}
        status, reply, _ = server.request(
            CHAT, {**body, "seed": seed, "tools": [chat_tool("f", schema)]}
        )
        if status != 200:
            errors += "no value fits" not in reply["error"]["message"]
        elif reply["choices"][0]["finish_reason"] == "tool_calls":
            finished += 1
            (call,) = reply["choices"][0]["message"]["tool_calls"]
            assert is_valid(schema, call["function"]["arguments"]), seed
    print(f"{finished} finished, {errors} errors")
    assert finished > 90
    assert errors < 0.02 * finished
