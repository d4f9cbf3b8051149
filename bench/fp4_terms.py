"""What it costs a trained model to take its activations as a sum of NVFP4 terms.

    python bench/fp4_terms.py HuggingFaceTB/SmolLM2-135M-Instruct LICENSE

Runs the model in transformers, in FP32, and rounds the input of every linear layer of the decoder
as the kernels do. Prints the relative error of the layers' outputs over all tokens, that of the
worst token of any layer, and the divergence of the model's predictions.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

Rounding = Callable[[torch.Tensor], torch.Tensor]


def to_e4m3(x: torch.Tensor) -> torch.Tensor:
    return x.clamp(-448, 448).to(torch.float8_e4m3fn).float()


def to_e2m1(x: torch.Tensor) -> torch.Tensor:
    step = torch.where(x.abs() < 2, 0.5, torch.where(x.abs() < 4, 1.0, 2.0))
    return ((x / step).round() * step).clamp(-6, 6)


def token_scale(x: torch.Tensor, exponent: int) -> torch.Tensor:
    return torch.exp2(x.abs().amax(-1, keepdim=True).log2().floor() - exponent)


def nvfp4_terms(terms: int, x: torch.Tensor) -> torch.Tensor:
    scale = token_scale(x, 10)
    rest = (x / scale).reshape(*x.shape[:-1], -1, 16)
    for _ in range(terms):
        block = to_e4m3(rest.abs().amax(-1, keepdim=True) / 6)
        rest = rest - to_e2m1(rest * (1 / block).nan_to_num(posinf=0)) * block
    return x - rest.flatten(-2) * scale


def fp8_by_token(x: torch.Tensor) -> torch.Tensor:
    scale = token_scale(x, 7)
    return to_e4m3(x / scale) * scale


def to_bf16(x: torch.Tensor) -> torch.Tensor:
    return x.bfloat16().float()


ROUNDINGS: dict[str, Rounding] = {
    "BF16": to_bf16,
    "3 terms": partial(nvfp4_terms, 3),
    "BF16, 3 terms": lambda x: nvfp4_terms(3, to_bf16(x)),
    "FP8 by token": fp8_by_token,
    "2 terms": partial(nvfp4_terms, 2),
    "1 term": partial(nvfp4_terms, 1),
}


def run(model: Any, ids: torch.Tensor, rounding: Rounding) -> tuple[torch.Tensor, torch.Tensor]:
    """The log-probabilities, and each layer's relative error for each token."""
    errors = []

    def round_input(layer: Any, arguments: tuple[torch.Tensor], y: torch.Tensor) -> torch.Tensor:
        rounded = torch.nn.functional.linear(rounding(arguments[0]), layer.weight)
        errors.append((rounded - y).norm(dim=-1) / y.norm(dim=-1))
        return rounded

    layers = [each for each in model.model.modules() if isinstance(each, torch.nn.Linear)]
    hooks = [layer.register_forward_hook(round_input) for layer in layers]
    logprobs = model(ids).logits.log_softmax(-1)
    for hook in hooks:
        hook.remove()
    return logprobs, torch.cat(errors)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--tokens", type=int, default=512)
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    tokenizer: Any = AutoTokenizer.from_pretrained(arguments.model)
    model: Any = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    ids = tokenizer(arguments.text.read_text(), return_tensors="pt").input_ids
    ids = ids[:, : arguments.tokens]
    exact = model(ids).logits.log_softmax(-1)

    print(f"{'Activations':14} {'Mean error':>10} {'Worst':>8} {'Divergence':>10}")
    for name, rounding in ROUNDINGS.items():
        logprobs, errors = run(model, ids, rounding)
        divergence = (exact.exp() * (exact - logprobs)).sum(-1).mean()
        print(f"{name:14} {errors.mean():10.5f} {errors.max():8.5f} {divergence:10.2e}")


if __name__ == "__main__":
    main()
