"""How each library does each kind of work in bench/peers.py, on random data.

A contender takes a case and returns a function of the turn, which makes one call. Turns go round
enough copies of the data that L2 cannot hold them.
"""

import json
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, Literal, TypeVar

import peers_cases as cases
import torch
import triton
import triton.language as tl
from peers_cases import Case, Layer
from torch.nn.attention import SDPBackend, sdpa_kernel

T = TypeVar("T")
Call = Callable[[int], Any]
Tensors = dict[str, torch.Tensor]

DEVICE = "cuda"
ROTATED_BYTES = 256 << 20
MAX_TURNS = 128


def rotating(size: float, make: Callable[[], T]) -> Callable[[int], T]:
    copies = [make() for _ in range(min(int(ROTATED_BYTES // size) + 1, MAX_TURNS))]
    return lambda turn: copies[turn % len(copies)]


def normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    drawn = torch.float32 if dtype == torch.float32 else torch.bfloat16
    return torch.randn(shape, dtype=drawn, device=DEVICE).to(dtype)


def uniform(*shape: int) -> torch.Tensor:
    return torch.rand(shape, device=DEVICE)


def normals(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Callable[[int], torch.Tensor]:
    size = torch.Size(shape).numel() * dtype.itemsize
    count = min(ROTATED_BYTES // size + 1, MAX_TURNS)
    block = normal(count, *shape, dtype=dtype)
    return lambda turn: block[turn % count]


def random_bytes(size_n: int, size_k: int) -> torch.Tensor:
    return torch.randint(256, (size_n, size_k), dtype=torch.uint8, device=DEVICE)


def checkpoint_tensors(format: str, size_n: int, size_k: int) -> Tensors:
    """As Model Optimizer stores NVFP4 and FP8, and as AWQ stores int4."""
    scale = torch.tensor([0.01], device=DEVICE)
    if format == "fp8":
        return {"weight": normal(size_n, size_k, dtype=torch.float8_e4m3fn), "weight_scale": scale}
    if format == "nvfp4":
        return {
            "weight": random_bytes(size_n, size_k // 2),
            "weight_scale": (1 + uniform(size_n, size_k // 16)).to(torch.float8_e4m3fn),
            "weight_scale_2": scale,
        }
    return {
        "qweight": random_bytes(size_k, size_n // 2).view(torch.int32),
        "qzeros": random_bytes(size_k // 128, size_n // 2).view(torch.int32),
        "scales": ((1 + uniform(size_k // 128, size_n)) / 128).bfloat16(),
    }


def layer_of(case: Case) -> Layer:
    assert case.layer is not None
    return case.layer


@cache
def our_layers(format: str, layer: Layer, bits: Literal[16, 8], size: int) -> Callable[[int], Any]:
    from nybble import ops

    parts = [
        {
            name: tensor.cpu()
            for name, tensor in checkpoint_tensors(format, size_n, layer.size_k).items()
        }
        for size_n in layer.parts
    ]
    gated = layer.output == "gated"
    return rotating(
        size,
        lambda: ops.Linear(
            layer.size_k, layer.parts, parts, device=DEVICE, gated=gated, activation_bits=bits
        ),
    )


def our_linear(case: Case) -> Call:
    layer = layer_of(case)
    linear = our_layers(case.format, layer, case.activation_bits, case.read_bytes)
    x = normals(case.tokens, layer.size_k)
    if layer.output == "add_f32":
        residual = normals(case.tokens, layer.parts[0], dtype=torch.float32)
        return lambda turn: linear(turn).add_to(residual(turn), x(turn))
    dtype = torch.float32 if layer.output == "f32" else torch.bfloat16
    return lambda turn: linear(turn)(x(turn), dtype)


@cache
def wide_weights(layer: Layer, dtype: torch.dtype) -> Callable[[int], torch.Tensor]:
    return normals(sum(layer.parts), layer.size_k, dtype=dtype)


def cublas(dtype: torch.dtype, case: Case) -> Call:
    """The product alone: no activation, no residual, and for FP8 no rounding of the input."""
    weight = wide_weights(layer_of(case), dtype)
    x = normals(case.tokens, layer_of(case).size_k, dtype=dtype)
    if dtype == torch.bfloat16:
        return lambda turn: x(turn) @ weight(turn).T
    one = torch.ones((), device=DEVICE)
    return lambda turn: torch._scaled_mm(
        x(turn), weight(turn).T, one, one, out_dtype=torch.bfloat16
    )


@cache
def humming_layers(format: str, layer: Layer, size: int) -> Callable[[int], Any]:
    from humming.layer import HummingLayer

    config: Any = {
        "nvfp4": {"quant_method": "modelopt", "quant_algo": "nvfp4"},
        "int4": {"quant_method": "awq", "bits": 4, "group_size": 128},
        "fp8": {"dtype": "float8e4m3"},
    }[format]
    size_n = sum(layer.parts)
    tensors = checkpoint_tensors(format, size_n, layer.size_k)
    if format == "fp8":
        tensors["weight"] = tensors["weight"].view(torch.int32)
        tensors["weight_scale"] = tensors["weight_scale"].bfloat16().expand(size_n, 1)

    def make() -> Any:
        with torch.device(DEVICE):
            made = HummingLayer(size_n, layer.size_k, dict(config), torch_dtype=torch.bfloat16)
        made.load_from_tensors(tensors)
        made.transform()
        return made

    return rotating(size, make)


def humming(case: Case) -> Call:
    """With its default kernel for these tokens. Naming that spares compiling all the others."""
    from humming.tune import get_heuristics_config

    linear = humming_layers(case.format, layer_of(case), case.read_bytes)
    ranges = get_heuristics_config(linear(0).humming_config)
    tuning = json.dumps(next(config for low, high, config in ranges if low < case.tokens <= high))
    x = normals(case.tokens, layer_of(case).size_k)
    return lambda turn: linear(turn)(x(turn), tuning_config=tuning)


@triton.jit  # type: ignore[untyped-decorator]
def read(words: tl.tensor, count: tl.int32, never: tl.tensor, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.sum(tl.load(words + at, mask=at < count, other=0, eviction_policy="evict_first"))
    tl.store(never, total, mask=total == 0x5EED5EED)


def read_limit(case: Case) -> Iterator[Call]:
    """Several launch shapes, of which the fastest counts."""
    count = case.read_bytes // 4
    data = normals(count, dtype=torch.float32)
    never = torch.empty(1, dtype=torch.int32, device=DEVICE)

    def call(block: int, warps: int, turn: int) -> None:
        read[(-(-count // block),)](
            data(turn).view(torch.int32), count, never, BLOCK=block, num_warps=warps
        )

    for block, warps in ((2048, 4), (4096, 8), (8192, 8), (16384, 16)):
        yield partial(call, block, warps)


def delta_inputs(case: Case) -> Callable[[int], Tensors]:
    tokens = (case.sequences, case.tokens)
    state = (case.sequences, cases.VALUE_HEADS, cases.DELTA_DIM, cases.DELTA_DIM)

    def make() -> Tensors:
        return {
            "q": normal(*tokens, cases.KEY_HEADS, cases.DELTA_DIM),
            "k": normal(*tokens, cases.KEY_HEADS, cases.DELTA_DIM),
            "v": normal(*tokens, cases.VALUE_HEADS, cases.DELTA_DIM),
            "g": -0.1 * uniform(*tokens, cases.VALUE_HEADS),
            "beta": uniform(*tokens, cases.VALUE_HEADS).bfloat16(),
            "initial_state": normal(*state, dtype=torch.float32),
        }

    return rotating(sum(tensor.nbytes for tensor in make().values()), make)


def like_fla(ours: bool, case: Case) -> Call:
    """nybble.ops and FLA take the same calls."""
    if ours:
        from nybble import ops as rule
        from nybble.ops import solve_tril
    else:
        from fla.ops import gated_delta_rule as rule  # type: ignore[no-redef]
        from fla.ops.utils.solve_tril import solve_tril  # type: ignore[no-redef]

    if case.work == "solve_tril":
        shape = (1, case.tokens, cases.VALUE_HEADS, cases.CHUNK)
        columns = torch.arange(cases.CHUNK, device=DEVICE)
        below = columns < torch.arange(case.tokens, device=DEVICE)[:, None, None] % cases.CHUNK
        a = rotating(
            4 * torch.Size(shape).numel(), lambda: 0.1 * normal(*shape, dtype=torch.float32) * below
        )
        return lambda turn: solve_tril(a(turn), output_dtype=torch.bfloat16)
    function: Any = (
        rule.chunk_gated_delta_rule
        if case.work == "delta_prefill"
        else rule.fused_recurrent_gated_delta_rule
    )
    inputs = delta_inputs(case)
    return lambda turn: function(
        **inputs(turn), output_final_state=True, use_qk_l2norm_in_kernel=True
    )


def flashinfer_delta(case: Case) -> Call:
    """Its q and k are normalized, and its gates converted, before the clock starts."""
    from flashinfer.gdn_prefill import chunk_gated_delta_rule

    inputs = delta_inputs(case)
    starts = torch.tensor([0, case.tokens], device=DEVICE)

    @cache
    def prepared(q: torch.Tensor, k: torch.Tensor, g: torch.Tensor, beta: torch.Tensor) -> Tensors:
        q, k = (torch.nn.functional.normalize(each[0], dim=-1) for each in (q, k))
        return {"q": q, "k": k, "g": g[0].exp(), "beta": beta[0].float(), "cu_seqlens": starts}

    def arguments(turn: int) -> Tensors:
        raw = inputs(turn)
        rest = {"v": raw["v"][0], "initial_state": raw["initial_state"]}
        return prepared(raw["q"], raw["k"], raw["g"], raw["beta"]) | rest

    turns = [arguments(turn) for turn in range(MAX_TURNS)]
    return lambda turn: chunk_gated_delta_rule(**turns[turn], output_final_state=True)


def attention_inputs(case: Case) -> Callable[[int], tuple[torch.Tensor, ...]]:
    """[tokens, heads, head size], with the cache in one piece."""
    dtype = torch.float8_e4m3fn if case.format == "fp8" else torch.bfloat16
    q = normals(case.tokens if case.work == "prefill" else 1, cases.QUERY_HEADS, cases.HEAD_DIM)
    cache = normals(2, case.tokens, cases.KV_HEADS, cases.HEAD_DIM, dtype=dtype)
    return lambda turn: (q(turn), cache(turn)[0], cache(turn)[1])


def torch_attention(backend: SDPBackend, case: Case) -> Call:
    if case.format == "fp8":
        raise NotImplementedError("it takes no FP8 cache")
    inputs = attention_inputs(case)

    def call(turn: int) -> torch.Tensor:
        q, k, v = (each[None].transpose(1, 2) for each in inputs(turn))
        with sdpa_kernel(backend):
            return torch.nn.functional.scaled_dot_product_attention(
                q, k, v, is_causal=case.work == "prefill", enable_gqa=True
            )

    return call


def flashinfer_attention(case: Case) -> Call:
    import flashinfer

    inputs = attention_inputs(case)
    if case.work == "prefill":
        return lambda turn: flashinfer.single_prefill_with_kv_cache(*inputs(turn), causal=True)

    def decode(turn: int) -> Any:
        q, k, v = inputs(turn)
        return flashinfer.single_decode_with_kv_cache(q[0], k, v, use_tensor_cores=True)

    return decode


Contender = Callable[[Case], Call | Iterator[Call]]


def contenders(case: Case) -> dict[str, Contender]:
    found: dict[str, Contender] = {}
    if case.target.against == cases.READ_LIMIT:
        found[cases.READ_LIMIT] = read_limit
    if case.work == "linear":
        found[cases.OURS] = our_linear
        found["cuBLAS BF16"] = partial(cublas, torch.bfloat16)
        found["cuBLAS FP8"] = partial(cublas, torch.float8_e4m3fn)
        if case.activation_bits == 16:
            found["Humming"] = humming
    elif case.work in ("prefill", "decode"):
        found["cuDNN"] = partial(torch_attention, SDPBackend.CUDNN_ATTENTION)
        found["FlashAttention-2"] = partial(torch_attention, SDPBackend.FLASH_ATTENTION)
        found["FlashInfer"] = flashinfer_attention
    else:
        found[cases.OURS] = partial(like_fla, True)
        found["FLA"] = partial(like_fla, False)
        if case.work == "delta_prefill":
            found["FlashInfer"] = flashinfer_delta
    return found
