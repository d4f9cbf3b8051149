"""/v1/completions through the official client."""

from concurrent.futures import ThreadPoolExecutor
from statistics import mean

import pytest
from harness import TEXT

PROMPT = "The for statement"
END_TOKEN = 1002


def streamed_text(chunks, index=0):
    return "".join(c.text for chunk in chunks for c in chunk.choices if c.index == index)


def test_greedy_text_matches_transformers(server, expected, tokenizer):
    reply = server.complete(expected["ids"][:70], {"return_token_ids": True}, max_tokens=6)
    choice = reply.choices[0]
    assert choice.token_ids == expected["greedy_after_70"][:6]
    assert choice.prompt_token_ids == expected["ids"][:70]
    assert choice.text == tokenizer.decode(choice.token_ids)
    assert choice.finish_reason == "length"
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (70, 76)


def test_echoed_logprobs_match_transformers(server, expected):
    choice = server.complete(expected["text"], echo=True, logprobs=1, max_tokens=0).choices[0]
    scores = choice.logprobs
    assert choice.text == "".join(scores.tokens) == expected["text"]
    assert scores.token_logprobs[0] is None
    pairs = zip(scores.token_logprobs[1:], expected["logprobs"], strict=True)
    assert mean(abs(ours - theirs) for ours, theirs in pairs) < 0.03
    for token, offset in zip(scores.tokens, scores.text_offset, strict=True):
        assert choice.text.startswith(token, offset)


def test_scoring_as_lm_eval_does_it(server, expected):
    context = expected["ids"][:70]
    prompts = [context + expected["greedy_after_70"][:3], context + [7, 7, 7], [5]]
    reply = server.complete(
        prompts, echo=True, logprobs=1, max_tokens=1, logit_bias={END_TOKEN: 100}
    )
    assert [choice.index for choice in reply.choices] == [0, 1, 2]
    greedy = []
    for prompt, choice in zip(prompts, reply.choices, strict=True):
        scores = choice.logprobs
        assert choice.finish_reason == "stop"
        assert len(scores.token_logprobs) == len(prompt) + 1
        pairs = zip(scores.token_logprobs[70:-1], scores.top_logprobs[70:-1], strict=True)
        greedy.append([value == max(top.values()) for value, top in pairs])
    assert all(greedy[0])
    assert not all(greedy[1])


def test_prompt_logprobs_give_ranks(server, expected, tokenizer):
    ids = expected["ids"][:12]
    positions = server.complete(ids, {"prompt_logprobs": 2}).choices[0].prompt_logprobs
    assert positions[0] is None
    for token, position, reference in zip(
        ids[1:], positions[1:], expected["logprobs"][:11], strict=True
    ):
        entry = position[str(token)]
        assert entry["logprob"] == pytest.approx(reference, abs=0.1)
        assert entry["decoded_token"] == tokenizer.decode([token])
        assert sorted(other["rank"] for other in position.values()) == sorted({1, 2, entry["rank"]})


def test_streamed_equals_unstreamed(server):
    fields = {"n": 2, "seed": 3, "temperature": 1, "echo": True, "logprobs": 2}
    whole = server.complete([PROMPT, "A class"], **fields)
    fields |= {"stream": True, "stream_options": {"include_usage": True}}
    chunks = list(server.complete([PROMPT, "A class"], **fields))
    assert chunks[-1].choices == []
    assert chunks[-1].usage == whole.usage
    assert len({choice.text for choice in whole.choices}) == 4
    for choice in whole.choices:
        pieces = [c for chunk in chunks for c in chunk.choices if c.index == choice.index]
        assert streamed_text(chunks, choice.index) == choice.text
        assert [piece.finish_reason for piece in pieces if piece.finish_reason] == ["length"]
        for name, values in choice.logprobs:
            assert [v for piece in pieces for v in getattr(piece.logprobs, name)] == values


def test_a_stream_never_splits_a_character(server, tokenizer):
    halves = tokenizer.encode("é").ids
    assert len(halves) == 2
    fields = {
        "extra": {"return_token_ids": True},
        "logit_bias": dict.fromkeys(halves, 100),
        "frequency_penalty": 2,  # so that the two take turns
        "max_tokens": 30,
    }
    choice = server.complete(PROMPT, **fields).choices[0]
    assert "é" in choice.text
    assert choice.text == tokenizer.decode(choice.token_ids)
    assert streamed_text(server.complete(PROMPT, stream=True, **fields)) == choice.text


@pytest.mark.parametrize("keep", [False, True])
def test_a_stop_string_may_span_tokens(server, keep):
    free = server.complete(PROMPT, max_tokens=20, logprobs=0).choices[0]
    boundary = free.logprobs.text_offset[8]
    stop = free.text[boundary - 2 : boundary + 2]
    fields = {"extra": {"include_stop_str_in_output": keep}, "max_tokens": 20, "stop": [stop, "§"]}
    choice = server.complete(PROMPT, **fields).choices[0]
    assert choice.text == free.text[: free.text.index(stop)] + (stop if keep else "")
    assert (choice.finish_reason, choice.stop_reason) == ("stop", stop)
    assert streamed_text(server.complete(PROMPT, stream=True, **fields)) == choice.text


def test_end_tokens(server):
    def tokens(**extra):
        reply = server.complete(PROMPT, extra, max_tokens=5, logit_bias={END_TOKEN: 100})
        return reply.usage.completion_tokens

    assert tokens() == 1
    assert tokens(min_tokens=2) == 3
    assert tokens(ignore_eos=True) == 5
    choice = server.complete(PROMPT, {"stop_token_ids": [9]}, logit_bias={9: 100}).choices[0]
    assert (choice.finish_reason, choice.stop_reason) == ("stop", 9)


def test_sampling_fields_reach_the_engine(server):
    def text(**extra):
        return server.complete(PROMPT, {"temperature": 1.5, "seed": 1, **extra}).choices[0].text

    greedy = text(temperature=0)
    assert text() == text() != greedy
    assert text(seed=-2) != text()
    assert text(top_k=1) == text(top_p=1e-6) == text(min_p=1) == greedy
    assert text(temperature=0, repetition_penalty=0.02) != greedy


def test_concurrent_requests_get_what_they_get_alone(server, expected):
    def answer(length):
        choice = server.complete(expected["ids"][:length], max_tokens=8, logprobs=0).choices[0]
        return choice.text, choice.logprobs.token_logprobs

    lengths = range(1, 73, 3)  # three times --max-num-seqs
    with ThreadPoolExecutor(len(lengths)) as pool:
        together = list(pool.map(answer, lengths))
    assert together == [answer(length) for length in lengths]


def test_token_ids_work_with_dummy_weights_and_no_tokenizer(start_server, sample, tmp_path):
    for name in ("config.json", "hf_quant_config.json"):
        (tmp_path / name).write_bytes((sample / name).read_bytes())
    dummy = start_server(tmp_path, "--load-format", "dummy", "--max-model-len", "256")
    fields = {"extra": {"ignore_eos": True}, "max_tokens": 4, "echo": True, "logprobs": 3}
    choice = dummy.complete([1, 2, 3], **fields).choices[0]
    assert choice.text == ""
    assert len(choice.logprobs.token_logprobs) == 7
    assert all(len(top) >= 3 for top in choice.logprobs.top_logprobs[1:])
    assert len(list(dummy.complete([1, 2, 3], stream=True, **fields))) == 4
    assert "--tokenizer" in dummy.refusal(TEXT, {"prompt": "text"})
