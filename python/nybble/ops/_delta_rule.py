"""The gated delta rule and its triangular solve, with flash-linear-attention's arguments."""

from collections.abc import Mapping

import torch
from torch import Tensor

from nybble import _core
from nybble.ops._checks import as_rows, expect, expect_aligned, expect_at_most, expect_contiguous
from nybble.ops._devices import capsule, open_device

HEAD_DIM = 128
MAX_HEADS = 1024
MAX_SEQUENCES = 2**18
MAX_TOKENS = 2**26


def _count_sequences(cu_seqlens: Tensor | None, tokens: Tensor) -> int:
    batch, length, heads = tokens.shape[:3]
    expect_at_most("heads", heads, MAX_HEADS)
    expect_at_most("tokens", batch * length, MAX_TOKENS)
    count: int = batch
    if cu_seqlens is not None:
        expect("cu_seqlens", cu_seqlens, [torch.int32, torch.int64], ["N + 1"], tokens.device)
        expect_contiguous("cu_seqlens", cu_seqlens)
        count = len(cu_seqlens) - 1
        if batch != 1 or count < 1:
            raise ValueError(
                f"with cu_seqlens, the batch size must be 1 and there must be a sequence, "
                f"but they are {batch} and {count}"
            )
        # On a GPU this would wait for the stream. The kernels stay in bounds whatever it holds.
        if cu_seqlens.is_cpu and (
            cu_seqlens[0] < 0 or cu_seqlens[-1] > length or (cu_seqlens.diff() < 0).any()
        ):
            raise ValueError(f"cu_seqlens must rise from 0 to at most {length}: {cu_seqlens}")
    expect_at_most("sequences", count, MAX_SEQUENCES)
    return count


def _vectors(name: str, tensor: Tensor) -> object:
    expect_aligned(name, tensor)
    return capsule(as_rows(name, tensor, 2, multiple=8))


def _scalars(
    name: str, tensor: Tensor | None, shape: tuple[int, ...], device: torch.device
) -> object:
    if tensor is None:
        return None
    expect(name, tensor, [torch.float32, torch.bfloat16], shape, device)
    return capsule(as_rows(name, tensor, 1))


def _refuse(unsupported: Mapping[str, object]) -> None:
    for name, value in unsupported.items():
        if value is not None and value is not False:
            raise NotImplementedError(f"nybble.ops does not support {name}")


def _delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor | None,
    *,
    recurrent: bool,
    scale: float | None,
    initial_state: Tensor | None,
    output_final_state: bool,
    normalized: bool,
    raw_gate: bool,
    a_log: Tensor | None,
    dt_bias: Tensor | None,
    raw_beta: bool,
    allow_neg_eigval: bool,
    state_v_first: bool,
    cu_seqlens: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    expect("q", q, [torch.bfloat16], ["B", "T", "H", HEAD_DIM])
    expect("k", k, [torch.bfloat16], q.shape, q.device)
    expect("v", v, [torch.bfloat16], [*q.shape[:2], "HV", HEAD_DIM], q.device)
    key_heads, heads = q.shape[2], v.shape[2]
    if heads % key_heads:
        raise ValueError(f"v has {heads} heads, which is no multiple of q's {key_heads}")
    if raw_gate and (a_log is None or g is None):
        raise ValueError("use_gate_in_kernel needs g and A_log")
    if allow_neg_eigval and not raw_beta:
        raise ValueError("allow_neg_eigval needs use_beta_sigmoid_in_kernel")
    sequences = _count_sequences(cu_seqlens, v)
    state_shape = (sequences, heads, HEAD_DIM, HEAD_DIM)
    if initial_state is not None:
        expect("initial_state", initial_state, [torch.float32], state_shape, q.device)
        expect_contiguous("initial_state", initial_state)
        expect_aligned("initial_state", initial_state)
    inputs = (
        _vectors("q", q),
        _vectors("k", k),
        _vectors("v", v),
        _scalars("g", g, v.shape[:3], q.device),
        _scalars("beta", beta, v.shape[:3], q.device),
        _scalars("A_log", a_log if raw_gate else None, (heads,), q.device),
        _scalars("dt_bias", dt_bias if raw_gate else None, (heads,), q.device),
    )

    device = open_device(q.device)
    out = v.new_empty(v.shape)
    final_state = v.new_empty(state_shape, dtype=torch.float32) if output_final_state else None
    with device.held():
        kernels = device.kernels(_core.OpsDevice.delta_rule, key_heads, heads, recurrent)
        launch = kernels.for_size(q.shape[0] * q.shape[1], sequences, cu_seqlens is not None)
        launch.delta_rule(
            device.place(launch),
            capsule(cu_seqlens),
            sequences,
            *inputs,
            capsule(initial_state),
            capsule(final_state),
            capsule(out),
            2.0 if allow_neg_eigval else float(raw_beta),
            HEAD_DIM**-0.5 if scale is None else float(scale),
            bool(normalized),
            bool(state_v_first),
        )
    return out, final_state


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: None = None,
    return_intermediate_states: bool = False,
    disable_recompute: bool = False,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    *,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    chunk_size: int = 64,
) -> tuple[Tensor, Tensor | None]:
    """The outputs [B, T, HV, 128] and, if asked for, the final states [N, HV, 128, 128].

    The selector picks the kernel. Arguments that only say how FLA should do the work are ignored:
    cu_seqlens_cpu, chunk_indices, disable_recompute, use_graph, max_num_seqs and chunk_size.
    """
    _refuse({"cp_context": cp_context, "return_intermediate_states": return_intermediate_states})
    return _delta_rule(
        q,
        k,
        v,
        g,
        beta,
        recurrent=False,
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        normalized=use_qk_l2norm_in_kernel,
        raw_gate=use_gate_in_kernel,
        a_log=A_log,
        dt_bias=dt_bias,
        raw_beta=use_beta_sigmoid_in_kernel,
        allow_neg_eigval=allow_neg_eigval,
        state_v_first=state_v_first,
        cu_seqlens=cu_seqlens,
    )


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: None = None,
    gv: None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The same as chunk_gated_delta_rule, but always token by token, in FP32."""
    _refuse({"gk": gk, "gv": gv})
    return _delta_rule(
        q,
        k,
        v,
        g,
        beta,
        recurrent=True,
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        normalized=use_qk_l2norm_in_kernel,
        raw_gate=use_gate_in_kernel,
        a_log=A_log,
        dt_bias=dt_bias,
        raw_beta=use_beta_sigmoid_in_kernel,
        allow_neg_eigval=allow_neg_eigval,
        state_v_first=state_v_first,
        cu_seqlens=cu_seqlens,
    )


def solve_tril(
    A: Tensor,
    cu_seqlens: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    output_dtype: torch.dtype | None = torch.float32,
    dot_precision: str | None = None,
    method: str | None = None,
    use_graph: bool = False,
) -> Tensor:
    """(I + A)^-1 for each chunk and head of A [B, T, H, chunk size], from below its diagonal.

    Arguments that only say how FLA should do the work are ignored: chunk_indices, dot_precision,
    method and use_graph.
    """
    expect("A", A, [torch.float32], ["B", "T", "H", "BT"])
    size = A.shape[3]
    if size not in (16, 32, 64):
        raise ValueError(f"A has chunks of {size}, but must have 16, 32 or 64")
    if output_dtype not in (None, torch.float32, torch.bfloat16):
        raise TypeError(f"output_dtype must be torch.float32 or torch.bfloat16, not {output_dtype}")
    expect_contiguous("A", A)
    expect_aligned("A", A)
    sequences = _count_sequences(cu_seqlens, A)

    device = open_device(A.device)
    out = A.new_empty(A.shape, dtype=output_dtype)
    rows = A.flatten(0, 1)
    with device.held():
        kernels = device.kernels(_core.OpsDevice.solve_tril, size, out.dtype == torch.float32)
        launch = kernels.for_size(len(rows), sequences, cu_seqlens is not None)
        launch.solve_tril(
            device.place(launch), capsule(cu_seqlens), sequences, capsule(rows), capsule(out)
        )
    return out
