"""A field of vLLM's or OpenAI's that changes the answer is honoured, or refused by name."""

import json

import pytest
import tokenizers
from harness import CHAT, TEXT, TOY, UNSEEDED, failure, nybble, running_server
from shards import copy_fixture

HELLO = [{"role": "user", "content": "Hello"}]
PROMPTS = {TEXT: {"prompt": "Hello"}, CHAT: {"messages": HELLO}}


def reply_to(server, path=TEXT, **fields):
    return server.post(path, {**PROMPTS[path], "max_tokens": 3, "temperature": 0, **fields})


def tokens_of(server, path=TEXT, **fields):
    return reply_to(server, path, return_token_ids=True, **fields)["choices"][0]["token_ids"]


@pytest.mark.parametrize("path", PROMPTS)
@pytest.mark.parametrize(
    ("name", "value"),
    {
        "repetition_detection": {"max_pattern_size": 4, "min_count": 2},
        "logprob_token_ids": [1, 2],
        "watermarking": True,
        "vllm_xargs": {"a": 1},
        "kv_transfer_params": {"do_remote_decode": True},
        "ec_transfer_params": {"a": 1},
        "return_weight_versions": True,
        "verbosity": "low",
        "modalities": ["text", "audio"],
        "moderation": {"model": "a"},
        "function_call": {"name": "f"},
        "guided_whitespace_pattern": " ",
        "truncation_side": "middle",
        "request_id": "a" * 1025,
    }.items(),
    ids=lambda value: str(value)[:20],
)
def test_what_is_not_done_is_refused_by_name(toy, path, name, value):
    assert toy.refusal(path, {**PROMPTS[path], name: value}).startswith(name)


def test_a_text_completion_has_no_reasoning_to_limit(toy):
    assert toy.request(TEXT, {"prompt": [1], "thinking_token_budget": 4})[0] == 400


@pytest.mark.parametrize("path", PROMPTS)
def test_values_that_ask_for_nothing_pass(toy, path):
    nothing = {"repetition_detection": {"max_pattern_size": 0}, "logprob_token_ids": []}
    nothing |= {"watermarking": False, "verbosity": "medium", "modalities": ["text"]}
    nothing |= {"function_call": "none", "thinking_token_budget": -1, "user": "a", "store": False}
    assert tokens_of(toy, path, **nothing) == tokens_of(toy, path)


def test_tokens_can_go_by_their_ids(toy):
    fields = {"return_tokens_as_token_ids": True, "return_token_ids": True}
    choice = reply_to(toy, logprobs=1, echo=True, **fields)["choices"][0]
    labels = [f"token_id:{token}" for token in choice["prompt_token_ids"] + choice["token_ids"]]
    assert choice["logprobs"]["tokens"] == labels
    assert list(choice["logprobs"]["top_logprobs"][-1]) == labels[-1:]
    choice = reply_to(toy, CHAT, logprobs=True, top_logprobs=1, **fields)["choices"][0]
    for token, position in zip(choice["token_ids"], choice["logprobs"]["content"], strict=True):
        assert position["token"] == position["top_logprobs"][0]["token"] == f"token_id:{token}"


def test_a_reply_carries_the_requests_id_and_the_prompts_text(toy):
    assert reply_to(toy, request_id='a"\n')["id"] == 'cmpl-a"\n'
    reply = reply_to(toy, CHAT, request_id="b", return_prompt_text=True)
    assert reply["id"] == "chatcmpl-b"
    assert reply["prompt_text"] == "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"


def test_truncation_keeps_the_side_that_is_asked_for_and_the_added_tokens(start_server, tmp_path):
    copy = copy_fixture(TOY, tmp_path)
    reference = tokenizers.Tokenizer.from_file(str(copy / "tokenizer.json"))
    special = [(name, reference.token_to_id(name)) for name in ("<|im_start|>", "<|im_end|>")]
    reference.post_processor = tokenizers.processors.TemplateProcessing(
        single="<|im_start|> $A <|im_end|>", special_tokens=special
    )
    reference.save(str(copy / "tokenizer.json"))
    served = start_server(copy)

    def kept(prompt, count, **fields):
        fields |= {"truncate_prompt_tokens": count, "return_token_ids": True}
        return reply_to(served, prompt=prompt, **fields)["choices"][0]["prompt_token_ids"]

    text = "one two three four five six"
    for side in ("left", "right"):
        reference.enable_truncation(5, direction=side)
        for add in (True, False):
            wanted = reference.encode(text, add_special_tokens=add).ids
            assert kept(text, 5, truncation_side=side, add_special_tokens=add) == wanted
    assert kept(text, 5) == kept(text, 5, truncation_side="left")
    assert kept([1, 2, 3, 4, 5, 6], 2, truncation_side="right") == [1, 2]
    assert kept([special[0][1], 2, 3], 2) == [2, 3]
    assert len(kept(text, 1)) == 1


def test_a_bias_beyond_100_is_clamped(toy):
    assert tokens_of(toy, logit_bias={7: 1000}) == [7, 7, 7]
    both = tokens_of(toy, logit_bias={7: 100, 8: 100})
    for bias in ({7: 1e9, 8: 101}, {7: 101, 8: 1e9}):
        assert tokens_of(toy, logit_bias=bias) == both


def test_a_streams_first_piece_has_the_prompts_logprobs(toy):
    first, *later = toy.complete("Hello", {"prompt_logprobs": 0}, max_tokens=3, stream=True)
    whole = reply_to(toy, prompt_logprobs=0)["choices"][0]
    assert first.choices[0].prompt_logprobs == whole["prompt_logprobs"]
    assert not any(hasattr(chunk.choices[0], "prompt_logprobs") for chunk in later)


def test_lists_longer_than_a_piece_arrive_whole(toy):
    prompt = list(range(1, 301))
    fields = {"echo": True, "logprobs": 20, "max_tokens": 2, "extra": {"ignore_eos": True}}
    whole = toy.complete([prompt, prompt], **fields).choices
    assert whole[0].logprobs == whole[1].logprobs
    chunks = list(toy.complete(prompt, stream=True, **fields))
    for name, values in whole[0].logprobs:
        assert len(values) == 302
        assert [v for chunk in chunks for v in getattr(chunk.choices[0].logprobs, name)] == values


def test_unseeded_samples_differ_from_start_to_start():
    def sample(*flags):
        with running_server(TOY, "--max-model-len", "64", *flags, settings=UNSEEDED) as served:
            return tokens_of(served, temperature=100, max_tokens=16, ignore_eos=True)

    assert sample() != sample()
    assert sample("--seed", "0") == sample("--seed", "0")


def test_a_seed_of_minus_one_is_none(toy):
    fields = {"seed": -1, "temperature": 100, "max_tokens": 16, "ignore_eos": True}
    assert tokens_of(toy, **fields) != tokens_of(toy, **fields)


CONFIG = {"temperature": 0, "presence_penalty": -2, "frequency_penalty": -2, "max_new_tokens": 8}


@pytest.mark.parametrize("by_flag", [False, True])
def test_a_generation_config_is_read_the_same_wherever_it_is(start_server, toy, tmp_path, by_flag):
    copy = copy_fixture(TOY, tmp_path)
    unread = {"do_sample": False, "num_beams": 4, "transformers_version": "5"}
    config = {**CONFIG, **unread, "skip_special_tokens": False, "eos_token_id": 383}
    (copy / "generation_config.json").write_text(json.dumps(config))
    served = start_server(TOY, "--generation-config", copy) if by_flag else start_server(copy)
    assert "are not read, as in vLLM: do_sample, num_beams\n" in served.log()
    unset = {"temperature": None, "max_tokens": None, "ignore_eos": True}
    for path in PROMPTS:
        wanted = tokens_of(toy, path, max_tokens=20, ignore_eos=True, **CONFIG)
        assert tokens_of(served, path, **unset) == wanted[:8]
        assert tokens_of(served, path, **unset | {"max_tokens": 20}) == wanted
        neutral = tokens_of(toy, path, max_tokens=8, ignore_eos=True)
        assert neutral != wanted[:8]
        assert tokens_of(served, path, presence_penalty=0, frequency_penalty=0, **unset) == neutral
    assert served.client.responses.create(model="sample", input="Hello").usage.output_tokens == 8
    choice = reply_to(served, logit_bias={383: 100}, ignore_eos=True)["choices"][0]
    assert choice["text"] == "<|im_end|>" * 3


def test_run_reads_the_generation_config_too(toy, tmp_path):
    copy = copy_fixture(TOY, tmp_path)
    (copy / "generation_config.json").write_text(json.dumps(CONFIG))
    wanted = reply_to(toy, CHAT, max_tokens=8, **CONFIG)["choices"][0]["message"]["content"]
    assert nybble("run", copy, "-p", "Hello").stdout == wanted + "\n"


def test_a_flag_cannot_add_an_end_token_silently():
    flag = "--override-generation-config.eos_token_id=5"
    assert "eos_token_id is 5" in failure("serve", TOY, "--port", "0", flag, status=1)
