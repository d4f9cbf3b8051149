"""The fixtures give, on the GPU, what transformers and the CPU give."""

import json

import pytest
from image_files import data_url, picture, saved
from oracle_server import GPU, ROOT, SIXTEEN_BITS, mean_difference, serve

pytestmark = pytest.mark.gpu

FIXTURES = sorted(path.parent for path in ROOT.glob("tests/fixtures/*/expected.json"))
SEEING = sorted(path.parent for path in ROOT.glob("tests/fixtures/*/images.json"))


@pytest.mark.parametrize("folder", FIXTURES, ids=lambda path: path.name)
def test_a_fixture(folder):
    expected = json.loads((folder / "expected.json").read_text())
    ids = expected["ids"]
    model = folder.with_name(expected.get("model", folder.name))
    flags = [*SIXTEEN_BITS, "--hf-overrides", json.dumps(expected.get("hf_overrides", {}))]
    with serve(model, GPU, *flags) as gpu:
        prefill = gpu.score(ids)
        decoded = gpu.generate([ids[:5], ids[:33], ids[:70], ids[:170]], 64, temperature=1)
    with serve(model, "cpu", *flags) as cpu:
        cpu_prefill = cpu.score(ids).logprobs
        cpu_decoded = [p for one in decoded for p in cpu.score(one.ids).logprobs[-64:]]

    errors = {
        "prefill to transformers": mean_difference(prefill.logprobs, expected["logprobs"]),
        "prefill to the CPU": mean_difference(prefill.logprobs, cpu_prefill),
        "decode to the CPU": mean_difference([p for d in decoded for p in d.logprobs], cpu_decoded),
    }
    print(folder.name, ", ".join(f"{name} {error:.4f}" for name, error in errors.items()))
    bound = 0.03 if folder.name == "sample" else 0.04
    assert all(error <= bound for error in errors.values()), errors


@pytest.mark.parametrize("folder", SEEING, ids=lambda path: path.name)
def test_a_fixture_with_images(folder):
    """tests/engine compares the CPU with transformers. Another image must make a difference."""

    def logprobs(client, seed):
        images = [data_url(saved(picture(*size, seed=seed))) for size in ((96, 64), (48, 80))]
        content = [{"type": "image_url", "image_url": {"url": url}} for url in images]
        content.append({"type": "text", "text": "The harbour lies under the hill."})
        reply = client.post(
            "/v1/chat/completions",
            messages=[{"role": "user", "content": content}],
            max_tokens=1,
            prompt_logprobs=0,
        )
        return [each["logprob"] for one in reply["prompt_logprobs"][1:] for each in one.values()]

    with serve(folder, GPU, *SIXTEEN_BITS) as gpu:
        ours = logprobs(gpu, seed=1)
    with serve(folder, "cpu", *SIXTEEN_BITS) as cpu:
        error, other = (mean_difference(ours, logprobs(cpu, seed)) for seed in (1, 2))
    print(f"{folder.name}: to the CPU {error:.4f}, and to its other images {other:.4f}")
    assert error <= 0.04 < other


@pytest.mark.parametrize("name", ["dense", "moe"])
def test_a_turn_resumes_from_the_state_that_decoding_left(name):
    """That state has deferred updates. The turns' lengths reach each kernel that applies them."""
    model = ROOT / "tests/fixtures/mtp" / name
    ids = json.loads((model / "expected.json").read_text())["ids"]
    flags = [*SIXTEEN_BITS, "--speculative-config", "none", "--kv-cache-memory-bytes", "64M"]
    runs = []
    for _ in range(2):
        with serve(model, GPU, *flags) as gpu:
            turns = gpu.generate([ids[:40]], 10, temperature=1)
            for new in (0, 3, 20, 90):
                turns += gpu.generate([turns[-1].ids + ids[:new]], 11, temperature=1)
            hits = gpu.metric("vllm:prefix_cache_hits_total")
        runs.append(turns)
    assert runs[0] == runs[1]
    assert hits >= sum(len(turn.ids) - 1 for turn in turns[:-1])
    with serve(model, "cpu", *flags) as cpu:
        for turn in turns:
            expected = cpu.score(turn.ids).logprobs[-len(turn.logprobs) :]
            assert mean_difference(turn.logprobs, expected) < 0.02
