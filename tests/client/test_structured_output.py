"""Constrained output, checked by `jsonschema`, `pydantic` and `re`."""

import json
import re
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest
from tool_use import THINK_BRIEFLY, WEATHER, chat_tool, user

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "code": {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
        "stops": {"type": "array", "items": {"$ref": "#/$defs/Stop"}, "maxItems": 2},
    },
    "required": ["name", "code", "stops"],
    "additionalProperties": False,
    "$defs": {"Stop": {"anyOf": [{"type": "null"}, {"enum": ["é", 2.5]}, {"type": "boolean"}]}},
}
AS_FORMAT = {"type": "json_schema", "json_schema": {"name": "trip", "schema": SCHEMA}}
AT_RANDOM = {"temperature": 2, "seed": 3, "n": 8, "max_tokens": 600}


def answers(server, extra, **fields):
    choices = server.chat([user("Go.")], {**THINK_BRIEFLY, **extra}, **AT_RANDOM, **fields).choices
    assert all(choice.finish_reason == "stop" for choice in choices)
    return [choice.message.content for choice in choices]


@pytest.mark.parametrize(
    "extra",
    [
        {"response_format": AS_FORMAT},
        {"response_format": AS_FORMAT, "reasoning_effort": "none"},
        {"structured_outputs": {"json": SCHEMA, "regex": None, "disable_any_whitespace": False}},
        {"structured_outputs": {"json": json.dumps(SCHEMA)}},
    ],
)
def test_json_follows_its_schema(server, extra):
    texts = answers(server, extra)
    assert len(set(texts)) > 1
    for text in texts:
        jsonschema.validate(json.loads(text), SCHEMA)


def test_a_model_that_prefers_blanks_still_finishes(server, tokenizer):
    blank = {tokenizer.encode(" ").ids[0]: 100}
    for text in answers(server, {"response_format": AS_FORMAT}, logit_bias=blank):
        jsonschema.validate(json.loads(text), SCHEMA)


@pytest.mark.parametrize(
    "extra",
    [{"response_format": {"type": "json_object"}}, {"structured_outputs": {"json_object": True}}],
)
def test_a_json_object_may_have_any_keys(server, tokenizer, extra):
    bias = {tokenizer.encode(text).ids[0]: bias for text, bias in [('"', 100), ("}", 50)]}
    for text in answers(server, extra, logit_bias=bias):
        assert len(json.loads(text).keys()) > 0


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": r"[a-c]{3}-\d{2}"}, r"[a-c]{3}-\d{2}"),
        ({"choice": ['a "b"\\', "東京\t🙂", "x|y"]}, r'a "b"\\|東京\t🙂|x\|y'),
        ({"grammar": 'root ::= bit "+" bit\nbit ::= "0" | "1"'}, r"[01]\+[01]"),
    ],
)
def test_text_follows_its_constraint_in_both_kinds_of_completion(server, constraint, pattern):
    extra = {"structured_outputs": constraint}
    completions = server.complete("Go.", extra, **AT_RANDOM).choices
    for text in answers(server, extra) + [choice.text for choice in completions]:
        assert re.fullmatch(pattern, text)


@pytest.mark.parametrize("first", ["{", "<tool_call>"])
def test_a_format_leaves_the_model_free_to_call_a_tool(server, tokenizer, first):
    choice = server.chat(
        [user("Go.")],
        THINK_BRIEFLY,
        max_tokens=600,
        tools=[chat_tool("weather", WEATHER, strict=True)],
        parallel_tool_calls=False,
        response_format=AS_FORMAT,
        logit_bias={tokenizer.token_to_id(first): 100},
    ).choices[0]
    if first == "{":
        jsonschema.validate(json.loads(choice.message.content), SCHEMA)
    else:
        jsonschema.validate(json.loads(choice.message.tool_calls[0].function.arguments), WEATHER)


def test_each_client_parses_its_own_kind_of_format(server):
    class Verdict(pydantic.BaseModel):
        mood: Literal["good", "bad"]
        sure: bool

    fields = {"model": "sample", "extra_body": {**THINK_BRIEFLY, "seed": 1}}
    messages = [user("Go.")]
    chat = server.client.chat.completions.parse(
        messages=messages, response_format=Verdict, **fields
    )
    response = server.client.responses.parse(input=messages, text_format=Verdict, **fields)
    message = server.anthropic().messages.parse(
        messages=messages, output_format=Verdict, max_tokens=400, **fields
    )
    for parsed in (chat.choices[0].message.parsed, response.output_parsed, message.parsed_output):
        assert isinstance(parsed, Verdict)


def test_a_grammar_that_no_text_fits_is_the_requests_fault(server):
    endless = {"structured_outputs": {"grammar": 'root ::= "a" never\nnever ::= never "b"'}}
    with pytest.raises(openai.BadRequestError, match="no token can continue the answer"):
        server.complete("Go.", endless, max_tokens=8)
    assert server.complete("Go.", {}, max_tokens=1).usage.completion_tokens == 1
