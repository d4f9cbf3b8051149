"""transformers' Qwen3.5 on dequantized weights, exact or at the engine's default precision."""

import functools

import torch
from hybrid_checkpoint import E4M3_MAX, PREFIX, modules_of, text_config, to_e4m3
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface, Qwen3_5TextConfig, Qwen3_5TextModel

LOGIT_ROWS = 1024  # at a time: all 8192 would take 8 GB


def attend(module, query, key, value, _mask, scaling, **_):
    """Causal attention that can round the keys and values, as an FP8 cache does."""
    if module.fp8_cache:
        key, value = to_e4m3(key).to(key.dtype), to_e4m3(value).to(value.dtype)
    key, value = (x.repeat_interleave(module.num_key_value_groups, 1) for x in (key, value))
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        mixed = torch.nn.functional.scaled_dot_product_attention(
            query, key, value, is_causal=True, scale=scaling
        )
    return mixed.transpose(1, 2), None


AttentionInterface.register("oracle", attend)


class Reference:
    """Computes in the type of the weights. The modules in `input_scales` have their inputs rounded
    to E4M3 at the prompt's positions."""

    def __init__(self, size, weights, input_scales=None, fp8_cache=False, rope_theta=None):
        config = Qwen3_5TextConfig(**text_config(size), attn_implementation="oracle")
        if rope_theta is not None:
            config.rope_parameters["rope_theta"] = rope_theta
        with torch.device("meta"):
            self.model = Qwen3_5TextModel(config).eval()
        parameters = {name.removeprefix(PREFIX): value for name, value in weights.items()}
        self.head = parameters.pop("lm_head.weight")
        self.model.load_state_dict(parameters, assign=True)
        self.model.rotary_emb = type(self.model.rotary_emb)(config).to(self.head.device)
        self.model.layers[-1].self_attn.fp8_cache = fp8_cache
        self.prompt_length = 0
        for module, scale in (input_scales or {}).items():
            self.before(module, functools.partial(self.round_prompt, scale))

    def before(self, module, change):
        submodule = self.model.get_submodule(module.removeprefix(PREFIX))
        submodule.register_forward_pre_hook(lambda _, inputs: change(inputs[0]))

    def round_prompt(self, scale, inputs):
        prompt, generated = inputs[:, : self.prompt_length], inputs[:, self.prompt_length :]
        rounded = to_e4m3(prompt.float() / scale).float() * scale
        return torch.cat([rounded.to(inputs.dtype), generated], 1)

    @torch.no_grad()
    def hidden_states(self, ids):
        tokens = torch.tensor([ids], device=self.head.device)
        with torch.backends.cudnn.flags(enabled=False):  # Its FP32 convolution is really TF32.
            return self.model(tokens, use_cache=False).last_hidden_state[0]

    def logprobs(self, sequences):
        """Of the tokens that the server scored, all in one row."""
        found = []
        for sequence in sequences:
            self.prompt_length = sequence.prompt_length
            count = len(sequence.logprobs)
            states = self.hidden_states(sequence.ids)[-count - 1 : -1]
            targets = torch.tensor(sequence.ids[-count:], device=states.device)
            for rows, tokens in zip(
                states.split(LOGIT_ROWS), targets.split(LOGIT_ROWS), strict=True
            ):
                found.append(
                    (rows @ self.head.T).float().log_softmax(-1).gather(1, tokens[:, None])
                )
        return torch.cat(found)[:, 0].cpu()


def calibrate(size, tensors, weights, ids):
    """The input scale of each FP8 module: the largest input that `ids` give it, over 448."""
    reference = Reference(size, weights)
    scales = {}

    def record(module, inputs):
        scales[module] = inputs.abs().max() / E4M3_MAX

    for module in modules_of(tensors, torch.float8_e4m3fn):
        reference.before(module, functools.partial(record, module))
    reference.hidden_states(ids)
    return scales
