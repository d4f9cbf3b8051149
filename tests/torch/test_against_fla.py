"""The same calls to nybble.ops and to flash-linear-attention. `make test-gpu` installs it."""

import inspect

import pytest
import torch
from nybble import ops
from torch_support import delta_inputs, relative_error, triangles

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def first_candidate_only(monkeypatch):
    """Compiling all that FLA's autotuner would try takes minutes."""
    from triton.runtime.autotuner import Autotuner

    every = Autotuner.prune_configs
    monkeypatch.setattr(Autotuner, "prune_configs", lambda *arguments: every(*arguments)[:1])


def fla(name):
    from fla.ops import gated_delta_rule, utils

    return getattr(utils if name == "solve_tril" else gated_delta_rule, name)


@pytest.mark.parametrize(
    "name", ["chunk_gated_delta_rule", "fused_recurrent_gated_delta_rule", "solve_tril"]
)
def test_takes_the_same_arguments_in_the_same_order(name):
    def positional(function):
        parameters = inspect.signature(function).parameters.values()
        return [(p.name, p.default) for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD]

    assert positional(getattr(ops, name)) == positional(fla(name))


def assert_agree(name, inputs):
    """Single heads are held to FLA's recurrent kernel, which is FP32.

    Its chunked one rounds q and k after normalizing them, which alone moves some by 2%.
    """
    inputs |= {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
    exact = fla("fused_recurrent_gated_delta_rule")(**inputs)
    results = zip(getattr(ops, name)(**inputs), fla(name)(**inputs), exact, strict=True)
    for ours, theirs, right in results:
        assert ours.dtype == theirs.dtype
        assert relative_error(ours, right) < (1.5e-2 if name.startswith("chunk") else 5e-3)
        assert relative_error(ours.flatten(2), theirs.flatten(2)) < 2e-2


@pytest.mark.parametrize("name", ["chunk_gated_delta_rule", "fused_recurrent_gated_delta_rule"])
def test_a_batch_of_the_27b(name):
    assert_agree(name, delta_inputs("cuda", 1, 2048, 16, 48))


@pytest.mark.parametrize("name", ["chunk_gated_delta_rule", "fused_recurrent_gated_delta_rule"])
def test_variable_lengths_raw_gates_and_a_transposed_state(name):
    inputs = delta_inputs("cuda", 1, 1000, 16, 48, sequences=4)
    inputs["cu_seqlens"] = torch.tensor([0, 1, 130, 700, 1000], device="cuda")
    inputs["g"], inputs["beta"] = torch.randn(2, 1, 1000, 48, device="cuda")
    inputs["A_log"], inputs["dt_bias"] = torch.randn(2, 48, device="cuda") - 1
    flags = ("use_gate_in_kernel", "use_beta_sigmoid_in_kernel", "state_v_first")
    assert_agree(name, inputs | dict.fromkeys(flags, True))


@pytest.mark.parametrize(("dtype", "ragged"), [(torch.bfloat16, False), (torch.float32, True)])
def test_solve_tril(dtype, ragged):
    starts = [0, 70, 134, 500] if ragged else [0, 512]
    a = triangles("cuda", starts, 48, 64)[0]
    cu_seqlens = torch.tensor(starts, device="cuda") if ragged else None
    ours, theirs = (
        f(a, cu_seqlens, output_dtype=dtype) for f in (ops.solve_tril, fla("solve_tril"))
    )
    assert relative_error(ours, theirs) < (5e-3 if dtype == torch.bfloat16 else 4e-6)
