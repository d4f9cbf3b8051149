"""How to sample, with vLLM's names and defaults."""

import copy
from dataclasses import dataclass
from typing import Any

from . import _core


@dataclass
class StructuredOutputsParams:
    """What the output must match. Set one of the first six."""

    json: str | dict[str, Any] | None = None  # a JSON schema
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None  # EBNF
    json_object: bool | None = None
    structural_tag: str | None = None
    disable_any_whitespace: bool = False
    whitespace_pattern: str | None = None

    def __post_init__(self) -> None:
        kinds = [name for name in vars(self) if "whitespace" not in name]
        if sum(getattr(self, name) is not None for name in kinds) != 1:
            raise ValueError(f"set exactly one of {', '.join(kinds)}")


@dataclass(kw_only=True)
class SamplingParams:
    """Raises ValueError for a value that no model could serve."""

    n: int = 1  # outputs for each prompt
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 or -1 keeps all
    min_p: float = 0.0
    seed: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    max_tokens: int | None = 16  # None runs to the end of the context
    min_tokens: int = 0
    logprobs: int | None = None  # how many of the likeliest tokens to report, up to 20
    prompt_logprobs: int | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True  # changes nothing with a tokenizer.json
    include_stop_str_in_output: bool = False
    structured_outputs: StructuredOutputsParams | None = None
    logit_bias: dict[int, float] | None = None
    thinking_token_budget: int | None = None  # for a chat, with LLM(reasoning_parser=...)

    def __post_init__(self) -> None:
        if self.seed == -1:
            self.seed = None
        self.stop = [self.stop] if isinstance(self.stop, str) else self.stop or []
        if self.stop_token_ids is None:
            self.stop_token_ids = []
        if self.logprobs is True:
            self.logprobs = 1
        if self.prompt_logprobs is True:
            self.prompt_logprobs = 1
        _core.check_sampling(self._fields())

    def clone(self) -> "SamplingParams":
        return copy.deepcopy(self)

    def _fields(self) -> dict[str, Any]:
        """As a request to the server has them."""
        fields = dict(vars(self))
        if isinstance(self.structured_outputs, StructuredOutputsParams):
            fields["structured_outputs"] = vars(self.structured_outputs)
        return fields
