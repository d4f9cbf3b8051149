"""--tensor-parallel-size, from the command line."""

import json

import pytest
from harness import FIXTURES, TOY, explain, failure, nybble

MODEL = FIXTURES / "mtp/dense"
GIB = 2**30


def test_run_gives_the_answer_of_one_rank() -> None:
    line = ("run", MODEL, "-p", "When the fog lifts,", "--max-tokens", "30", "--temperature", "0")
    two = nybble(*line, "-tp", "2", status=0)
    assert two.stdout == nybble(*line, status=0).stdout != ""


def test_the_27b_has_its_whole_context_on_two_3090s(published) -> None:
    model = published / "checkpoint-configs/nvidia--Qwen3.6-27B-NVFP4"
    planned = explain(model, "--device", "rtx3090", "-tp", "2")
    assert [rank["max_model_len"] for rank in planned["ranks"]] == [262144] * 2
    assert all(rank["planned_bytes"] <= rank["budget_bytes"] for rank in planned["ranks"])
    assert planned["images"] and planned["speculation"]["method"] == "mtp"


def test_a_70b_has_32k_on_two_5090s_and_does_not_fit_one() -> None:
    line = (FIXTURES / "configs/llama-70b-nvfp4", "--device", "rtx5090", "--max-model-len", "32K")
    assert not explain(*line)["memory"]["fits"]
    assert explain(*line, "-tp", "2")["memory"]["fits"]
    summary = nybble("explain", *line, "-tp", "2", status=0).stdout
    assert "rank 0      rank 1" in summary and len(summary.splitlines()) <= 40


@pytest.mark.parametrize("ranks", [3, 5, 6, 7])
def test_uneven_shares_all_fit_with_the_same_limits(ranks: int) -> None:
    model = FIXTURES / "configs/qwen3.5-27b-awq"
    planned = explain(model, "--device", "rtx3060", "-tp", str(ranks))["ranks"]
    assert len({rank["planned_bytes"] for rank in planned}) > 1
    assert len({(rank["max_model_len"], rank["kv_cache_tokens"]) for rank in planned}) == 1
    fullest = max(rank["planned_bytes"] for rank in planned)
    assert planned[0]["budget_bytes"] - GIB / 4 < fullest <= planned[0]["budget_bytes"]


def test_the_fusions_of_one_rank_survive(published) -> None:
    def fused(*flags: str) -> set[tuple[str, str]]:
        model = published / "checkpoint-configs/nvidia--Qwen3.6-35B-A3B-NVFP4"
        return {
            (layer["name"], other)
            for layer in explain(model, "--device", "h100", *flags)["layers"]
            for fusion in layer["fusions"]
            for other in fusion["layers"]
            if fusion["min_rows"] == 1
        }

    assert set() < fused() < fused("-tp", "2")


def test_bench_times_one_rank_and_the_all_reduce() -> None:
    line = ("bench", TOY, "-tp", "2", "--json")
    sizes = ("--prompt-tokens", "16", "--context", "8")
    both = json.loads(nybble(*line, *sizes, status=0).stdout)
    alone = json.loads(nybble(*line, *sizes, "--one-rank", status=0).stdout)
    whole = json.loads(nybble("bench", TOY, "--json", *sizes, status=0).stdout)
    assert (both["ranks"], alone["ranks"]) == (2, 1)
    assert alone["stored_weight_bytes"] == both["stored_weight_bytes"]
    assert alone["stored_weight_bytes"] < 0.7 * whole["stored_weight_bytes"]

    timed = json.loads(nybble(*line, "--all-reduce", "--sequences", "1,8", status=0).stdout)
    config = json.loads((TOY / "config.json").read_text())
    assert timed["width"] == config["hidden_size"]
    assert timed["all_reduces_per_step"] == 2 * config["num_hidden_layers"]
    assert [row["tokens"] for row in timed["all_reduce"] if row["microseconds"] > 0] == [1, 8]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (("serve", TOY, "-tp", "9"), "--tensor-parallel-size must be"),
        (("serve", TOY, "-tp", "8"), "self_attn has 4 heads to share, too few for 8 ranks"),
        (("serve", TOY, "-tp", "4", "--device", "cuda:0,1"), "lists 2 GPUs"),
        (("serve", TOY, "--all-reduce-path", "nvlink"), "--all-reduce-path must be"),
        (("bench", TOY, "--one-rank"), "give --tensor-parallel-size"),
        (("bench", TOY, "--all-reduce"), "give --tensor-parallel-size"),
    ],
)
def test_what_cannot_be_shared_is_refused_by_name(line: tuple[str, ...], message: str) -> None:
    port = ("--port", "0") if line[0] == "serve" else ()
    assert message in failure(*line, *port)
