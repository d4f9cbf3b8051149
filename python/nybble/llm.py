"""vLLM's offline API."""

import contextlib
import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import Any

from . import _core
from .inputs import PromptType
from .outputs import CompletionOutput, Logprob, RequestOutput
from .sampling_params import SamplingParams

Conversation = Sequence[Mapping[str, Any]]
_Fields = dict[str, Any]


class LLM:
    """A loaded model. Deleting it frees the device. Calls from several threads share batches.

    `model` is a folder or a Hugging Face id. The keywords are the flags of `nybble serve`, with
    underscores: `max_model_len=32768`, `enforce_eager=True`, `quantize="nvfp4"`.
    """

    def __init__(self, model: str | os.PathLike[str], **flags: Any) -> None:
        if isinstance(flags.get("hf_token"), bool):  # True asks for the saved one, the default
            del flags["hf_token"]
        if flags.get("dtype") is not None:
            flags["dtype"] = str(flags["dtype"]).removeprefix("torch.")
        flags["model"] = model
        self._model = _core.Model({name: _flag_value(value) for name, value in flags.items()})
        self._request_ids = itertools.count()

    def get_default_sampling_params(self) -> SamplingParams:
        """From the checkpoint's generation_config.json, for a call that gives none."""
        return SamplingParams(**self._model.default_sampling())

    def generate(
        self,
        prompts: PromptType | Sequence[PromptType],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool | Callable[..., Any] = True,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Continues each prompt, with no chat template. Results are in the order of the prompts."""
        shared = _tokenization_fields(tokenization_kwargs)
        requests = [shared | _prompt_fields(prompt) for prompt in _prompt_list(prompts)]
        return self._run(requests, sampling_params, use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: bool | Callable[..., Any] = True,
        *,
        chat_template: None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answers one conversation, or each of a list. Tool calls stay in the text."""
        if chat_template is not None:
            raise ValueError("give chat_template to LLM(), not to chat()")
        shared = _tokenization_fields(tokenization_kwargs) | {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "tools": tools,
            "chat_template_kwargs": chat_template_kwargs,
        }
        if not isinstance(messages, list | tuple):
            raise TypeError(f"messages must be a list, not a {type(messages).__name__}")
        several = all(isinstance(each, list | tuple) for each in messages)
        requests = [shared | {"messages": each} for each in (messages if several else [messages])]
        return self._run(requests, sampling_params, use_tqdm)

    def _run(
        self,
        requests: list[_Fields],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None,
        use_tqdm: bool | Callable[..., Any],
    ) -> list[RequestOutput]:
        if sampling_params is None:
            sampling_params = self.get_default_sampling_params()
        params = _params_list(sampling_params, len(requests))
        fields = [each._fields() | request for each, request in zip(params, requests, strict=True)]
        if callable(use_tqdm):
            with contextlib.closing(use_tqdm(total=len(fields), desc="Processed prompts")) as bar:
                answers = self._model.generate(fields, False, bar.update)
        else:
            answers = self._model.generate(fields, bool(use_tqdm), None)
        return [
            _request_output(str(next(self._request_ids)), answer, each.detokenize)
            for answer, each in zip(answers, params, strict=True)
        ]


def _flag_value(value: Any) -> Any:
    if value is None or isinstance(value, int | float | Mapping | list | tuple | set):
        return value
    return os.fsdecode(value) if isinstance(value, os.PathLike) else str(value)


def _prompt_list(prompts: Any) -> Sequence[Any]:
    if hasattr(prompts, "tolist"):
        prompts = prompts.tolist()
    if isinstance(prompts, str | bytes) or not isinstance(prompts, Sequence):
        return [prompts]
    return [prompts] if prompts and isinstance(prompts[0], Integral) else prompts


def _prompt_fields(prompt: Any) -> _Fields:
    if isinstance(prompt, str):
        return {"prompt": prompt}
    if isinstance(prompt, Mapping):
        return _only(prompt, ["prompt", "prompt_token_ids", "cache_salt"], "a prompt")
    if isinstance(prompt, list | tuple) or hasattr(prompt, "tolist"):
        return {"prompt_token_ids": prompt}
    raise TypeError(
        f"a prompt must be a string, a list of token ids or a dict, not a {type(prompt).__name__}"
    )


def _tokenization_fields(given: Mapping[str, Any] | None) -> _Fields:
    names = ["add_special_tokens", "truncate_prompt_tokens", "truncation_side"]
    return _only(given or {}, names, "tokenization_kwargs")


def _only(given: Mapping[str, Any], names: list[str], what: str) -> _Fields:
    for name, value in given.items():
        if name not in names and value is not None:
            raise ValueError(f"{what} cannot have {name!r}; it may have {', '.join(names)}")
    return {name: given[name] for name in names if name in given}


def _params_list(given: Any, count: int) -> list[SamplingParams]:
    params = list(given) if isinstance(given, Sequence) else [given] * count
    for each in params:
        if not isinstance(each, SamplingParams):
            raise TypeError(f"sampling_params must be nybble.SamplingParams, not {type(each)}")
    if len(params) != count:
        raise ValueError(f"there are {count} prompts and {len(params)} sampling_params")
    return params


def _request_output(request_id: str, answer: _Fields, detokenize: bool) -> RequestOutput:
    def by_token(positions: list[Any]) -> list[dict[int, Logprob]]:
        return [
            {
                token: Logprob(logprob, rank, text if detokenize else None)
                for token, logprob, rank, text in entries
            }
            for entries in positions
        ]

    outputs = []
    for index, choice in enumerate(answer.pop("outputs")):
        output = CompletionOutput(index=index, cumulative_logprob=None, **choice)
        if (positions := choice["logprobs"]) is not None:
            output.logprobs = by_token(positions)
            output.cumulative_logprob = sum((entries[0][1] for entries in positions), 0.0)
        if not detokenize:
            output.text = ""
        outputs.append(output)
    if answer["prompt_logprobs"] is not None:
        answer["prompt_logprobs"] = [None, *by_token(answer["prompt_logprobs"])]
    return RequestOutput(request_id=request_id, outputs=outputs, **answer)
