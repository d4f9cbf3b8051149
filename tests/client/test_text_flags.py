"""--chat-template and --tokenizer, given the wrong file."""

import json

import pytest
from harness import TOY, failure
from prompts import chat_prompt
from scripted_model import CHATML, ScriptedModel
from tool_use import user


@pytest.mark.parametrize("entry", [CHATML, [{"name": "default", "template": CHATML}]])
def test_a_template_may_be_given_in_its_json_file(start_server, tmp_path, entry):
    path = tmp_path / "chat_template.json"
    path.write_text(json.dumps({"chat_template": entry}))
    server = start_server(TOY, "--chat-template", path)
    expected = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    assert chat_prompt(server, [user("Hi")]) == expected


@pytest.mark.parametrize(
    "source",
    ["Answer: {{ prompt }}", "{% for m in messages %}{{ m.text }}{% endfor %}"],
)
def test_a_template_that_drops_the_users_text_is_refused(source):
    message = failure("run", TOY, "--chat-template", source, "-p", "Hi", "--max-tokens", "1")
    assert "leaves the user's message out" in message


def test_a_far_smaller_tokenizer_is_refused(tmp_path):
    model = ScriptedModel(tmp_path, [], tags=[f"<{n}>" for n in range(3000)])
    message = failure("run", model.folder, "--tokenizer", TOY, "--raw", "-p", "Hi")
    assert f"and the model has {model.tokenizer.get_vocab_size()}" in message
