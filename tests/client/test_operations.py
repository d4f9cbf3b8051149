"""What an operator relies on: flags, keys, metrics, the queue's limits and the drain."""

import shlex
import signal

import openai
import pytest
from harness import CHAT, PATIENCE, TEXT, TOY, eventually, explain, failure
from prometheus_client.utils import floatToGoString
from shards import copy_fixture

SMALL = ("--max-model-len", "256")
# Far more work than a test waits for, unless it is cancelled.
ENDLESS = {"prompt": [1], "n": 64, "max_tokens": 65_000, "ignore_eos": True}
VLLM_LINE = shlex.split(
    """--host 127.0.0.1 --port 0 --tensor-parallel-size 1 --load-format safetensors
    --attention-backend flashinfer --quantization modelopt_fp4 --dtype bfloat16
    --kv-cache-dtype fp8_e4m3 --max-model-len 32768 --max-num-seqs 1 --max-num-batched-tokens 8192
    --gpu-memory-utilization 0.88 --enable-chunked-prefill --compilation-config
    '{"mode":0,"cudagraph_mode":"FULL_DECODE_ONLY","cudagraph_capture_sizes":[1]}'
    --no-enable-flashinfer-autotune --skip-mm-profiling --reasoning-parser qwen3
    --tool-call-parser qwen3_coder --enable-auto-tool-choice"""
)


def test_a_vllm_line_serves_and_explains(start_server, sample):
    served = start_server(sample, *VLLM_LINE)
    assert served.client.models.list().data[0].max_model_len == 32768
    assert served.chat([{"role": "user", "content": "Hello"}]).usage.completion_tokens > 0
    for flag in ("--attention-backend", "--compilation-config", "--no-enable-flashinfer-autotune"):
        assert served.log().count(f"{flag} changes nothing") == 1
    plan = explain(sample, "--device", "cpu", *VLLM_LINE)
    assert (plan["memory"]["max_model_len"], plan["memory"]["max_num_seqs"]) == (32768, 1)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--ssl-keyfile", "key.pem"], "--ssl-keyfile is not supported: there is no TLS"),
        (["--allowed-origins", "https://a.example/"], "with no path or final slash"),
        (["--allowed-hosts", "https://a.example"], "--allowed-hosts must list names"),
        (["--max-logprobs", "100"], "--max-logprobs must be an integer from 0 to 20"),
        (["--override-generation-config.top_p=7"], "top_p is 7, but must be a number"),
        (["--generation-config", "nowhere"], "not 'nowhere'"),
        (["--tool-call-parser", "unheard_of"], "--tool-call-parser must be"),
        (["--default-chat-template-kwargs", "[]"], "--default-chat-template-kwargs"),
    ],
)
def test_a_bad_flag_fails_before_the_model_is_sought(tmp_path, flags, message):
    assert message in failure("serve", tmp_path, "--port", "0", *flags)


def test_sampling_defaults_are_the_checkpoints_unless_flags_say_otherwise(
    start_server, sample, server, tmp_path
):
    copy = copy_fixture(sample, tmp_path)
    (copy / "generation_config.json").write_text('{"do_sample": true, "top_k": 2}')

    def tokens(source, **fields):
        body = {"prompt": [1], "seed": 3, "max_tokens": 40, "ignore_eos": True, **fields}
        return source.post(TEXT, {**body, "return_token_ids": True})["choices"][0]["token_ids"]

    def neutral(**fields):
        return tokens(server, **{"temperature": 1, "top_k": 0, "top_p": 1, **fields})

    assert neutral() != neutral(top_k=2) != neutral(top_k=2, presence_penalty=-2)
    assert tokens(start_server(copy, *SMALL, "--generation-config", "vllm")) == neutral()
    assert tokens(start_server(sample, *SMALL, "--generation-config", copy)) == neutral(top_k=2)
    overrides = '{"presence_penalty": -2, "max_new_tokens": 30}'
    overridden = start_server(copy, *SMALL, "--override-generation-config", overrides)
    assert tokens(overridden) == neutral(top_k=2, presence_penalty=-2)[:30]
    assert tokens(overridden, top_k=0, presence_penalty=0) == neutral()[:30]


def test_max_logprobs_is_enforced(start_server, sample):
    strict = start_server(sample, *SMALL, "--max-logprobs", "2")
    assert strict.complete([1], max_tokens=1, logprobs=2).choices
    with pytest.raises(openai.BadRequestError, match="--max-logprobs is 2"):
        strict.complete([1, 2], {"prompt_logprobs": 3}, max_tokens=1)


def test_keys_guard_every_route_but_health_and_metrics(start_server, sample):
    locked = start_server(sample, *SMALL, "--api-key", "key", "second")
    assert locked.request("/health")[0] == locked.request("/metrics")[0] == 200
    assert locked.request("/v1/models")[0] == 401
    for path in (CHAT, TEXT, "/tokenize", "/detokenize", "/v1/messages", "/x"):
        assert locked.request(path, {"prompt": "a"})[0] == 401
    for wrong in ("ke", "keykey"):
        with pytest.raises(openai.AuthenticationError):
            locked.client_with_key(wrong).models.list()
        assert locked.request("/v1/models", headers={"X-Api-Key": wrong})[0] == 401
    assert locked.client_with_key("second").models.list().data
    assert locked.request("/v1/models", headers={"X-Api-Key": "second"})[0] == 200
    assert locked.complete([1], max_tokens=1).choices


def test_metrics_agree_with_the_replies(start_server, sample):
    counted = start_server(sample, *SMALL)
    fields = {"prompt": list(range(1, 201)), "max_tokens": 5, "ignore_eos": True}
    usages = [counted.request(TEXT, fields)[1]["usage"] for _ in range(3)]
    assert counted.request(TEXT, {**fields, "max_tokens": 500})[0] == 400
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    assert cached > 0
    expected = {
        "prompt_tokens_total": 600,
        "generation_tokens_total": 15,
        "prefix_cache_queries_total": 600,
        "prefix_cache_hits_total": cached,
        "gpu_prefix_cache_hit_rate": pytest.approx(cached / 600),
        "inter_token_latency_seconds_count": 12,
        "request_generation_tokens_sum": 15,
        "request_queue_time_seconds_count": 3,
    }
    labels = {"model_name": "sample", "engine": "0"}
    assert {name: counted.metric(f"vllm:{name}", **labels) for name in expected} == expected
    assert counted.metric("vllm:request_success_total", finished_reason="length") == 3
    assert counted.metric("vllm:request_success_total", finished_reason="abort") == 0
    assert counted.metric("vllm:cache_config_info", block_size="64") == 1
    first, between, whole = (
        counted.metric(f"vllm:{name}_seconds_sum")
        for name in ("time_to_first_token", "inter_token_latency", "e2e_request_latency")
    )
    assert 0 < first < whole == pytest.approx(first + between)


def test_steps_and_longest_choices_are_counted(start_server):
    counted = start_server(TOY, "--max-num-batched-tokens", "64", "--no-enable-prefix-caching")
    counted.complete([1] * 70, {"ignore_eos": True}, max_tokens=5)
    counted.wait_until_idle()
    steps = "vllm:iteration_tokens_total"  # of 64, 6 and four times 1
    buckets = [counted.metric(f"{steps}_bucket", le=le) for le in ("1.0", "8.0", "32.0", "+Inf")]
    assert (buckets, counted.metric(f"{steps}_sum")) == ([4, 5, 5, 6], 74)
    counted.complete([1], {"ignore_eos": True}, max_tokens=3, n=4)
    longest = "vllm:request_max_num_generation_tokens"
    assert (counted.metric(f"{longest}_count"), counted.metric(f"{longest}_sum")) == (2, 8)


def test_bounds_are_spelled_as_by_vllms_client_library(start_server):
    longer = ("--hf-overrides", '{"max_position_embeddings": 1048576}', "--max-model-len", "1m")
    long = start_server(TOY.with_name("qwen3-nvfp4"), *longer, "--max-num-seqs", "1")
    bounds = {sample.labels["le"] for sample in long.samples() if "le" in sample.labels}
    assert {"0.001", "1.0", "100000.0", "1e+06", "+Inf"} <= bounds
    assert all(bound == floatToGoString(bound) for bound in bounds)


def test_a_models_name_stays_text_in_a_label(start_server, sample):
    name = 'a"} 1\n\\b'
    odd = start_server(sample, *SMALL, "--served-model-name", name)
    assert odd.metric("vllm:num_requests_running", model_name=name) == 0


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_work_in_every_phase(start_server, sample, stream):
    slow = start_server(sample, "--max-num-seqs", "1", "--max-num-batched-tokens", "1")

    def send(prompt_tokens, output_tokens):
        body = {"prompt": [1] * prompt_tokens, "max_tokens": output_tokens, "ignore_eos": True}
        return slow.post_without_reading(TEXT, {**body, "stream": stream})

    def wait_for_aborts(count):
        name = "vllm:request_success_total"
        eventually(lambda: slow.metric(name, finished_reason="abort") == count)

    with send(65_000, 1):
        eventually(lambda: slow.metric("vllm:kv_cache_usage_perc") > 0)
        with send(1, 1):
            eventually(lambda: slow.metric("vllm:num_requests_waiting") == 1)
        wait_for_aborts(1)
        assert slow.metric("nybble:state_slots_used") == 1
    wait_for_aborts(2)
    assert slow.metric("vllm:generation_tokens_total") == 0
    with send(1, 65_000):
        eventually(lambda: slow.metric("vllm:generation_tokens_total") > 0)
    wait_for_aborts(3)
    slow.wait_until_idle()


def test_too_many_waiting_prompt_tokens_answer_503(start_server, sample):
    flags = ("--max-num-batched-tokens", "1", "--max-num-queued-tokens", "1k")
    busy = start_server(sample, "--max-num-seqs", "1", *flags)
    with busy.post_without_reading(TEXT, {"prompt": [1] * 65_000}):
        eventually(lambda: busy.metric("nybble:queued_prompt_tokens") == 65_000)
        status, _, headers = busy.request(TEXT, {"prompt": [1]})
        assert (status, headers["Retry-After"]) == (503, "1")
    assert busy.metric("vllm:admission_rejections_total", reason="max_num_queued_tokens") == 1
    busy.wait_until_idle()
    assert busy.complete([1], max_tokens=1).choices


def test_sigterm_lets_requests_finish_and_takes_no_more(start_server, sample):
    leaving = start_server(sample, "--max-num-seqs", "1", "--shutdown-timeout", "600")
    usage = {"ignore_eos": True, "stream_options": {"include_usage": True}}
    with leaving.post_without_reading(TEXT, ENDLESS):  # It keeps the next request waiting.
        eventually(lambda: leaving.metric("vllm:num_requests_waiting") == 63)
        chunks = leaving.complete([1], usage, max_tokens=20, stream=True)
        leaving.process.terminate()
        eventually(lambda: leaving.request("/health")[0] == 503)
        status, _, headers = leaving.request(TEXT, {"prompt": [1]})
        assert (status, headers["Retry-After"]) == (503, "1")
        assert leaving.metric("vllm:num_requests_waiting") == 64
    assert list(chunks)[-1].usage.completion_tokens == 20
    assert leaving.process.wait(PATIENCE) == 0


@pytest.mark.parametrize(
    ("timeout", "signals"),
    [("600", [signal.SIGINT]), ("600", [signal.SIGTERM] * 2), ("0.1", [signal.SIGTERM])],
    ids=["SIGINT", "a second signal", "the timeout"],
)
def test_a_stop_ends_streams_properly(start_server, sample, timeout, signals):
    doomed = start_server(sample, "--max-num-seqs", "2", "--shutdown-timeout", timeout)
    chunks = doomed.complete([1], ENDLESS, stream=True)
    next(chunks)
    for earlier in signals[:-1]:
        doomed.process.send_signal(earlier)
        eventually(lambda: "draining" in doomed.log())
    doomed.process.send_signal(signals[-1])
    with pytest.raises(openai.APIError, match="the server is stopping"):
        list(chunks)
    assert doomed.process.wait(PATIENCE) == 0
