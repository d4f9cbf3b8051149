"""The forms of a prompt."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict


class _Options(TypedDict, total=False):
    cache_salt: str  # only prompts with the same salt share cached prefixes
    multi_modal_data: Mapping[str, Any]  # {"image": one or a list}, one for each placeholder
    mm_processor_kwargs: Mapping[str, Any]


class TextPrompt(_Options):
    prompt: str


class TokensPrompt(_Options):
    prompt_token_ids: list[int]


PromptType = str | list[int] | TextPrompt | TokensPrompt
Conversation = Sequence[Mapping[str, Any]]
