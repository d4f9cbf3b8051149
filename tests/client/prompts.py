"""Ways to see the prompt that a conversation becomes, in each API."""

import json

import jinja2.sandbox


def jinja(source):
    """Renders a template as transformers does."""
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(
        value, **{"ensure_ascii": False, **options}
    )
    return environment.from_string(source).render


def chat_tokens(server, messages, **fields):
    return server.post("/tokenize", {"messages": messages, **fields})["tokens"]


def chat_prompt(server, messages, **fields):
    tokens = chat_tokens(server, messages, **fields)
    return server.post("/detokenize", {"tokens": tokens})["prompt"]


def response_prompt(server, items, **fields):
    body = {"input": items, "max_output_tokens": 1, "return_prompt_text": True, **fields}
    return server.post("/v1/responses", body)["prompt_text"]


def message_prompt(server, messages, **fields):
    body = {"messages": messages, "max_tokens": 1, "return_prompt_text": True, **fields}
    return server.post("/v1/messages", body)["prompt_text"]


def system(text):
    return {"role": "system", "content": text}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def calling(*commands, **fields):
    """An assistant's turn that runs each command, with the command as the call's id."""
    functions = [{"name": "sh", "arguments": json.dumps({"cmd": each})} for each in commands]
    calls = [
        {"id": command, "type": "function", "function": function}
        for command, function in zip(commands, functions, strict=True)
    ]
    return assistant("", tool_calls=calls, **fields)


def result(call_id, content):
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def in_order(text, *parts):
    position = 0
    for part in parts:
        assert part in text[position:], f"{part!r} is not after position {position} of {text!r}"
        position = text.index(part, position) + len(part)
