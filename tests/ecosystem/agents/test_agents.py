"""The real Claude Code and Codex, with no network but loopback. `pytest -rP` prints the figures."""

import itertools
import json
import subprocess
import sys
from pathlib import Path

import pytest


def prompt_and_cached_tokens(stream):
    events = [json.loads(line[6:]) for line in stream.splitlines() if line.startswith("data: ")]
    if events[-1]["type"] == "response.completed":
        usage = events[-1]["response"]["usage"]
        return usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"]
    usage = events[-2]["usage"]
    cached = usage["cache_read_input_tokens"]
    return usage["input_tokens"] + cached, cached


@pytest.mark.parametrize(
    ("agent", "image", "found"),
    [("claude", "image", "tool_reference"), ("codex", "input_image", "tool_search_output")],
)
def test_a_tool_loop_is_served_from_the_cache(sample, tmp_path, agent, image, found):
    script = Path(__file__).with_name("agent_session.py")
    command = [sys.executable, script, agent, sample / "chat_template.jinja", tmp_path]
    output = subprocess.check_output(["unshare", "--map-root-user", "--net", *command])
    session = json.loads(output)
    exchanges = session["exchanges"]
    assert [each["reply"] for each in exchanges if each["status"] != 200] == []
    assert session["outputs"] == ["Done.", "Done again."]

    loop = [each for each in exchanges if each["request"].get("tools")]
    assert len(loop) == 6
    history = json.dumps(loop[-1]["request"])
    assert all(text in history for text in [f'"{image}"', f'"{found}"', "A line of text."])
    assert not any(text in history for text in ["unsupported call", "No such tool"])
    assert "image at " in session["log"]

    counts = [prompt_and_cached_tokens(each["reply"]) for each in loop]
    for (before, _), (prompt, cached) in itertools.pairwise(counts):
        print(f"{agent}: {cached} of {prompt} cached, {cached / before:.2%} of the prompt before")
        assert cached >= 0.99 * before
