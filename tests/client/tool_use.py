"""Tools, and ways to make the sample checkpoint, which cannot chat, use them."""

import json

# Every value is bounded, so that a model that writes at random still finishes.
WEATHER = {
    "type": "object",
    "properties": {
        "city": {"enum": ["Zürich", "東京", "7"]},
        "gate": {"type": "string", "pattern": "^[a-c]{2}$"},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "units": {"anyOf": [{"$ref": "#/$defs/Units"}, {"type": "null"}]},
    },
    "required": ["city", "gate", "days", "units"],
    "additionalProperties": False,
    "$defs": {
        "Units": {
            "type": "object",
            "properties": {"metric": {"type": "boolean"}},
            "required": ["metric"],
            "additionalProperties": False,
        }
    },
}
WRITE = {"type": "object", "properties": {"text": {"type": "string"}, "line": {"type": "integer"}}}
# What a parser could trip on.
WRITTEN = {"text": '  if a < b: "é"\\n\n</parameter> 🙂\n', "line": 3}
THINK_BRIEFLY = {"thinking_token_budget": 6}


def chat_tool(name, parameters, **fields):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **fields}}


def qwen_call(name, arguments):
    lines = ["<tool_call>", f"<function={name}>"]
    for key, value in arguments.items():
        text = value if isinstance(value, str) else json.dumps(value)
        lines += [f"<parameter={key}>", text, "</parameter>"]
    return "\n".join([*lines, "</function>", "</tool_call>"])


def hermes_call(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def saying(text):
    """The fields that make the model think a little, and then write exactly `text`."""
    return {"structured_outputs": {"choice": [text]}, **THINK_BRIEFLY}


def user(text):
    return {"role": "user", "content": text}
