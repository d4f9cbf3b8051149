"""Held to a small card's memory, each plan runs to its full context and allocates nothing."""

import json
import subprocess
import time

import pytest
from device_support import DUMMY, Model, free_bytes, serve_with_log, skip_on_cpu
from image_files import data_url, picture, saved
from oracle_server import GPU, PROGRAM, ROOT
from random_checkpoint import read_json

pytestmark = pytest.mark.gpu

# The configs come with no tokenizer, so they borrow this model's, and its tokens for images.
SMALL = ROOT / "tests/fixtures/qwen35-vision"
MARKS = {k: v for k, v in read_json(SMALL / "config.json").items() if k.endswith("_token_id")}
TEXT = ("--tokenizer", str(SMALL), "--hf-overrides", json.dumps(MARKS))


def plan_for(device, folder, *flags):
    command = [PROGRAM, "explain", folder, "--device", device, "--json", *flags]
    return json.loads(subprocess.check_output(command))


def describe(client, width, height):
    image = {"url": data_url(saved(picture(width, height)))}
    messages = [{"role": "user", "content": [{"type": "image_url", "image_url": image}]}]
    reply = client.post("/v1/chat/completions", messages=messages, max_tokens=8, ignore_eos=True)
    return reply["usage"]["prompt_tokens"]


@pytest.mark.parametrize(
    ("name", "card", "flags", "context"),
    [
        ("27B", "rtx5090", (), 262_144),
        ("27B", "rtx4090", (), 90_000),
        ("27B", "rtx4090", ("--kv-cache-dtype", "nvfp4"), 150_000),
        ("35B-A3B", "rtx5080", (), 65_536),
    ],
)
def test_the_plan_runs_to_its_full_context(name, card, flags, context):
    skip_on_cpu()
    model = Model(published=f"nvidia--Qwen3.6-{name}-NVFP4")
    planned = plan_for(card, model.folder, *flags)["memory"]
    budget = planned["budget_bytes"]
    share = budget / plan_for(GPU, model.folder)["device"]["memory_bytes"]
    # This GPU's kernels need another workspace, so its own default context would differ.
    flags += (*DUMMY, *TEXT, "--gpu-memory-utilization", str(share))
    flags += ("--max-model-len", str(context), "--max-num-seqs", str(planned["max_num_seqs"]))
    before = free_bytes()
    with serve_with_log(model.folder, *flags) as (client, log):
        ready = free_bytes()
        print(f"{(before - ready) / budget:.1%} of the card's budget is used")
        assert before - ready <= 1.02 * budget
        assert "from the checkpoint's MTP layer" in log
        client.generate([model.tokens(context - 32)], 32, temperature=1)
        client.generate([model.tokens(count) for count in (5, 70, 700, 3000)], 32, temperature=1)
        assert describe(client, 1920, 1080) > 2040 > describe(client, 300, 200)
        assert describe(client, 3840, 2160) < 2200
        assert free_bytes() == ready


def test_the_default_host_tier_grows_between_requests_and_takes_none_of_the_device():
    skip_on_cpu()
    model = Model(published="nvidia--Qwen3.6-35B-A3B-NVFP4")
    flags = (*DUMMY, "--max-model-len", "128K", "--kv-cache-memory-bytes", "1600M")
    with serve_with_log(model.folder, *flags) as (client, _):
        ready = free_bytes()
        for length in (120_000, 120_001, 120_000):
            reply = client.post("/v1/completions", prompt=model.tokens(length), max_tokens=1)
            time.sleep(2)
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 119_000
        assert free_bytes() == ready
