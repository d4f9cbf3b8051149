"""`nybble eval`, on the fixtures. tests/oracle compares it with transformers on a real model."""

import json
import math

import pytest
from harness import FIXTURES, nybble
from shards import copy_fixture, edit_json

WIDE = FIXTURES / "llama-tied-fp16"
EXPECTED = json.loads((WIDE / "expected.json").read_text())
LINES = "Zoë waits at the pier.\nThe fog lifts at 7 \U0001f32b.\n\nThe goat comes too.\n"


@pytest.fixture
def evaluate(tmp_path):
    def run(model, *flags, text=EXPECTED["text"], status=0):
        file = tmp_path / "mon texte.txt"
        file.write_bytes(text if isinstance(text, bytes) else text.encode())
        flags = "--device", "cpu", "--threads", "1", "--text", file, *flags
        return nybble("eval", model, *flags, status=status)

    return run


@pytest.fixture
def report(evaluate):
    return lambda *arguments, **text: json.loads(evaluate(*arguments, "--json", **text).stdout)


def edit_tokenizer(folder, change):
    folder = copy_fixture(WIDE, folder)
    edit_json(folder / "tokenizer.json", change)
    return folder


def test_perplexity_is_that_of_transformers(report):
    logprobs = EXPECTED["logprobs"]
    whole = report(WIDE)
    assert (whole["tokens"], whole["windows"]) == (len(logprobs), 1)
    assert whole["perplexity"]["value"] == pytest.approx(
        math.exp(-sum(logprobs) / len(logprobs)), rel=0.003
    )
    start = report(WIDE, "--max-tokens", "41")["perplexity"]["value"]
    assert start == pytest.approx(math.exp(-sum(logprobs[:40]) / 40), rel=0.01)


def test_each_window_scores_all_but_its_first_token(report, tmp_path):
    def add_bos(tokenizer):
        start = "<|im_start|>"
        tokenizer["post_processor"] = {
            "type": "TemplateProcessing",
            "single": [{"SpecialToken": {"id": start}}, {"Sequence": {"id": "A"}}],
            "special_tokens": {start: {"id": start, "ids": [382], "tokens": [start]}},
        }

    flags = "--window", "10", "--max-tokens", "31"
    bare = report(WIDE, *flags)
    assert (bare["windows"], bare["tokens"]) == (3, 27)
    opened = report(edit_tokenizer(tmp_path / "bos", add_bos), *flags)
    assert (opened["windows"], opened["tokens"]) == (4, 31)


def test_a_model_does_not_diverge_from_itself(report):
    same = report(WIDE, "--baseline", WIDE, "--window", "100")
    assert same["kl_lower_bound"] == {"value": 0, "standard_error": 0}
    assert same["top1_agreement"] == same["perplexity_ratio"] == {"value": 1, "standard_error": 0}


def test_the_baseline_has_none_of_the_models_precision_flags(report):
    original = report(WIDE)["perplexity"]
    lossy = "--quantize", "nvfp4", "--activation-bits", "8", "--kv-cache-dtype", "fp8"
    everything = report(WIDE, *lossy, "--baseline", WIDE)
    assert everything["baseline_perplexity"] == original
    assert everything["perplexity"] == report(WIDE, *lossy)["perplexity"]
    assert everything["top1_agreement"]["value"] < 1
    beyond_weights = report(WIDE, *lossy, "--baseline-quantize", "nvfp4")
    assert 0 < beyond_weights["kl_lower_bound"]["value"] < everything["kl_lower_bound"]["value"]


def test_the_table_says_what_the_divergence_is(evaluate):
    table = evaluate(WIDE, "--quantize", "nvfp4", "--baseline", WIDE).stdout
    assert "lower bound" in table and "top 20" in table and "standard error" in table


def test_text_reads_the_same_however_it_was_saved(report):
    clean = report(WIDE, text=LINES)
    windows = "\ufeff" + LINES.replace("\n", "\r\n")
    assert report(WIDE, text=windows.encode()) == clean
    assert report(WIDE, text=LINES.replace("\n", "\r")) == clean


@pytest.mark.parametrize(
    "text, flags, message",
    [
        ("one\ndéjà vu".encode("cp1252"), [], "line 2 has the byte 0xE9"),
        ("no mark".encode("utf-16-le"), [], "line 1 has the byte 0x00"),
        ("marked".encode("utf-16"), [], "line 1 has the byte 0xFF; save it as UTF-8"),
        ("", [], "gives 0 tokens"),
        (LINES, ["--window", "5000"], "the context holds 4096"),
        (LINES, ["--text", FIXTURES], "Is a directory"),
        (LINES, ["--baseline", FIXTURES], "no config.json"),
    ],
)
def test_bad_input_is_named_before_a_model_loads(evaluate, text, flags, message):
    result = evaluate(WIDE, *flags, text=text, status=1)
    assert result.stdout == ""
    assert message in result.stderr and "model ready" not in result.stderr


def test_a_baseline_with_another_tokenizer_is_refused(evaluate, tmp_path):
    def swap_two_unused_tokens(tokenizer):
        vocab = tokenizer["model"]["vocab"]
        vocab["#"], vocab["$"] = vocab["$"], vocab["#"]

    def drop_a_merge(tokenizer):
        del tokenizer["model"]["merges"][0]

    for change in (swap_two_unused_tokens, drop_a_merge):
        baseline = edit_tokenizer(tmp_path / change.__name__, change)
        assert "different tokenizers" in evaluate(WIDE, "--baseline", baseline, status=1).stderr
