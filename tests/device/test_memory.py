"""With 30 GiB left to it, the 27B fits its plan and allocates nothing once it is ready."""

import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import pytest
from device_support import (
    DUMMY,
    GIB,
    MIB,
    Model,
    free_bytes,
    holding_all_but,
    serve_with_log,
    skip_on_cpu,
)
from oracle_server import GPU, PROGRAM, ROOT

pytestmark = pytest.mark.gpu

LEFT_FREE = 30 * GIB
CONTEXT = 32768
SCORED = 8192
LONGEST_IN_BURST = 3000
BURST_CLIENTS = 48
SAMPLING = [
    {"temperature": 0},
    {"temperature": 1},
    {"temperature": 0.7, "top_k": 20, "top_p": 0.95},
    {"temperature": 1.3, "top_p": 0.5, "logprobs": 20},
    {"temperature": 1, "min_p": 0.05, "n": 3},
    {"temperature": 0, "repetition_penalty": 1.2, "logprobs": 1},
    {"temperature": 1, "top_k": 500, "presence_penalty": 1, "frequency_penalty": 0.5},
    {"temperature": 1, "logit_bias": {"5": 10, "7": -100}, "min_tokens": 1},
    {"temperature": 0, "prompt_logprobs": 2},
]
STAGES = ["a full-length prompt", "prompt scoring", "requests one by one", "a burst"]


@dataclass
class Observed:
    context: int
    log: str = ""
    explained_bytes: int = 0
    free: dict[str, int] = field(default_factory=dict)

    def note(self, moment):
        self.free[moment] = free_bytes()
        print(f"free memory, {moment}: {self.free[moment] / MIB:.1f} MiB")


def spread_lengths(count, longest):
    """Up to `count` lengths from 2 to `longest`, each a like factor above the one before."""
    return sorted({round(2 * (longest / 2) ** (i / (count - 1))) for i in range(count)})


def complete(client, prompt, max_tokens, variant=0):
    choices = client.choices(
        "/v1/completions",
        prompt=prompt,
        max_tokens=max_tokens,
        ignore_eos=True,
        return_token_ids=True,
        **SAMPLING[variant % len(SAMPLING)],
    )
    assert {len(choice["token_ids"]) for choice in choices} == {max_tokens}


def run_stages(client, model, observed):
    complete(client, model.tokens(observed.context - 2), 2)
    observed.note("a full-length prompt")
    client.score(model.tokens(min(SCORED, observed.context - 1)))
    observed.note("prompt scoring")

    # Alone, a prompt sets a step's token count, by which a library may pick code to load.
    longest = min(LONGEST_IN_BURST, observed.context - 32)
    for index, length in enumerate(spread_lengths(128, longest)):
        before = free_bytes()
        complete(client, model.tokens(length), 2, index)
        if taken := before - free_bytes():
            print(f"a prompt of {length} tokens took {taken / MIB:.1f} MiB")
    observed.note("requests one by one")

    def send(length):
        complete(client, model.tokens(length), 1 + length % 31, length)

    mixed = sorted(spread_lengths(90, longest), key=lambda length: length % 7)
    with ThreadPoolExecutor(BURST_CLIENTS) as pool:
        list(pool.map(send, mixed))
    observed.note("a burst")


@pytest.fixture(scope="module")
def observed():
    model = Model()
    observed = Observed(min(CONTEXT, model.positions))
    flags = (*DUMMY, "--max-model-len", str(observed.context), "--kv-cache-dtype", "fp8")
    with holding_all_but(LEFT_FREE):
        observed.note("before the start")
        explain = [PROGRAM, "explain", model.folder, "--device", GPU, "--json", *flags]
        memory = json.loads(subprocess.check_output(explain))["memory"]
        print(f"explain: {memory}")
        observed.explained_bytes = memory["planned_bytes"]
        with serve_with_log(model.folder, *flags) as (client, observed.log):
            observed.note("ready")
            run_stages(client, model, observed)
    return observed


def test_it_starts_with_a_long_context_and_an_fp8_cache(observed):
    sizes = re.search(r"context (\d+) tokens.* FP8 KV cache of (\d+) tokens", observed.log)
    assert int(sizes[1]) == observed.context
    assert int(sizes[2]) >= observed.context
    assert "no KV-cache scales" in observed.log
    assert observed.free["before the start"] <= LEFT_FREE


@pytest.mark.parametrize("stage", STAGES)
def test_free_memory_stays_as_it_was_at_ready(observed, stage):
    taken = observed.free["ready"] - observed.free[stage]
    print(f"taken between ready and the end of {stage}: {taken} bytes")
    skip_on_cpu()
    assert taken == 0


def test_the_plan_is_within_two_percent_of_what_is_used(observed):
    size, unit = re.search(r"memory: ([\d.]+) ([MG])iB of a budget", observed.log).groups()
    logged = float(size) * (GIB if unit == "G" else MIB)
    used = observed.free["before the start"] - observed.free["ready"]
    for source, planned in (("serve", logged), ("explain", observed.explained_bytes)):
        print(
            f"{source} planned {planned / MIB:.0f} MiB and {used / MIB:.0f} MiB are used: "
            f"{used / planned - 1:+.2%}"
        )
    skip_on_cpu()
    assert logged == pytest.approx(used, rel=0.02)
    assert observed.explained_bytes == pytest.approx(used, rel=0.02)


@pytest.mark.parametrize("name", ["qwen3.5-27b-awq", "qwen3.5-35b-a3b-awq"])
def test_the_awq_models_serve_with_graphs_in_an_rtx_5090s_memory(name):
    model = Model(ROOT / "tests/fixtures/configs" / name)
    context = min(SCORED, model.positions)
    flags = (*DUMMY, "--max-model-len", str(context))
    with holding_all_but(LEFT_FREE), serve_with_log(model.folder, *flags) as (client, log):
        ready = free_bytes()
        with ThreadPoolExecutor(8) as pool:
            lengths = spread_lengths(12, context - 32)
            list(pool.map(lambda n: complete(client, model.tokens(n), 16, n), lengths))
        skip_on_cpu()
        assert free_bytes() == ready
        assert "with decode graphs" in log
