"""Random inputs, and plain references in FP64."""

import torch

E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]


def relative_error(got, expected):
    """Of the worst row, so that one wrong token or head cannot hide among the others."""
    assert got.shape == expected.shape
    got, expected = got.double(), expected.double().to(got.device)
    sizes = expected.norm(dim=-1)
    return ((got - expected).norm(dim=-1) / sizes.clamp_min(sizes.mean() / 4)).max().item()


def nibbles(packed):
    packed = packed.contiguous().view(torch.uint8).long()
    return torch.stack([packed & 15, packed >> 4], -1).flatten(-2)


def dequantize(tensors):
    """In FP32. test_linear.py holds this to the exporters' own dequantizers."""
    if "qweight" in tensors:
        values, zeros = (
            nibbles(tensors[name]).unflatten(1, (-1, 8))[..., AWQ_ORDER].flatten(1)
            for name in ("qweight", "qzeros")
        )
        groups = values.unflatten(0, (len(zeros), -1)) - zeros[:, None]
        return (groups * tensors["scales"].float()[:, None]).flatten(0, 1).T.contiguous()
    if tensors["weight"].dtype != torch.uint8:
        return tensors["weight"].float() * tensors["weight_scale"]
    table = torch.tensor(E2M1 + [-value for value in E2M1], device=tensors["weight"].device)
    scales = tensors["weight_scale"].float() * tensors["weight_scale_2"]
    return table[nibbles(tensors["weight"])] * scales.repeat_interleave(16, 1)


def random_weight(format, size_n, size_k):
    def random_bytes(*shape):
        return torch.randint(256, shape, dtype=torch.uint8)

    scale = 0.01 * (1 + torch.rand(()))
    if format == "fp8":
        return {
            "weight": torch.randn(size_n, size_k).to(torch.float8_e4m3fn),
            "weight_scale": scale,
        }
    if format == "nvfp4":
        return {
            "weight": random_bytes(size_n, size_k // 2),
            "weight_scale": (3 * torch.rand(size_n, size_k // 16)).to(torch.float8_e4m3fn),
            "weight_scale_2": scale,
        }
    return {
        "qweight": random_bytes(size_k, size_n // 2).view(torch.int32),
        "qzeros": random_bytes(size_k // 128, size_n // 2).view(torch.int32),
        "scales": (torch.rand(size_k // 128, size_n) / 100).half(),
    }


def delta_inputs(device, batch, length, key_heads=2, heads=6, sequences=None):
    tokens = (batch, length)
    inputs = {
        "q": torch.randn(*tokens, key_heads, 128).bfloat16(),
        "k": torch.randn(*tokens, key_heads, 128).bfloat16(),
        "v": torch.randn(*tokens, heads, 128).bfloat16(),
        "g": -torch.rand(*tokens, heads) * torch.logspace(-3, 0, heads),
        "beta": torch.rand(*tokens, heads).bfloat16(),
        "initial_state": 0.1 * torch.randn(sequences or batch, heads, 128, 128),
    }
    return {name: tensor.to(device) for name, tensor in inputs.items()}


def delta_rule(q, k, v, g, beta, initial_state=None, starts=None, normalize=True, scale=128**-0.5):
    batch, length, heads, _ = v.shape
    q, k, v, g, beta = (each.double().cpu().flatten(0, 1) for each in (q, k, v, g, beta))
    if normalize:
        q, k = (each / (each.square().sum(-1, keepdim=True) + 1e-6).sqrt() for each in (q, k))
    q, k = (each.repeat_interleave(heads // each.shape[1], 1) for each in (q, k))
    starts = starts or range(0, batch * length + 1, length)
    states = torch.zeros(len(starts) - 1, heads, 128, 128, dtype=torch.float64)
    if initial_state is not None:
        states.copy_(initial_state)
    out = torch.zeros_like(v)
    for state, start, end in zip(states, starts, starts[1:], strict=False):
        for t in range(start, end):
            state *= g[t].exp()[:, None, None]
            delta = beta[t, :, None, None] * (v[t, :, None] - k[t, :, None] @ state)
            state.baddbmm_(k[t, :, :, None], delta)
            out[t] = scale * (q[t, :, None] @ state)[:, 0]
    return out.view(batch, length, heads, 128), states


def triangles(device, starts, heads, size):
    """A [1, T, heads, size], with the inverse of I + A for each chunk."""
    a = torch.zeros(1, starts[-1], heads, size)
    inverse = torch.zeros_like(a, dtype=torch.float64)
    for start, end in zip(starts, starts[1:], strict=False):
        for first in range(start, end, size):
            rows = min(size, end - first)
            keys = torch.nn.functional.normalize(torch.randn(heads, rows, 16) + 1, dim=-1)
            lower = (torch.rand(heads, rows, 1) * keys @ keys.mT).tril(-1)
            a[0, first : first + rows, :, :rows] = lower.transpose(0, 1)
            exact = torch.linalg.inv(torch.eye(rows) + lower.double())
            inverse[0, first : first + rows, :, :rows] = exact.transpose(0, 1)
    return a.to(device), inverse
