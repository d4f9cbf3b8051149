"""What LLM.get_tokenizer returns."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, SupportsIndex, overload

from . import _core
from ._images import message_fields
from .inputs import Conversation

_LARGEST_ID = 2**31 - 1


class Tokenizer:
    """The model's own tokenizer and chat template, under the names that transformers gives them."""

    def __init__(self, processor: _core.Processor) -> None:
        self._processor = processor
        self._settings = processor.settings()

    def __len__(self) -> int:
        return int(self._settings["size"])

    @property
    def chat_template(self) -> str | None:
        return self._settings["chat_template"] or None

    @property
    def bos_token(self) -> str | None:
        return self._settings["bos"] or None

    @property
    def eos_token(self) -> str | None:
        return self._settings["eos"] or None

    @property
    def pad_token(self) -> str | None:
        return self._settings["pad"] or None

    @property
    def bos_token_id(self) -> int | None:
        return self._processor.find(self._settings["bos"])

    @property
    def eos_token_id(self) -> int | None:
        return self._processor.find(self._settings["eos"])

    @property
    def pad_token_id(self) -> int | None:
        return self._processor.find(self._settings["pad"])

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self._processor.encode(text, add_special_tokens)

    def decode(
        self, token_ids: int | Iterable[SupportsIndex], skip_special_tokens: bool = False
    ) -> str:
        ids = token_ids if isinstance(token_ids, Iterable) else [token_ids]
        return self._processor.decode([_checked_id(each) for each in ids], skip_special_tokens)

    @overload
    def convert_tokens_to_ids(self, tokens: str) -> int | None: ...
    @overload
    def convert_tokens_to_ids(self, tokens: list[str]) -> list[int | None]: ...
    def convert_tokens_to_ids(self, tokens: str | list[str]) -> int | None | list[int | None]:
        """None for a text that is no token."""
        if isinstance(tokens, str):
            return self._processor.find(tokens)
        return [self._processor.find(each) for each in tokens]

    @overload
    def convert_ids_to_tokens(self, ids: int) -> str | None: ...
    @overload
    def convert_ids_to_tokens(self, ids: Iterable[int]) -> list[str | None]: ...
    def convert_ids_to_tokens(self, ids: int | Iterable[int]) -> str | None | list[str | None]:
        """None for an id that has no token."""
        if isinstance(ids, Iterable):
            return [self.convert_ids_to_tokens(each) for each in ids]
        return self._processor.spelling(_checked_id(ids)) or None

    def apply_chat_template(
        self,
        conversation: Conversation | Sequence[Conversation],
        tools: Sequence[Mapping[str, Any]] | None = None,
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        tokenize: bool = True,
        **variables: Any,
    ) -> Any:
        """The ids or the text of the prompt that LLM.chat makes, or a list for several chats.

        As in transformers, an image is one placeholder, which LLM.generate expands.
        """
        for name in ("padding", "truncation", "max_length", "return_tensors", "return_dict"):
            if variables.pop(name, None):
                raise ValueError(f"{name} is not supported; the result is a plain list or a string")
        processor = self._processor
        if chat_template is not None:
            processor = processor.with_template(chat_template)
        apply = processor.encode_chat if tokenize else processor.render
        fields = {
            "tools": tools,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "chat_template_kwargs": variables,
        }
        if conversation and all(isinstance(each, list | tuple) for each in conversation):
            return [apply(fields | message_fields(each)) for each in conversation]
        return apply(fields | message_fields(conversation))


def _checked_id(token: SupportsIndex) -> int:
    number = operator.index(token)
    if not 0 <= number <= _LARGEST_ID:
        raise ValueError(f"a token id must be from 0 to {_LARGEST_ID}, not {number}")
    return number
