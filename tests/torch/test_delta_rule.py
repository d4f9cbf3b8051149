"""The delta rule and solve_tril against FP64."""

import pytest
import torch
from nybble import ops
from torch_support import delta_inputs, delta_rule, relative_error, triangles

RULES = [ops.chunk_gated_delta_rule, ops.fused_recurrent_gated_delta_rule]
USUAL = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}


def assert_close(got, expected):
    """The recurrent kernel rounds only its outputs, and the chunked ones their operands too."""
    bounds = (3e-3, 1e-5) if ops.last_kernel() == "delta_rule_recurrent" else (1.5e-2, 1e-2)
    for one, other, bound in zip(got, expected, bounds, strict=True):
        assert relative_error(one, other) < bound, ops.last_kernel()


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(("batch", "length"), [(3, 1), (2, 64), (2, 131)])
def test_equal_lengths(device, rule, batch, length):
    inputs = delta_inputs(device, batch, length)
    before = inputs["initial_state"].clone()
    assert_close(rule(**inputs, **USUAL), delta_rule(**inputs))
    assert torch.equal(inputs["initial_state"], before)
    chunks = device == "cuda" and length > 1 and rule is ops.chunk_gated_delta_rule
    assert (ops.last_kernel() != "delta_rule_recurrent") == chunks


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_variable_lengths(device, rule, dtype):
    starts = [0, 1, 1, 70, 134, 300, 300]
    inputs = delta_inputs(device, 1, 300, sequences=6)
    got = rule(**inputs, **USUAL, cu_seqlens=torch.tensor(starts, dtype=dtype, device=device))
    assert_close(got, delta_rule(**inputs, starts=starts))


@pytest.mark.parametrize("rule", RULES)
def test_views_of_one_projection_with_no_state_or_norm(device, rule):
    fused = (0.08 * torch.randn(2, 90, 6, 128, device=device)).bfloat16()
    q, k, v = fused.split([1, 1, 4], dim=2)
    g, beta = (
        torch.rand(2, 90, 8, device=device).mul(torch.arange(-4, 4, device=device) / 4).chunk(2, -1)
    )
    out, state = rule(q, k, v, g=g, beta=beta, scale=0.3)
    assert state is None
    assert_close(
        (out, rule(q, k, v, g=g, beta=beta, output_final_state=True)[1]),
        delta_rule(q, k, v, g, beta, normalize=False, scale=0.3),
    )


@pytest.mark.parametrize("rule", RULES)
def test_raw_gates_and_a_transposed_state(device, rule):
    inputs = delta_inputs(device, 2, 70)
    a, b = torch.randn(2, 2, 70, 6, device=device).bfloat16()
    a_log, bias = torch.randn(6, device=device) - 2, torch.randn(6, device=device).bfloat16()
    inputs["g"] = -a_log.double().exp() * torch.nn.functional.softplus(a.double() + bias)
    inputs["beta"] = 2 * b.double().sigmoid()
    raw = {"g": a, "beta": b, "initial_state": inputs["initial_state"].mT.contiguous()}
    out, state = rule(
        **inputs | raw | USUAL,
        use_gate_in_kernel=True,
        A_log=a_log,
        dt_bias=bias,
        use_beta_sigmoid_in_kernel=True,
        allow_neg_eigval=True,
        state_v_first=True,
    )
    assert_close((out, state.mT), delta_rule(**inputs))


def test_the_recurrent_rule_defaults_to_no_decay_and_whole_updates(device):
    inputs = delta_inputs(device, 1, 9)
    g, beta = inputs.pop("g"), inputs.pop("beta")
    expected = delta_rule(**inputs, g=torch.zeros_like(g), beta=torch.ones_like(beta))
    assert_close(ops.fused_recurrent_gated_delta_rule(**inputs, **USUAL), expected)


@pytest.mark.gpu
def test_loses_no_history_over_32k_nearly_parallel_keys_that_barely_decay():
    inputs = delta_inputs("cuda", 1, 32768, key_heads=1, heads=1)
    inputs["k"] = (torch.randn(128, device="cuda") + 0.05 * inputs["k"]).bfloat16()
    inputs["g"] = -2e-5 * torch.rand_like(inputs["g"])
    out, state = ops.chunk_gated_delta_rule(**inputs, **USUAL)
    expected_out, expected_state = delta_rule(**inputs)
    assert relative_error(out.view(-1, 64 * 128), expected_out.view(-1, 64 * 128)) < 1.5e-2
    assert relative_error(state, expected_state) < 1.5e-2

    # Forgetting all but the last half would not pass.
    recent = {name: inputs[name][:, 16384:] for name in ("q", "k", "v", "g", "beta")}
    assert relative_error(ops.chunk_gated_delta_rule(**recent, **USUAL)[1], expected_state) > 0.2


@pytest.mark.parametrize("size", [16, 32, 64])
@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 2e-6), (torch.bfloat16, 3e-3)])
def test_solve_tril(device, size, dtype, bound):
    starts = [0, 5, 5, 133, 300]
    a, expected = triangles(device, starts, 5, size)
    got = ops.solve_tril(a, torch.tensor(starts, device=device), output_dtype=dtype)
    assert got.dtype == dtype
    assert relative_error(got, expected) < bound
    fast = device == "cuda" and size == 64
    assert ops.last_kernel() == ("solve_tril_mma" if fast else "solve_tril_plain")

    a, expected = triangles(device, [0, 70, 140], 3, size)
    got = ops.solve_tril(a.view(2, 70, 3, size), output_dtype=dtype)
    assert relative_error(got.view_as(a), expected) < bound


@pytest.mark.parametrize(
    ("name", "change", "error", "words"),
    [
        ("q", lambda q: q.half(), TypeError, "q is torch.float16"),
        ("q", lambda q: q[..., :64], ValueError, r"must have \[B, T, H, 128\]"),
        ("q", lambda q: q[:, :0], ValueError, r"q has shape \[2, 0, 2, 128\]"),
        ("k", lambda k: k.to("meta"), ValueError, "k is on meta"),
        ("k", lambda k: k[:, :, :1], ValueError, r"must have \[2, 4, 2, 128\]"),
        ("v", lambda v: v[:, :, :5], ValueError, "no multiple of q's 2"),
        ("v", lambda v: v.transpose(1, 2).contiguous().transpose(1, 2), ValueError, "strides"),
        ("g", lambda g: g.double(), TypeError, "g is torch.float64"),
        ("beta", lambda beta: beta[:, :, :2], ValueError, "beta has shape"),
        ("initial_state", lambda state: state.bfloat16(), TypeError, "must be torch.float32"),
        ("initial_state", lambda state: state[:1], ValueError, r"must have \[2, 6, 128, 128\]"),
        ("initial_state", lambda state: state.mT, ValueError, "must be contiguous"),
        ("use_gate_in_kernel", lambda _: True, ValueError, "needs g and A_log"),
        ("allow_neg_eigval", lambda _: True, ValueError, "needs use_beta_sigmoid_in_kernel"),
        ("return_intermediate_states", lambda _: True, NotImplementedError, "intermediate"),
    ],
)
def test_refuses_a_wrong_argument(device, name, change, error, words):
    inputs = delta_inputs(device, 2, 4)
    with pytest.raises(error, match=words):
        ops.chunk_gated_delta_rule(**inputs | {name: change(inputs.get(name))})


@pytest.mark.parametrize(
    ("batch", "starts", "words"),
    [
        (2, [0, 4], "batch size must be 1"),
        (1, [0, 5], "at most 4"),
        (1, [0, 3, 2], "must rise"),
        (1, [0], "must be a sequence"),
    ],
)
def test_refuses_wrong_lengths(batch, starts, words):
    with pytest.raises(ValueError, match=words):
        ops.solve_tril(torch.zeros(batch, 4, 1, 16), torch.tensor(starts))


def test_solve_tril_refuses_other_chunks_types_and_strides():
    with pytest.raises(ValueError, match="chunks of 48"):
        ops.solve_tril(torch.zeros(1, 4, 1, 48))
    with pytest.raises(TypeError, match="not torch.float16"):
        ops.solve_tril(torch.zeros(1, 4, 1, 16), output_dtype=torch.float16)
    with pytest.raises(ValueError, match="must be contiguous"):
        ops.solve_tril(torch.zeros(1, 4, 2, 32)[..., :16])
