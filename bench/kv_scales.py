"""What the scales that Nybble derives for an FP8 cache lose on a real model's keys and values.

    python bench/kv_scales.py HuggingFaceTB/SmolLM2-135M-Instruct /usr/share/common-licenses/GPL-3

Beside them: a scale of 1, and one calibrated on this very text. Needs torch and transformers, and a
model of the Llama or Qwen3 family.
"""

import argparse
import math
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

E4M3_MAX = 448.0


def scale_for(bound: float) -> float:
    return float(2 ** math.ceil(math.log2(bound * 1.125 / E4M3_MAX)))


def output_bound(weight: torch.Tensor, gains: torch.Tensor) -> float:
    return float((weight * gains).norm(dim=1).max()) * math.sqrt(len(gains))


def losses(exact: torch.Tensor, scale: float) -> tuple[float, ...]:
    """The largest size in E4M3's units, the shares that flush to zero of the elements and of their
    squares, and the relative error."""
    scaled = exact / scale
    stored = scaled.clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn).float()
    flushed = (stored == 0) & (scaled != 0)
    return (
        float(scaled.abs().max()),
        float(flushed.float().mean()),
        float(scaled[flushed].square().sum() / scaled.square().sum()),
        float((stored - scaled).norm() / scaled.norm()),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--tokens", type=int, default=1024)
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    ids = AutoTokenizer.from_pretrained(arguments.model).encode(arguments.text.read_text())
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32).model
    cache = model(torch.tensor([ids[: arguments.tokens]]), use_cache=True).past_key_values

    found: dict[tuple[str, str], list[tuple[float, ...]]] = {}
    for layer, cached in zip(model.layers, cache.layers, strict=True):
        attention, gains = layer.self_attn, layer.input_layernorm.weight
        if hasattr(attention, "k_norm"):
            key_bound = float(attention.k_norm.weight.abs().max()) * math.sqrt(attention.head_dim)
        else:
            key_bound = math.sqrt(2) * output_bound(attention.k_proj.weight, gains)
        value_bound = output_bound(attention.v_proj.weight, gains)
        for name, exact, bound in (
            ("keys", cached.keys, key_bound),
            ("values", cached.values, value_bound),
        ):
            calibrated = scale_for(float(exact.abs().max()))
            scales = {"derived": scale_for(bound), "1": 1.0, "calibrated": calibrated}
            for kind, scale in scales.items():
                found.setdefault((name, kind), []).append(losses(exact, scale))

    print("In the worst layer for each column:")
    print(f"{'':8}{'scale':12}{'largest':>9}{'flushed':>10}{'their squares':>15}{'error':>9}")
    for (name, kind), layers in found.items():
        largest, flushed, squares, error = map(max, zip(*layers, strict=True))
        print(f"{name:8}{kind:12}{largest:9.1f}{flushed:10.3%}{squares:15.1e}{error:9.3%}")


if __name__ == "__main__":
    main()
