"""Random arguments, written by each template and cut into random tokens, parse back equal."""

import json
import random
import re

import pytest
from prompts import jinja
from replies import NO_THINKING, Reply, speaking
from tool_use import chat_tool, qwen_call, user

TRIALS = 100
EXAMPLE = qwen_call("f", {"t": "a", "n": 1})
# fmt: off
PARTS = [
    "\n", "\n", "\n", " ", "\t", "\r\n", "\"", "'", "\\", "\\u00", "<", "</", ">", "{", "}",
    "[", ",", "a", "7", "null", "True", "é", "東", "🙂", "\x01", "`", "```", "~~~", "</think>",
    "<tool_call>", "</tool_call>", "<function=f>", "</function>", "<parameter=s>", "<parameter=t>",
    "<parameter=other>", "</parameter>", "</parameter>", "</s>", "</param>",
    "\n</function>\n</tool_call>", "\n</parameter>\n</function>\n</tool_call>", EXAMPLE,
]
# fmt: on
PROPERTIES = {
    "s": {"type": "string"},
    "t": {"$ref": "#/$defs/Text"},
    "n": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
    "x": {"allOf": [{"type": "number"}]},
    "-b": {"type": "boolean"},
    "a list": {"type": "array"},
    "o": {"oneOf": [{"type": "object"}, {"type": "array"}]},
}
SCHEMA = {"anyOf": [{"properties": PROPERTIES}], "$defs": {"Text": {"type": "string"}}}


def random_text(rng):
    return "".join(rng.choices(PARTS, k=rng.randrange(8)))


def random_json(rng, depth=2):
    leaves = [random_text(rng), rng.randrange(-(10**25), 10**25), rng.random(), True, None]
    if depth == 0 or rng.random() < 0.5:
        return rng.choice(leaves)
    items = [random_json(rng, depth - 1) for _ in range(rng.randrange(3))]
    return rng.choice([items, {random_text(rng): item for item in items}])


def has_second_reading(calls):
    """In Qwen's format, which has no escapes, and whose closing tags may be missing or repeated."""
    values = [value for arguments in calls for value in arguments.values()]
    texts = [
        f"\n{value}\n".replace(EXAMPLE, "<function=f></function>")
        for value in values
        if isinstance(value, str)
    ]
    splits = r"</[^<>]*>?\s*(<parameter=|(<tool_call>\s*)*<function=)|\n[ \t]*<parameter=[st]>"
    splits += r"|<function=f>\s*<parameter="
    repeats = r".\n[ \t]*</parameter>(\n?</parameter>)*\n$"
    joins = r"<parameter=.*\0.*</parameter>"
    return any(re.search(f"{splits}|{repeats}", text, re.S) for text in texts) or re.search(
        joins, "\0".join(texts), re.S
    )


def random_arguments(rng):
    values = {
        "s": random_text(rng),
        "t": random_text(rng),
        "n": rng.choice([None, rng.randrange(10**25)]),
        "x": rng.uniform(-1, 1) * 10 ** rng.randrange(-20, 20),
        "-b": rng.random() < 0.5,
        "a list": [random_json(rng)],
        "o": {"k": random_json(rng)},
    }
    return dict(rng.sample(list(values.items()), rng.randrange(len(values) + 1)))


def random_pieces(rng, text):
    """Of bytes, so that characters are cut too. Eight pieces in a row must not come twice."""
    rest, pieces = text.encode(), []
    while rest:
        size = rng.choice([1, 2, 3, 5, 8, 13, 40])
        pieces.append(rest[:size])
        rest = rest[size:]
    return pieces


def turn_of(render, calls):
    """The assistant's turn, as transformers renders it."""
    calls = [{"function": {"name": "f", "arguments": arguments}} for arguments in calls]
    variables = {"tools": [chat_tool("f", SCHEMA)], "enable_thinking": False}
    prompt = render(messages=[user("Go.")], add_generation_prompt=True, **variables)
    turn = {"role": "assistant", "content": "", "tool_calls": calls}
    text = render(messages=[user("Go."), turn], **variables)
    assert text.startswith(prompt)
    return text[len(prompt) : text.rindex("<|")]


@pytest.mark.parametrize(
    ("model", "escapes", "most_calls"),
    [
        ("sample", False, 2),
        ("Qwen--Qwen3.6-27B", False, 2),
        ("Qwen--Qwen3.5-27B", False, 2),
        ("Qwen--Qwen3-8B", True, 2),
        ("meta-llama--Llama-3.1-8B-Instruct", True, 1),
    ],
)
def test_arguments_parse_back(template_of, tmp_path, model, escapes, most_calls):
    source = template_of(model)
    render = jinja(source)
    rng = random.Random(model)
    trials = []
    while len(trials) < TRIALS:
        calls = [random_arguments(rng) for _ in range(rng.randint(1, most_calls))]
        if escapes or not has_second_reading(calls):
            trials.append((calls, random_pieces(rng, turn_of(render, calls))))

    scripts = [script for _, script in trials]
    corpus = source + json.dumps(SCHEMA)
    with speaking(tmp_path, scripts, template=source, corpus=corpus) as speaker:
        for calls, script in trials:
            reply = speaker.chat(script, {"f": SCHEMA}, **NO_THINKING)
            assert reply == Reply(calls=[("f", arguments) for arguments in calls])
