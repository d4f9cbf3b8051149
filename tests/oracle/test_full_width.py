"""The path that is timed, checked: four layers of the 27B's width, under default flags.

By default activations are BF16, the KV cache is E4M3, and FP8 layers take FP8 inputs in prefill.
transformers at that precision differs from itself in FP32 by some amount. Our difference from FP32
may be 1.5 times that in the mean, and 3 times in the worst token: both are samples of one kind of
rounding noise, and a maximum varies more from sample to sample than a mean.

FP8 noise is large enough to hide a small mistake, so the same is done with 16-bit flags against
transformers in plain BF16, which gives bounds about five times tighter.

The same test runs at toy size on the CPU. NYBBLE_ORACLE_SIZE=toy also shrinks the GPU's.
"""

import functools
import gc
import os
import random
import tempfile
from pathlib import Path

import pytest
from oracle_server import GPU, SIXTEEN_BITS, serve

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

import hybrid_checkpoint as checkpoint  # noqa: E402
from hybrid_reference import Reference, calibrate  # noqa: E402

MEAN_FACTOR = 1.5
WORST_FACTOR = 3.0
FLAGS = {"default": (), "16 bits": SIXTEEN_BITS}
WORKLOADS = ["prefill", "decode 1", "decode 32"]
GPU_SIZE = checkpoint.TOY if os.environ.get("NYBBLE_ORACLE_SIZE") == "toy" else checkpoint.FULL


def random_tokens(size, count):
    return random.Random(count).choices(range(size.vocab), k=count)


def make_checkpoint(folder, size, device):
    """Returns the tensors in host memory, since the server is about to take all of the device's."""
    tensors = checkpoint.RandomTensors(size, device)
    weights = checkpoint.dequantize(tensors)
    free_device_memory()  # Else cuBLAS's lasting workspace may pin one of the large freed blocks.
    scales = calibrate(size, tensors, weights, random_tokens(size, 1000))
    tensors.update({module + ".input_scale": scale for module, scale in scales.items()})
    on_host = {name: tensor.cpu() for name, tensor in tensors.items()}
    checkpoint.write_checkpoint(folder, size, on_host)
    return on_host, {module: scale.item() for module, scale in scales.items()}


def free_device_memory():
    gc.collect()
    torch.cuda.empty_cache()


def run_workloads(client, size, prefill_length):
    tokens = functools.partial(random_tokens, size)
    ragged = [tokens(3 + index * prefill_length // 900) for index in range(32)]
    return {
        "prefill": [client.score(tokens(prefill_length))],
        "decode 1": client.generate([tokens(prefill_length // 2 - 99)], 256, temperature=1),
        "decode 32": client.generate(ragged, 40, temperature=1),
    }


class Comparison:
    """A case is a key of FLAGS with a workload."""

    def __init__(self, size, device, prefill_length):
        self.size = size
        self.served, self.errors, self.bounds = {}, {}, {}
        with tempfile.TemporaryDirectory() as folder:
            tensors, input_scales = make_checkpoint(Path(folder), size, device)
            free_device_memory()
            for precision, flags in FLAGS.items():
                with serve(folder, device, *flags) as client:
                    for workload, sequences in run_workloads(client, size, prefill_length).items():
                        self.served[precision, workload] = sequences

        self.weights = checkpoint.dequantize({name: t.to(device) for name, t in tensors.items()})
        exact = Reference(size, self.weights)
        narrow = {name: weight.bfloat16() for name, weight in self.weights.items()}
        rounded = {
            "default": Reference(size, narrow, input_scales, fp8_cache=True),
            "16 bits": Reference(size, narrow),
        }
        for case, sequences in self.served.items():
            expected = exact.logprobs(sequences)
            rounding = mean_and_worst(rounded[case[0]].logprobs(sequences) - expected)
            self.errors[case] = mean_and_worst(self.ours(case) - expected)
            self.bounds[case] = rounding * torch.tensor([MEAN_FACTOR, WORST_FACTOR])

    def ours(self, case):
        return torch.tensor([p for sequence in self.served[case] for p in sequence.logprobs])

    def mistaken(self, suffix, change):
        changed = {name: change(w) for name, w in self.weights.items() if name.endswith(suffix)}
        assert changed
        return Reference(self.size, self.weights | changed)


def mean_and_worst(differences):
    return torch.stack([differences.abs().mean(), differences.abs().max()])


@pytest.fixture(
    scope="module",
    params=[
        pytest.param((checkpoint.TOY, "cpu", 1024), id="toy"),
        pytest.param((GPU_SIZE, GPU, 8192), id="full", marks=pytest.mark.gpu),
    ],
)
def comparison(request):
    made = Comparison(*request.param)
    yield made
    vars(made).clear()
    free_device_memory()


@pytest.mark.parametrize("workload", WORKLOADS)
@pytest.mark.parametrize("precision", FLAGS)
def test_the_server_matches_transformers(comparison, precision, workload):
    case = precision, workload
    (mean, worst), (mean_bound, worst_bound) = comparison.errors[case], comparison.bounds[case]
    print(
        f"{precision}, {workload}: error from FP32, ours and transformers' at our precision: "
        f"mean {mean:.4f} and {mean_bound / MEAN_FACTOR:.4f}, "
        f"worst {worst:.3f} and {worst_bound / WORST_FACTOR:.3f}"
    )
    assert mean <= mean_bound
    assert worst <= worst_bound


MISTAKES = {
    "RoPE base of Qwen3": lambda c: Reference(c.size, c.weights, rope_theta=1e6),
    "one delta layer forgets early": lambda c: c.mistaken("1.linear_attn.A_log", lambda a: a + 4),
    "one gate takes the scale of up": lambda c: c.mistaken(
        "0.mlp.gate_proj.weight", lambda weight: weight * (0.7 / 1.2)
    ),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_wrong_reference_is_out_of_bounds(comparison, mistake):
    wrong = MISTAKES[mistake](comparison)
    for workload in WORKLOADS:
        case = "default", workload
        mean, _ = mean_and_worst(comparison.ours(case) - wrong.logprobs(comparison.served[case]))
        print(f"{workload}, {mistake}: mean {mean:.4f}, bound {comparison.bounds[case][0]:.4f}")
        assert mean > comparison.bounds[case][0]
