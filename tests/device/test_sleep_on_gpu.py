"""Asleep, the 27B leaves the card to others. It wakes as it was, with its prefixes."""

import subprocess
import sys
import time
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
from oracle_server import GPU

pytestmark = pytest.mark.gpu

LEFT_FREE = 30 * GIB
EMPTY_CONTEXT = """
import ctypes, sys
driver, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
assert driver.cuInit(0) == 0
assert driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), int(sys.argv[1])) == 0
print(flush=True)
sys.stdin.read()
"""


@dataclass
class Observed:
    held: dict[str, int] = field(default_factory=dict)
    answers: list[tuple[list[int], int]] = field(default_factory=list)
    refusal: str = ""


def empty_context_bytes():
    if GPU == "cpu":
        return 0
    before = free_bytes()
    command = [sys.executable, "-c", EMPTY_CONTEXT, GPU.partition(":")[2] or "0"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline()
        return before - free_bytes()


def answer(client, prompt):
    reply = client.post(
        "/v1/completions",
        prompt=prompt,
        max_tokens=16,
        temperature=0,
        ignore_eos=True,
        return_token_ids=True,
    )
    cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    return reply["choices"][0]["token_ids"], cached


def timed(name, work):
    start = time.monotonic()
    work()
    print(f"{name} took {time.monotonic() - start:.2f} s")


@pytest.fixture(scope="module")
def observed():
    model, observed = Model(), Observed()
    context = min(8192, model.positions)
    prompt = model.tokens(context // 2)
    flags = (*DUMMY, "--max-model-len", str(context), "--sleep-idle-seconds", "1000")
    if GPU == "cpu":
        flags += ("--kv-offloading-size", "0.1")
    with holding_all_but(LEFT_FREE):
        free = free_bytes()
        observed.held["an empty context"] = empty_context_bytes()
        start = time.monotonic()
        with serve_with_log(model.folder, *flags) as (client, _):
            print(f"the start took {time.monotonic() - start:.2f} s")
            observed.held["ready"] = free - free_bytes()
            answer(client, prompt)
            observed.answers.append(answer(client, prompt))

            timed("falling asleep", lambda: client.post("/sleep"))
            observed.held["asleep"] = free - free_bytes()
            timed("waking", lambda: client.post("/wake_up"))
            observed.held["awake"] = free - free_bytes()
            observed.answers.append(answer(client, prompt))

            client.post("/sleep")
            if GPU != "cpu":
                with holding_all_but(4 * GIB), pytest.raises(AssertionError) as refused:
                    answer(client, prompt)
                observed.refusal = str(refused.value)
            observed.held["asleep again"] = free - free_bytes()
            observed.answers.append(answer(client, prompt))
    for moment, size in observed.held.items():
        print(f"held, {moment}: {size / MIB:.0f} MiB")
    return observed


def test_asleep_it_holds_no_more_than_an_empty_context(observed):
    skip_on_cpu()
    assert observed.held["ready"] > 15 * GIB
    assert observed.held["asleep"] <= observed.held["an empty context"]


def test_a_round_of_sleep_leaks_nothing(observed):
    skip_on_cpu()
    granules = 4 * MIB  # of the page tables, as the host tier grows
    assert observed.held["awake"] <= observed.held["ready"] + granules
    assert observed.held["asleep again"] <= observed.held["asleep"] + granules


def test_it_wakes_with_its_prefix_and_gives_the_same_answer(observed):
    assert observed.answers[0][1] > 0
    assert observed.answers == [observed.answers[0]] * 3


def test_taken_memory_is_a_503(observed):
    skip_on_cpu()
    assert ": 503 " in observed.refusal and "cannot wake: it needs" in observed.refusal
