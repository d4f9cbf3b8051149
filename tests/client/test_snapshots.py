"""A hybrid keeps its prefix cache however tight its memory plan is."""

import random

import pytest
from harness import EXACT, explain, nybble
from shards import copy_fixture, update_json

MTP = ("--speculative-config", '{"method":"qwen3_next_mtp","num_speculative_tokens":2}')
END_OF_MESSAGE = 383


@pytest.mark.parametrize(
    "line",
    [
        ("--device", "rtx4090", "--max-model-len", "100K"),
        ("--device", "rtx4090", "--max-model-len", "104K"),
        ("--device", "rtx4090", "--max-model-len", "110K"),
        ("--device", "rtx5090", "--max-model-len", "262144", "--max-num-seqs", "13", *MTP),
    ],
)
def test_a_full_gpu_has_its_snapshots_in_host_memory(published, line):
    model = published / "checkpoint-configs/nvidia--Qwen3.6-27B-NVFP4"
    memory = explain(model, *line)["memory"]
    assert memory["fits"] and memory["snapshots"] == memory["host_snapshots"] == 2
    report = nybble("explain", model, *line).stdout
    assert "2 snapshots of the recurrent state, in host memory (313.6 MiB)" in report
    assert explain(model, *line, "--no-enable-prefix-caching")["memory"]["snapshots"] == 0


def converse(server, repeats_output):
    """An agent's requests, rendered as Qwen's template does: a user message drops the reasoning of
    the tool loop before it. Returns the outputs, and for each request the tokens that were cached
    beside those that it had to find there."""
    rng = random.Random(1)
    outputs, cached = [], []

    def text(length):
        return [rng.randrange(380) for _ in range(length)]

    def ask(prompt, known):
        reply = server.complete(prompt, {"return_token_ids": True, "ignore_eos": True}, logprobs=0)
        outputs.append((reply.choices[0].token_ids, reply.choices[0].logprobs.token_logprobs))
        cached.append((reply.usage.prompt_tokens_details.cached_tokens, known))
        return reply.choices[0].token_ids

    ask(text(900), 0)  # an earlier conversation
    history, known = [*text(200), END_OF_MESSAGE], 0
    for tool_turns in (14, 3, 1):
        prompt = history + text(60)
        output = ask(prompt, known)
        known = len(prompt) - 1
        history = prompt[:known] + text(20)
        for _ in range(tool_turns):
            said = output if repeats_output else text(16)
            before, prompt = prompt, prompt + said + text(30)
            output = ask(prompt, len(before) - 1)
        ask(text(40), 0)  # for the conversation's title
    return outputs, cached


@pytest.fixture
def tight(start_server, tmp_path):
    """Starts a server whose plan has no room for a snapshot."""
    model = copy_fixture("mtp/dense", tmp_path)
    update_json(model / "config.json", {"max_position_embeddings": 2**24}, "text_config")
    total = explain(model, *EXACT)["device"]["memory_bytes"]

    def start(sequences, *flags):
        # The context takes more than the least share of memory that can be asked for.
        line = [*MTP, "--max-num-seqs", sequences, "--max-num-batched-tokens", "128"]
        line += ["--max-model-len", str(total // 500_000), "--gpu-memory-utilization"]
        memory = explain(model, *EXACT, *line, "0.001", "--no-enable-prefix-caching")["memory"]
        assert not memory["fits"]
        return start_server(model, *line, str((memory["planned_bytes"] + 1000) / total), *flags)

    return start


@pytest.mark.parametrize("repeats_output", [True, False])
@pytest.mark.parametrize("sequences", ["1", "2"])
def test_a_tight_plan_resumes_every_turn(tight, sequences, repeats_output):
    server = tight(sequences)
    assert "2 snapshots of the recurrent state, in host memory" in server.log()
    outputs, cached = converse(server, repeats_output)
    assert [pair for pair in cached if pair[0] < pair[1]] == []
    assert outputs == converse(tight(sequences, "--no-enable-prefix-caching"), repeats_output)[0]


@pytest.mark.parametrize("repeats_output", [True, False])
@pytest.mark.parametrize("sequences", ["1", "2"])
def test_two_tool_loops_that_take_turns_both_resume(tight, sequences, repeats_output):
    server, rng = tight(sequences), random.Random(2)
    prompts = [rng.choices(range(380), k=300) for _ in range(2)]
    for turn in range(12):
        for prompt in prompts:
            reply = server.complete(prompt, {"return_token_ids": True, "ignore_eos": True})
            assert turn < 4 or reply.usage.prompt_tokens_details.cached_tokens >= len(prompt) - 47
            said = reply.choices[0].token_ids if repeats_output else rng.choices(range(380), k=16)
            prompt += said + rng.choices(range(380), k=30)
