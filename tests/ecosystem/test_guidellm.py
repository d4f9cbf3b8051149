"""guidellm benchmarks the server."""

import json

import pytest
from oracle_server import serve


@pytest.mark.parametrize("route", ["/v1/completions", "/v1/chat/completions"])
def test_every_request_succeeds_and_is_timed(chat_model, start_tool, tmp_path, route):
    with serve(chat_model, "cpu", "--max-model-len", "512") as client:
        options = {
            "--backend": f"kind=openai_http,target={client.url},request_format={route}",
            "--tokenizer": f"kind=huggingface_auto,model={chat_model}",
            "--data": "kind=synthetic_text,prompt_tokens=32,output_tokens=8",
            "--profile": "kind=concurrent,streams=4",
            "--constraint": "kind=max_requests,count=12",
            "--output": "kind=json,path=report.json",
        }
        flags = [word for option in options.items() for word in option]
        assert start_tool("guidellm", "run", *flags, "--disable-progress").wait(900) == 0

    (benchmark,) = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    metrics = benchmark["metrics"]
    totals = metrics["request_totals"]
    assert (totals["successful"], totals["errored"], totals["incomplete"]) == (12, 0, 0)
    assert metrics["output_token_count"]["successful"]["mean"] == 8
    assert metrics["time_to_first_token_ms"]["successful"]["min"] > 0
    assert metrics["inter_token_latency_ms"]["successful"]["mean"] > 0
