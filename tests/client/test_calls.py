"""Which calls a reply makes, and what their arguments are, when a scripted model writes it."""

import contextlib
import json
import re

import pytest
from replies import NO_THINKING, TOOLS, Reply, schema, speaking
from tool_use import hermes_call, qwen_call


def llama_call(name, arguments):
    return "<|python_tag|>" + json.dumps({"name": name, "parameters": arguments})


FORMATS = {"qwen3_coder": qwen_call, "hermes": hermes_call, "llama3_json": llama_call}
LS = ("sh", {"cmd": "ls"})
CALLS = {
    "LS": LS,
    "RM": ("sh", {"cmd": "rm -r build"}),
    "CODE": ("put", {"text": "`a`\n\n```py\nb\n```\n"}),
    "FENCE": ("put", {"text": "a `\n```\n"}),
}


def written(text, parser):
    for word, call in CALLS.items():
        text = text.replace(word, FORMATS[parser](*call))
    return text


# What the model writes, and the words for the calls that it makes.
MARKDOWN = [
    ("It looks like this:\n\n```xml\nRM\n```\n\nI did not run it.", ""),
    ("```\nRM\nRM\n```", ""),
    ("~~~\nRM\n~~~~\n", ""),
    ("````md\n```\nx\n```\nRM\n````", ""),
    ("```\n~~~\nRM\n```", ""),
    ("```\nx\n    ```\n> ```\n``` no\nRM\n```", ""),
    ("```\r\nRM\r\n```\r\n", ""),
    ("1. Write:\n\n   ```\n   RM\n   ```\n2. Wait.", ""),
    ("- a\n  - ```\n\n    RM\n    ```", ""),
    ("> ```\n> RM\n> ```", ""),
    ("Like this: ```xml\n\nRM\n```\nOr:\n```\nRM\n```", ""),
    ("```xml\nRM```", ""),
    ("```RM```", ""),
    ("Write `RM` for that.", ""),
    ("Write `` a ` RM `` for that.", ""),
    ("It`s just `RM`.", ""),
    ("Like this:\n\n    ONE LINE\n\nSee?", ""),
    ("```\nCODE\n```", ""),
    ("```\nHALF\n```\nAnd so on.", ""),
    ("Start with `HALF` and go on.", ""),
    ("```\nRM\n```\nNow:\nLS", "LS"),
    ("```\nHALF\n```\nNow:\nLS", "LS"),
    ("Not `RM`, but\nLS", "LS"),
    ("```sh\nls\nLS", "LS"),
    ("```sh\nls\nCODE\nLS", "CODE LS"),
    ("````\n```\nRM\n```\nLS", "LS"),
    ("```\n`RM`\nLS", "LS"),
    ("It`s here:\nLS", "LS"),
    ("It`s here:\nCODE\nLS", "CODE LS"),
    ("It`s here:\nLS\n\nAnd `that` is all.", "LS"),
    ("It`s here:\nLS\nAnd `that` is all.", "LS"),
    ("A \\` and ~~this~~:\nLS", "LS"),
    ("FENCE\nLS\nFENCE", "FENCE LS FENCE"),
    ("LS\n```\nRM\n```", "LS"),
]


def markdown(text, parser):
    example = written("RM", parser)
    text = text.replace("HALF", example[: example.index("build")])
    return written(text.replace("ONE LINE", example.replace("\n", "")), parser)


NAME = "<tool_call>\n<function=sh>\n"
OPEN = NAME + "<parameter=cmd>\nls"
TAIL = "\n</parameter>\n</function>\n</tool_call>"
WAIT = "<parameter=wait>\n5"
# Each is a call of sh with cmd=ls, and with these arguments too.
SLIPS = [
    (OPEN + "\n</function>", {}),
    (OPEN + "\n</tool_call>", {}),
    (OPEN + "\n</parameter>", {}),
    (OPEN + "\n</parameter>\n</tool_call>", {}),
    (OPEN + "\n</function>\n</tool_call>", {}),
    ("<tool_call><function=sh><parameter=cmd>ls</function></tool_call>", {}),
    ("<tool_call><function=sh><parameter=cmd>ls</parameter></parameter></function>", {}),
    (OPEN + "\n</parameter>\n</function_invocation>\n</tool_call>", {}),
    (OPEN + "\n</parameter>\n</function>\n</function>\n</function_invocation>\n</tool_call>", {}),
    (OPEN + "\n</parameter>" + TAIL, {}),
    (OPEN + TAIL + "\n</tool_call>\n</think>\n", {}),
    (OPEN + "\n</parameter>\n</sh>\n</tool_calls>", {}),
    (OPEN + "\n</parameter>\n</function>\n<tool_call>", {}),
    (OPEN + "\n</parameter>\n</function>\n</tool_", {}),
    (OPEN + "\n</parameter\n</function\n</tool_call", {}),
    (OPEN + "\n</param>\n</function>\n</tool_call>", {}),
    (OPEN + "\n</cmd>\n</function>\n</tool_call>", {}),
    (OPEN + "\n</function>\n</parameter>\n</tool_call>", {}),
    (OPEN + "\n</parameter>\nthat is all\n</function>\n</tool_call>", {}),
    ("<tool_call>\n" + OPEN + TAIL, {}),
    (OPEN.replace("sh>", "sh") + TAIL, {}),
    (OPEN + "\n" + WAIT + TAIL, {"wait": 5}),
    (OPEN + "</parameter>\n" + WAIT + TAIL, {"wait": 5}),
    (OPEN + " </parameter> <parameter=wait> 5 </parameter> </function>", {"wait": 5}),
    (NAME + WAIT + "\n<parameter=cmd>\nls" + TAIL, {"wait": 5}),
    (NAME + WAIT + "</parameter>\n<parameter=cmd>\nls" + TAIL, {"wait": 5}),
    (OPEN + "\n  </parameter>\n  " + WAIT + TAIL, {"wait": 5}),
    (OPEN + "\n</paramter>\n" + WAIT + TAIL, {"wait": 5}),
    (OPEN + "\n</parameter>\n<paramter=wait>\n5" + TAIL, {"wait": 5}),
    (OPEN + '\n</parameter>\n<parameter name="wait">\n5' + TAIL, {"wait": 5}),
    (OPEN + "\n</parameter>\n</parameter>\n" + WAIT + TAIL, {"wait": 5}),
    (OPEN + "\n</parameter>\n</function>\n" + WAIT + TAIL, {"wait": 5}),
    (OPEN + "\n</parameter>\n<parameter=why>\nto see" + TAIL, {"why": "to see"}),
    (OPEN + "\n</parameter>\n<parameter=\n?\n</parameter>\n" + WAIT + TAIL, {"wait": 5}),
    (
        OPEN + "\n</parameter>\n<parameter=wait\n5\n</parameter>\n<parameter=bg>\ntrue" + TAIL,
        {"wait": 5, "bg": True},
    ),
]
EXAMPLE = qwen_call("sh", {"cmd": "rm", "wait": 1})
VALUES = [
    "x = '<parameter=a>1</parameter><parameter=b>2</parameter>'",
    "x = '</parameter><parameter=path>'",
    EXAMPLE,
    f"Call it so:\n{EXAMPLE}\n{qwen_call('put', {'text': EXAMPLE, 'path': 'b'})}\nThat is all.",
    "<parameter=path>\nb\n</parameter>",
    "Open it with <parameter=path>",
    f"<parameter=a>\n{EXAMPLE} or {EXAMPLE}",
    "a" + TAIL,
    "a" + TAIL + "\nb",
    "a\n</function>",
    "</parameter>",
    "<svg>\n<text>a\n</text>",
]
# Only a grammar rules out that a closing tag is missing from these.
STRICT_VALUES = [*VALUES[:2], "a\n<parameter=path>\nb", "a\n</function>\n</tool_call>\n" + OPEN]


def put(text):
    return "put", {"text": text, "path": "a"}


def one_of(*branches, **rest):
    return {"type": "object", "oneOf": list(branches), **rest}


def kind(name, value):
    return schema(kind={"const": name}, value=value)


ZIP = schema(zip="string", fast="boolean")
ZIPPED = {"zip": "10115", "fast": "True"}, {"zip": "10115", "fast": True}
KINDS = one_of(kind("name", "string"), kind("count", "integer"))
BIG = 123456789012345678901234567890
# A schema, the values as the model writes them, and what they mean.
TYPED = [
    (one_of(ZIP, schema(locker="integer")), *ZIPPED),
    ({"anyOf": [{"allOf": [{"$ref": "#/$defs/a%20b"}]}], "$defs": {"a b": ZIP}}, *ZIPPED),
    ({"$ref": "#zip", "$defs": {"z": {"$anchor": "zip", **ZIP}}}, *ZIPPED),
    ({"if": {"required": ["zip"]}, "then": ZIP}, *ZIPPED),
    ({"dependentSchemas": {"zip": ZIP}}, *ZIPPED),
    ({"allOf": [{"$ref": "#"}, ZIP]}, *ZIPPED),
    (
        {"patternProperties": {r"^z\w": {"type": "string"}}}
        | {"additionalProperties": {"type": "boolean"}},
        *ZIPPED,
    ),
    (schema(a={"allOf": [{"type": ["string", "integer"]}, {"type": "string"}]}), {"a": "1"}, None),
    (schema(a={"pattern": "^[0-9]+$"}, b={"enum": ["1", "2"]}), {"a": "1", "b": "2"}, None),
    (schema(a={"anyOf": [{"const": "auto"}, {"type": "boolean"}]}), {"a": "True"}, {"a": True}),
    (schema(a={"type": ["string", "array"]}), {"a": "['a']"}, None),
    (KINDS, {"kind": "name", "value": "7"}, None),
    (KINDS, {"value": "7", "kind": "name"}, None),
    (KINDS, {"value": "7", "kind": "count"}, {"value": 7, "kind": "count"}),
    (
        schema(a={"anyOf": [{"type": "string"}, {"type": "integer", "minimum": 10}]}),
        {"a": "7"},
        None,
    ),
    (
        schema(a="array", o="object"),
        {"a": "['red', 'blue']", "o": "{'deep': True, 'x': None}"},
        {"a": ["red", "blue"], "o": {"deep": True, "x": None}},
    ),
    (
        schema(a="array"),
        {"a": r"""("it's", 'a "b" \'c\' \xe9\U0001f642 \d', '''x''', (-1.5e3,), 'None',)"""},
        {"a": ["it's", "a \"b\" 'c' é🙂 \\d", "x", [-1500.0], "None"]},
    ),
    (schema(a="array", b="array"), {"a": "[1 + 2]", "b": "[__import__('os')]"}, None),
    (
        schema(a="array"),
        {"a": '[{"old": "a", "new": "b\nc"}]'},
        {"a": [{"old": "a", "new": "b\nc"}]},
    ),
    (schema(n="integer", a="array"), {"n": str(BIG), "a": f"[{BIG},]"}, {"n": BIG, "a": [BIG]}),
]

HEAD = '<tool_call>\n{"name": "sh", "arguments": '
JSON_SLIPS = {
    "hermes": [
        (HEAD + '{"cmd": "ls"}}', {}),
        (HEAD + '{"cmd": "ls"}\n</tool_call>', {}),
        (HEAD + '{"cmd": "ls"\n</tool_call>', {}),
        (HEAD + '{"cmd": "ls"}}}\n</tool_call>\n</tool_call>', {}),
        (HEAD + '{"cmd": "ls"}}\n</tool_calls>', {}),
        (HEAD + '{"cmd": "ls"}}\n<tool_call>', {}),
        (HEAD + '{"cmd": "ls"}, "id": {"n": 1}}\n</tool_call>', {}),
        (HEAD + "{'cmd': 'ls', 'bg': True,}}\n</tool_call>", {"bg": True}),
        (
            f'<tool_call>{{"arguments": {{"cmd": "ls", "wait": {BIG}, "a": "\n"}}, "name": "sh"}}',
            {"wait": BIG, "a": "\n"},
        ),
    ],
    "llama3_json": [
        ('{"name": "sh", "parameters": {"cmd": "ls"}', {}),
        ('{"name": "sh", "parameters": {"cmd": "ls"}}};', {}),
        ('{"name": "sh", "parameters": {"cmd": "ls", "bg": False}}', {"bg": False}),
        (f'{{"parameters": {{"cmd": "ls", "wait": {BIG}}}, "name": "sh"}}', {"wait": BIG}),
    ],
}
IN_JSON = json.dumps({"how": "<tool_call><function=sh></function></tool_call>"})
BOTH = "Hm.\n</think>\n\n" + MARKDOWN[0][0] + "\n\nLS"


@pytest.fixture(scope="module")
def speakers(tmp_path_factory):
    scripts = [markdown(text, parser) for text, _ in MARKDOWN for parser in FORMATS]
    scripts += [written(BOTH, parser) for parser in FORMATS]
    for text, _ in SLIPS:
        scripts += [text, f"{text}\n{qwen_call(*put('b'))}"]
    scripts += [text for slips in JSON_SLIPS.values() for text, _ in slips]
    for value in VALUES + STRICT_VALUES:
        scripts += [qwen_call(*put(value)), f"{qwen_call(*put(value))}\nDone."]
    scripts += [qwen_call("f", values) for _, values, _ in TYPED] + [IN_JSON]
    folders = {parser: tmp_path_factory.mktemp(parser) for parser in FORMATS}
    with contextlib.ExitStack() as stack:
        yield {
            parser: stack.enter_context(speaking(folder, scripts, "--tool-call-parser", parser))
            for parser, folder in folders.items()
        }


@pytest.fixture
def qwen(speakers):
    return speakers["qwen3_coder"]


@pytest.mark.parametrize("parser", FORMATS)
@pytest.mark.parametrize(("text", "made"), MARKDOWN)
def test_a_call_in_markdown_code_is_an_example(speakers, parser, text, made):
    reply = speakers[parser].chat(markdown(text, parser), **NO_THINKING)
    for word in made.split():
        text = re.sub(rf"\s*{word}", "", text)
    assert reply == Reply(markdown(text, parser), [CALLS[word] for word in made.split()])


@pytest.mark.parametrize("parser", FORMATS)
def test_an_example_that_is_cut_off_is_not_run(speakers, parser):
    script = markdown(MARKDOWN[0][0], parser)
    choice = speakers[parser].choice(script, stop="\n```\n", **NO_THINKING)
    assert choice.message.tool_calls is None
    assert choice.message.content == script[: script.rindex("\n```\n")]


@pytest.mark.parametrize("parser", FORMATS)
@pytest.mark.parametrize("stream", [False, True])
def test_the_other_apis_read_a_reply_alike(speakers, parser, stream):
    expected = Reply(written(MARKDOWN[0][0], parser), [LS], "Hm.")
    assert speakers[parser].message(written(BOTH, parser), stream) == expected
    assert speakers[parser].response(written(BOTH, parser), stream) == expected


@pytest.mark.parametrize(("text", "more"), SLIPS)
def test_a_slip_in_the_tags_reaches_no_value_and_no_content(qwen, text, more):
    call = ("sh", {"cmd": "ls", **more})
    assert qwen.chat(text, **NO_THINKING) == Reply(calls=[call])
    twice = qwen.chat(f"{text}\n{qwen_call(*put('b'))}", **NO_THINKING)
    assert twice == Reply(calls=[call, put("b")])


@pytest.mark.parametrize(
    ("parser", "text", "more"), [(p, *slip) for p, slips in JSON_SLIPS.items() for slip in slips]
)
def test_a_slip_in_a_json_call_loses_no_argument(speakers, parser, text, more):
    reply = speakers[parser].chat(text, **NO_THINKING)
    assert reply == Reply(calls=[("sh", {"cmd": "ls", **more})])


@pytest.mark.parametrize("value", VALUES)
def test_a_value_may_hold_tags(qwen, value):
    text = qwen_call(*put(value))
    assert qwen.chat(text, **NO_THINKING) == Reply(calls=[put(value)])
    assert qwen.chat(f"{text}\nDone.", **NO_THINKING) == Reply("\nDone.", [put(value)])


@pytest.mark.parametrize("value", STRICT_VALUES)
@pytest.mark.parametrize("fields", [{"strict": True}, {"tool_choice": "required"}])
def test_a_value_that_a_grammar_allows_is_read_exactly(qwen, value, fields):
    tools = {"put": schema(text="string", path="string")}
    reply = qwen.chat(qwen_call(*put(value)), tools, **fields, **NO_THINKING)
    assert reply == Reply(calls=[put(value)])


@pytest.mark.parametrize(("parameters", "values", "meant"), TYPED)
def test_values_take_the_types_of_their_schema(qwen, parameters, values, meant):
    reply = qwen.chat(qwen_call("f", values), {"f": parameters}, **NO_THINKING)
    assert reply == Reply(calls=[("f", meant or values)])


def test_an_answer_in_json_holds_no_call(qwen):
    reply = qwen.chat(IN_JSON, TOOLS, response_format={"type": "json_object"}, **NO_THINKING)
    assert reply == Reply(IN_JSON)
