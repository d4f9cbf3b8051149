"""The fixtures give, on the GPU, what transformers and the CPU give."""

import json

import pytest
from oracle_server import GPU, ROOT, SIXTEEN_BITS, mean_difference, serve

pytestmark = pytest.mark.gpu

FIXTURES = sorted(path.parent for path in ROOT.glob("tests/fixtures/*/expected.json"))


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
