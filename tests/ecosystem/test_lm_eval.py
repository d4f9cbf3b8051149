"""lm-eval scores a task through the server as it does through transformers."""

import json
import tempfile
from pathlib import Path

import torch
from oracle_server import SIXTEEN_BITS, mean_difference, serve
from transformers import AutoModelForCausalLM, AutoTokenizer

TIE = 0.1  # in log-probability

# The first choice is the right one.
QUESTIONS = [
    ("The capital of France is", ["Paris", "Lisbon", "a kind of cheese"]),
    ("Bees make", ["honey", "steel beams", "wool"]),
    ("Seven times eight equals", ["56", "54", "64"]),
    ("La capitale de l'Égypte est", ["Le Caire", "Zürich", "東京"]),
    ("Ice melts when it gets", ["warm", "cold", "dark"]),
    ("The longest river in South America is the", ["Amazon", "Thames", "Orinoco"]),
    ("def double(x):\n    return", ["2 * x", "x - 2", "import"]),
    ("A triangle has", ["three sides", "four sides", "no corners"]),
]
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "{{choices[0]}}",
        "generation_kwargs": {"until": [".", "\n"], "max_gen_toks": 4, "do_sample": False},
        "metric_list": [{"metric": "bypass"}],
    },
}


@torch.no_grad()
def gap_where_they_part(folder, *texts):
    """Between the FP32 log-probabilities of the first tokens in which two texts differ."""
    first, second = AutoTokenizer.from_pretrained(folder)(list(texts)).input_ids
    at = [a == b for a, b in zip(first, second, strict=False)].index(False)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    logits = model(torch.tensor([first[:at]])).logits[0, -1]
    return abs(logits[first[at]] - logits[second[at]]).item()


def test_scores_match_transformers(chat_model, start_tool, tmp_path):
    data = tmp_path / "questions.jsonl"
    data.write_text("\n".join(json.dumps({"text": q, "choices": c}) for q, c in QUESTIONS))
    (tmp_path / "tasks").mkdir()
    for name, task in TASKS.items():
        source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}}
        config = {"task": name, **source, "test_split": "test", "doc_to_text": "text", **task}
        (tmp_path / f"tasks/{name}.yaml").write_text(json.dumps(config))

    def evaluate(model, arguments):
        output = Path(tempfile.mkdtemp(dir=tmp_path))
        flags = ["--model", model, "--model_args", arguments, "--device", "cpu"]
        flags += ["--tasks", ",".join(TASKS), "--include_path", "tasks", "--batch_size", "4"]
        assert start_tool("lm-eval", *flags, "--log_samples", "-o", output).wait(900) == 0

        def samples(task):
            (file,) = output.rglob(f"samples_{task}_*.jsonl")
            return [json.loads(line) for line in file.read_text().splitlines()]

        choices = [choice for row in samples("choose") for choice in row["filtered_resps"]]
        return {
            "logprobs": [float(logprob) for logprob, _ in choices],
            "greedy": [greedy for _, greedy in choices],
            "right": [row["acc"] for row in samples("choose")],
            "texts": [row["filtered_resps"][0] for row in samples("write")],
        }

    theirs = evaluate("hf", f"pretrained={chat_model},dtype=float32")
    rounded = evaluate("hf", f"pretrained={chat_model},dtype=bfloat16")
    with serve(chat_model, "cpu", *SIXTEEN_BITS, "--max-model-len", "2K") as client:
        url = f"{client.url}/v1/completions"
        ours = evaluate("local-completions", f"model={chat_model},base_url={url}")

    rounding = mean_difference(rounded["logprobs"], theirs["logprobs"])
    error = mean_difference(ours["logprobs"], theirs["logprobs"])
    print(f"mean error from FP32: ours {error:.4f}, transformers in BF16 {rounding:.4f}")
    assert error <= 1.5 * rounding
    assert (ours["right"], ours["greedy"]) == (theirs["right"], theirs["greedy"])

    # A text is transformers' at one of its precisions. One may instead part from FP32's at a tie.
    texts = zip(QUESTIONS, ours["texts"], theirs["texts"], rounded["texts"], strict=True)
    gaps = {
        prompt + text: gap_where_they_part(chat_model, prompt + text, prompt + exact)
        for (prompt, _), text, exact, other in texts
        if text not in (exact, other)
    }
    assert len(gaps) <= 1 and all(gap <= TIE for gap in gaps.values()), gaps
