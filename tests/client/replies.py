"""Asks a scripted model in each API, streamed and not, and puts every reply in one form."""

import contextlib
import json
from dataclasses import dataclass, field

from harness import running_server
from openai.lib.streaming.chat import ChatCompletionStreamState
from scripted_model import ScriptedModel
from tool_use import chat_tool, user

# It thinks unless told not to, as Qwen3.6's does.
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }}\n{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n<think>\n{% if enable_thinking is false %}\n</think>\n\n{% endif %}"
)
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}


def schema(**properties):
    types = {k: {"type": v} if isinstance(v, str) else v for k, v in properties.items()}
    return {"type": "object", "properties": types}


TOOLS = {
    "sh": schema(cmd="string", wait="integer", bg="boolean"),
    "put": schema(path="string", text="string"),
}


@dataclass
class Reply:
    content: str = ""
    calls: list = field(default_factory=list)  # of names and arguments
    reasoning: str = ""

    def __eq__(self, other):
        """By JSON text, since to Python 1 equals True."""
        return json.dumps(vars(self), sort_keys=True) == json.dumps(vars(other), sort_keys=True)


def joined(chunks):
    """A stream, put together by the client's own code."""
    state = ChatCompletionStreamState()
    for chunk in chunks:
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


def calls_of(choice):
    calls = choice.message.tool_calls or []
    return [(call.function.name, json.loads(call.function.arguments)) for call in calls]


class Speaker:
    def __init__(self, model, server):
        self.model, self.server = model, server

    def choice(self, script, tools=TOOLS, stream=False, strict=False, **fields):
        listed = [chat_tool(name, tool, strict=strict) for name, tool in tools.items()]
        fields = {"tools": listed, **fields} if tools else fields
        messages = [user(self.model.cue(script))]
        limit = fields.pop("max_tokens", len(self.model.token_ids(script)))
        reply = self.server.chat(messages, fields, stream=stream, max_tokens=limit)
        return (joined(reply) if stream else reply).choices[0]

    def chat(self, script, tools=TOOLS, **fields):
        """Checks that the streamed reply is the same, and that the model ended by itself."""
        replies = []
        for stream in (False, True):
            choice = self.choice(script, tools, stream, **fields)
            message, calls = choice.message, calls_of(choice)
            reasoning = getattr(message, "reasoning", None)
            replies.append(Reply(message.content or "", calls, reasoning or ""))
            assert choice.finish_reason == ("tool_calls" if calls else "stop"), replies
        assert replies[0] == replies[1]
        return replies[0]

    def message(self, script, stream, **fields):
        tools = [{"name": name, "input_schema": tool} for name, tool in TOOLS.items()]
        fields |= {"model": "sample", "max_tokens": 500, "tools": tools}
        fields["messages"] = [user(self.model.cue(script))]
        messages = self.server.anthropic().messages
        if stream:
            with messages.stream(**fields) as events:
                blocks = events.get_final_message().content
        else:
            blocks = messages.create(**fields).content
        return Reply(
            "".join(block.text for block in blocks if block.type == "text"),
            [(block.name, block.input) for block in blocks if block.type == "tool_use"],
            "".join(block.thinking for block in blocks if block.type == "thinking"),
        )

    def response(self, script, stream, **fields):
        tools = [
            {"type": "function", "name": name, "parameters": tool, "strict": False}
            for name, tool in TOOLS.items()
        ]
        fields |= {"model": "sample", "input": self.model.cue(script), "tools": tools}
        reply = self.server.client.responses.create(stream=stream, max_output_tokens=500, **fields)
        reply = list(reply)[-1].response if stream else reply
        items = reply.output
        return Reply(
            reply.output_text,
            [(i.name, json.loads(i.arguments)) for i in items if i.type == "function_call"],
            "".join(part.text for i in items if i.type == "reasoning" for part in i.content),
        )


@contextlib.contextmanager
def speaking(folder, scripts, *flags, template=TEMPLATE, **options):
    model = ScriptedModel(folder, scripts, template, **options)
    with running_server(model.folder, "--max-model-len", "8K", *flags) as server:
        yield Speaker(model, server)
