"""The real Claude Code, Codex and aider, with only loopback. `pytest -rP` prints the figures."""

import itertools
import json
import subprocess
import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parents[2] / "client"))

from harness import running_server


def stream_usage(stream):
    events = [json.loads(line[6:]) for line in stream.splitlines() if line.startswith("data: ")]
    return events[-1]["response"]["usage"] if "response" in events[-1] else events[-2]["usage"]


def prompt_and_cached(usage):
    if "input_tokens_details" in usage:
        return usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"]
    cached = usage["cache_read_input_tokens"]
    return usage["input_tokens"] + cached, cached


def check_reuse(name, usages):
    for (before, _), (prompt, cached) in itertools.pairwise(map(prompt_and_cached, usages)):
        print(f"{name}: {cached} of {prompt} cached, {cached / before:.2%} of the prompt before")
        assert cached >= 0.99 * before


def isolated(script, *arguments):
    command = [sys.executable, Path(__file__).with_name(script), *arguments]
    return json.loads(subprocess.check_output(["unshare", "--map-root-user", "--net", *command]))


@pytest.fixture
def template(published):
    return published / "checkpoint-configs/Qwen--Qwen3.6-27B/chat_template.jinja"


def test_aider_edits_a_file_and_knows_the_context(template, tmp_path):
    session = isolated("aider_session.py", template, tmp_path)
    assert (tmp_path / "work/a.txt").read_text() == "A better line.\n", session["edit"]
    assert "Warning" not in session["edit"]
    assert "120,000 tokens max context window size" in session["tokens"]


# Codex keeps back a twentieth of the context.
@pytest.mark.parametrize(
    ("agent", "image", "found", "context"),
    [
        ("claude", "image", "tool_reference", "/ 120k"),
        ("codex", "input_image", "tool_search_output", ":114000"),
    ],
)
def test_a_tool_loop_is_served_from_the_cache(
    template, sample, tmp_path, agent, image, found, context
):
    session = isolated("agent_session.py", agent, template, tmp_path)
    assert context in session["context"]
    exchanges = session["exchanges"]
    assert [each["reply"] for each in exchanges if each["status"] != 200] == []
    assert session["outputs"] == ["Done.", "Done again."]

    loop = [each for each in exchanges if each["request"].get("tools")]
    assert len(loop) == 6
    history = json.dumps(loop[-1]["request"])
    assert all(text in history for text in [f'"{image}"', f'"{found}"', "A line of text."])
    assert not any(text in history for text in ["unsupported call", "No such tool"])
    assert "image at " in session["log"]

    check_reuse(agent, [stream_usage(each["reply"]) for each in loop])

    # A hybrid can go on only from a snapshot, and here its own output is not even sent back.
    flags = ["--max-model-len", "32K", "--max-num-seqs", "1"]
    with running_server(sample, *flags) as hybrid:
        limit = "max_tokens" if agent == "claude" else "max_output_tokens"
        short = {"model": "sample", "stream": False, limit: 4}
        replies = [hybrid.post(each["path"], each["request"] | short) for each in loop]
    check_reuse(f"{agent}, replayed on a hybrid", [reply["usage"] for reply in replies])
