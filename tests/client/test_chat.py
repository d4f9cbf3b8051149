"""Chat, and the routes that tokenize, against `jinja2` and `tokenizers`."""

import json

import pytest
from prompts import chat_tokens, jinja

QUESTION = [{"role": "user", "content": "What is a class?"}]
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "météo",
            "description": "<b>Weather</b>",
            "parameters": {"type": "object", "properties": {"zone": {}, "at": {"maximum": 1.5}}},
        },
    }
]
ARGUMENTS = {"zone": "Zürich", "at": [1, {"b": None, "a": True}]}
PARTS = [{"type": "text", "text": "Weather in "}, {"type": "text", "text": "東京?"}]


def tool_turns(arguments):
    call = {"id": "1", "type": "function", "function": {"name": "météo", "arguments": arguments}}
    return [
        {"role": "user", "content": PARTS},
        {"role": "assistant", "content": None, "reasoning_content": "Ask.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "Rain"},
    ]


@pytest.fixture
def render(template_of):
    return jinja(template_of("sample"))


@pytest.mark.parametrize("variables", [{}, {"enable_thinking": False}])
def test_messages_tokenize_as_the_template_says(server, render, tokenizer, variables):
    opening = [{"role": "developer", "content": "Be brief."}, {"role": "system", "content": "Now."}]
    body = {
        "messages": opening + tool_turns(json.dumps(ARGUMENTS)),
        "tools": TOOLS,
        "chat_template_kwargs": variables,
    }
    text = render(
        messages=[{"role": "system", "content": "Be brief.\n\nNow."}, *tool_turns(ARGUMENTS)],
        tools=TOOLS,
        add_generation_prompt=True,
        **variables,
    )
    ids = tokenizer.encode(text).ids
    reply = server.request("/tokenize", body)[1]
    assert reply == {"count": len(ids), "max_model_len": 2048, "tokens": ids}
    chat = server.chat(body.pop("messages"), {**body, "return_token_ids": True}, max_tokens=1)
    assert chat.prompt_token_ids == ids


def test_the_final_message_can_be_continued(server, render, tokenizer):
    messages = [*QUESTION, {"role": "assistant", "content": "A class is"}]
    text = render(messages=messages).removesuffix("<|im_end|>\n")
    assert chat_tokens(server, messages, continue_final_message=True) == tokenizer.encode(text).ids


@pytest.mark.parametrize("text", ["", "naïve 東京 🙂\r\n\x00<|im_end|>", "word " * 50_000], ids=len)
def test_text_survives_tokenize_and_detokenize(server, tokenizer, text):
    tokens = server.request("/tokenize", {"prompt": text})[1]["tokens"]
    assert tokens == tokenizer.encode(text).ids
    assert server.request("/detokenize", {"tokens": tokens})[1] == {"prompt": text}


def test_chat_is_a_completion_of_the_rendered_prompt(server, render):
    reply = server.chat(QUESTION, max_tokens=99, max_completion_tokens=7, reasoning_effort="none")
    prompt = render(messages=QUESTION, add_generation_prompt=True, enable_thinking=False)
    completion = server.complete(prompt, max_tokens=7)
    assert reply.object == "chat.completion"
    assert reply.choices[0].message.role == "assistant"
    assert reply.choices[0].message.content == completion.choices[0].text
    assert reply.usage.total_tokens == completion.usage.total_tokens


def test_streamed_equals_unstreamed(server):
    fields = {"n": 2, "seed": 5, "temperature": 1, "logprobs": True, "top_logprobs": 3}
    fields["reasoning_effort"] = "none"
    whole = server.chat(QUESTION, **fields)
    usage = {"include_usage": True, "continuous_usage_stats": True}
    chunks = list(server.chat(QUESTION, stream=True, stream_options=usage, **fields))
    assert {(c.id, c.object) for c in chunks} == {(chunks[0].id, "chat.completion.chunk")}
    assert all(chunk.usage for chunk in chunks)
    assert chunks[-1].usage == whole.usage
    for choice in whole.choices:
        role, *pieces = [c for chunk in chunks for c in chunk.choices if c.index == choice.index]
        scores = choice.logprobs.content
        assert role.delta.role == "assistant"
        assert "".join(piece.delta.content for piece in pieces) == choice.message.content
        assert [score for piece in pieces for score in piece.logprobs.content] == scores
        assert pieces[-1].finish_reason == choice.finish_reason == "length"
        assert all(len(score.top_logprobs) == 3 for score in scores)
        joined = b"".join(bytes(score.bytes) for score in scores)
        assert joined.decode(errors="replace") == choice.message.content


def test_tokenizer_info_repeats_the_checkpoints_files(server, sample):
    config = json.loads((sample / "tokenizer_config.json").read_text())
    expected = {f"{name}_token": config.get(f"{name}_token") for name in "bos eos pad unk".split()}
    expected["chat_template"] = (sample / "chat_template.jinja").read_text()
    assert server.request("/tokenizer_info")[1] == expected


def test_models_are_listed_and_answer_to_any_of_their_names(server):
    models = server.client.models.list().data
    assert [(m.id, m.max_model_len) for m in models] == [("sample", 2048), ("alias", 2048)]
    assert server.chat(QUESTION, model="alias", max_tokens=1).model == "sample"
