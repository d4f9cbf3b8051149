"""/v1/responses through the `openai` client, whose types check every event."""

import json

import jsonschema
import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from tool_use import THINK_BRIEFLY, WEATHER, WRITE, WRITTEN, qwen_call, saying, user

EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
TOOLS = [
    {"type": "function", "name": "weather", "parameters": WEATHER, "strict": False},
    {"type": "function", "name": "write", "parameters": WRITE, "strict": False},
]


def request(items, extra, **fields):
    fields = {"tools": TOOLS, "temperature": 0, **fields}
    return {"model": "sample", "input": items, "extra_body": extra, **fields}


def streamed(server, fields):
    events = list(server.client.responses.create(stream=True, **fields))
    for number, event in enumerate(events):
        assert EVENT.validate_python(event.to_dict()).sequence_number == number
    response = events[-1].response
    assert [e.item for e in events if e.type == "response.output_item.done"] == response.output
    return response, events


def without_ids(response):
    return [item.model_dump(exclude={"id", "call_id"}) for item in response.output]


def answered(response):
    result = {"type": "function_call_output", "call_id": response.output[-1].call_id, "output": "1"}
    return [*response.output, result]


def test_a_streamed_conversation_with_tools(server):
    items = [user("Note this down.")]
    fields = request(items, saying("On it.\n\n" + qwen_call("write", WRITTEN)))
    first, events = streamed(server, fields)
    reasoning, message, call = first.output
    assert (first.status, first.output_text, call.name) == ("completed", "On it.", "write")
    assert json.loads(call.arguments) == WRITTEN
    texts = {"reasoning_text": reasoning.content[0].text, "output_text": message.content[0].text}
    for kind, text in {**texts, "function_call_arguments": call.arguments}.items():
        assert "".join(e.delta for e in events if e.type == f"response.{kind}.delta") == text
    whole = Response.model_validate(server.client.responses.create(**fields).to_dict())
    assert without_ids(whole) == without_ids(first)

    items += answered(first)
    named = {"type": "function", "name": "weather"}
    fields = request(items, THINK_BRIEFLY, tool_choice=named)
    with server.client.responses.stream(**fields) as stream:
        second = stream.get_final_response()
    jsonschema.validate(json.loads(second.output[-1].arguments), WEATHER)
    assert 0 < second.usage.input_tokens_details.cached_tokens < second.usage.input_tokens
    assert 0 < second.usage.output_tokens_details.reasoning_tokens < second.usage.output_tokens

    items += answered(second)
    assert streamed(server, request(items, saying("Dry.")))[0].output_text == "Dry."


def test_custom_tools_and_namespaces_are_called_in_their_own_form(server):
    patch = "*** Begin Patch\n+ a\n*** End Patch\n"
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
    tools = [
        {"type": "web_search"},
        {"type": "custom", "name": "patch", "format": grammar},
        {"type": "namespace", "name": "files", "description": "Files", "tools": TOOLS[1:]},
    ]
    text = qwen_call("patch", {"input": patch}) + "\n" + qwen_call("files__write", {"text": "1"})
    fields = request("Go.", saying(text), tools=tools, reasoning={"effort": "none"}, store=False)
    custom, grouped = streamed(server, fields)[0].output
    assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "patch", patch)
    assert (grouped.namespace, grouped.name) == ("files", "write")
    assert grouped.arguments == '{"text": "1"}'


def test_a_reply_that_is_cut_off_is_incomplete(server):
    response, events = streamed(server, request("Go.", None, max_output_tokens=3))
    assert events[-1].type == "response.incomplete"
    assert response.incomplete_details.reason == "max_output_tokens"
    assert [item.status for item in response.output] == ["incomplete"]


def test_a_client_searches_for_a_tool_and_the_prefix_stays(server):
    search = {"type": "tool_search", "execution": "client", "parameters": WRITE}
    items = [user("Find a tool.")]
    text = qwen_call("tool_search", {"text": "weather"})
    shown = {"return_prompt_text": True}
    first, events = streamed(server, request(items, saying(text) | shown, tools=[search]))
    call = first.output[-1]
    assert (call.type, call.execution) == ("tool_search_call", "client")
    assert call.arguments == {"text": "weather"}

    found = {"type": "tool_search_output", "call_id": call.call_id, "tools": TOOLS[:1]}
    items += [*first.output, found]
    named = {"type": "function", "name": "weather"}
    free = server.client.responses.create(
        **request(items, shown, tools=[search], max_output_tokens=1)
    )
    assert free.prompt_text.startswith(events[0].response.prompt_text)
    assert '"name":"weather"' in free.prompt_text
    second, _ = streamed(server, request(items, THINK_BRIEFLY, tools=[search], tool_choice=named))
    jsonschema.validate(json.loads(second.output[-1].arguments), WEATHER)


def test_allowed_tools_limit_the_calls(server):
    allowed = [{"type": "function", "name": "weather"}, {"type": "web_search"}]
    choice = {"type": "allowed_tools", "mode": "required", "tools": allowed}
    fields = request("Go.", THINK_BRIEFLY, tool_choice=choice, parallel_tool_calls=False)
    response = server.client.responses.create(**fields)
    assert [item.name for item in response.output[1:]] == ["weather"]


def test_hosted_tools_are_left_out_logged_and_not_echoed(server):
    kinds = ["web_search", "web_search_preview", "file_search", "mcp", "code_interpreter"]
    hosted = [{"type": kind} for kind in [*kinds, "image_generation", "tool_search"]]
    hosted.append({"type": "shell", "environment": {"type": "container_auto"}})
    plain = server.client.responses.create(**request("Go.", None, max_output_tokens=1))
    fields = request("Go.", None, tools=hosted + TOOLS, max_output_tokens=1)
    response = server.client.responses.create(**fields)
    assert response.usage.input_tokens == plain.usage.input_tokens
    assert response.tools == plain.tools
    assert all(f"the hosted tool {tool['type']} at" in server.log() for tool in hosted)


def test_truncation_drops_the_oldest_turns_and_keeps_the_instructions(server):
    items = []
    for turn in range(40):
        items += [user(f"Q{turn} " + "word " * 60), {"role": "assistant", "content": f"A{turn}."}]
    items.append(user("Last."))
    fields = request(items, {"return_prompt_text": True}, instructions="Be brief.")
    fields |= {"max_output_tokens": 4}
    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        server.client.responses.create(**fields)
    cut = server.client.responses.create(truncation="auto", **fields)
    assert 1800 < cut.usage.input_tokens <= 2044
    assert all(text in cut.prompt_text for text in ["Be brief.", "weather", "A39.", "Last."])
    assert "Q0 " not in cut.prompt_text
    fields["input"] = "word " * 4000 + "Last."
    assert "Last." in server.client.responses.create(truncation="auto", **fields).prompt_text


def test_vllms_sampling_fields_are_honoured(server, tokenizer):
    end = tokenizer.token_to_id("<|im_end|>")

    def length(**extra):
        response = server.client.responses.create(**request("Go.", extra, max_output_tokens=9))
        return response.usage.output_tokens

    assert length(logit_bias={end: 100}) == 1
    assert length(logit_bias={end: 100}, min_tokens=5) == 6
    assert length(logit_bias={40: 100}) == 9
    assert length(logit_bias={40: 100}, stop_token_ids=[40]) == 1


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id .* send the whole conversation"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, r"input\[0\] .* nothing is stored"),
        ({"input": [user("a"), {"type": "compaction_trigger"}]}, "compaction_trigger"),
        ({"include": ["message.output_text.logprobs"]}, "include has message.output_text.logprobs"),
        ({"context_management": [{"type": "compaction"}]}, "context_management"),
        ({"reasoning": {"mode": "pro"}}, "reasoning.mode"),
        ({"truncation": "left"}, "truncation must be"),
        *[
            ({"tools": [{"type": kind}]}, rf"tools\[0\].type .*{kind}")
            for kind in ["shell", "local_shell", "apply_patch", "computer", "functoin"]
        ],
        ({"input": []}, "input must be"),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice.type"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema is required"),
        ({"max_output_tokens": 4000}, "maximum context length"),
    ],
)
def test_a_bad_request_is_explained(server, fields, message):
    with pytest.raises(openai.BadRequestError, match=message):
        server.client.responses.create(**{**request("Go.", None), **fields})
