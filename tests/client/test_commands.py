"""`nybble run`, `bench`, `tune` and `selftest`."""

import json
import re
import socket
import subprocess
import sys

import pytest
from harness import EXACT, PATIENCE, ROOT, TEXT, failure, nybble
from prompts import chat_tokens
from shards import INDEX, copy_fixture, read_shard, write_shard

GREEDY = ["--temperature", "0", "--max-tokens", "12", "--max-model-len", "512"]
SMALL_BENCH = ["--prompt-tokens", "16,40", "--sequences", "1,3", "--context", "8"]
# The main thread stalls each time that it wakes another, as it may on a busy machine.
STALLING = """
#include <pthread.h>
#include <unistd.h>
extern "C" int pthread_cond_signal(pthread_cond_t* condition) {
  pthread_cond_broadcast(condition);
  if (gettid() == getpid()) usleep(200000);
  return 0;
}
"""


def answer(server, *turns):
    roles = ("user", "assistant")
    messages = [{"role": roles[index % 2], "content": turn} for index, turn in enumerate(turns)]
    return server.complete(chat_tokens(server, messages), max_tokens=12).choices[0].text


def test_run_prints_the_answer_and_nothing_else(sample, server):
    result = nybble("run", sample, "-p", "Why?", *GREEDY)
    assert (result.returncode, result.stdout) == (0, answer(server, "Why?") + "\n")
    raw = nybble("run", sample, "-p", "Why?", "--raw", *GREEDY)
    assert raw.stdout == server.complete("Why?", max_tokens=12).choices[0].text + "\n"


def test_run_chats_with_a_memory(sample, server):
    result = nybble("run", sample, *GREEDY, stdin="\ufeffWhy?\r\n\r\nHow?\n/clear\nHow?")
    first = answer(server, "Why?")
    answers = [first, answer(server, "Why?", first, "How?"), answer(server, "How?")]
    assert (result.returncode, result.stdout) == (0, "\n".join(answers) + "\n")


def test_run_refuses_an_image_that_it_cannot_show(sample, tmp_path):
    (tmp_path / "a.txt").write_text("Not a picture, whatever its length.")
    for file, complaint in [
        (tmp_path / "none.png", "No such file"),
        (tmp_path, str(tmp_path)),
        (tmp_path / "a.txt", "a.txt cannot be used as an image"),
    ]:
        log = failure("run", sample, "-p", "What?", "--image", file)
        assert complaint in log and "model ready" not in log
    flags = ["-p", "What?", "--image", ROOT / "docs/page.png", "--language-model-only"]
    assert "--image needs a model with a vision tower" in failure("run", sample, *flags)
    assert "/image needs a file" in failure("run", sample, stdin="/image \n")


def test_bench_reports_speeds_beside_limits(sample):
    result = nybble("bench", sample, "--json", "--max-model-len", "256", *SMALL_BENCH, status=0)
    report = json.loads(result.stdout)
    assert [row["prompt_tokens"] for row in report["prefill"]] == [16, 40]
    assert [row["sequences"] for row in report["decode"]] == [1, 3]
    for row in report["prefill"] + report["decode"]:
        share = row["tokens_per_second"] / row["limit_tokens_per_second"]
        assert row["percent_of_limit"] == pytest.approx(100 * share)
        assert share > 0
    on_disk = sum(shard.stat().st_size for shard in sample.glob("*.safetensors"))
    assert 0.8 * on_disk < report["stored_weight_bytes"] < on_disk


def test_bench_defaults_shrink_to_fit_but_requests_do_not(sample):
    result = nybble("bench", sample, "--max-model-len", "100")
    assert re.search(r"prefill +99 tokens .*%", result.stdout), result.stderr
    result = nybble("bench", sample, "--max-model-len", "100", "--prompt-tokens", "100", status=1)
    assert "--prompt-tokens 100" in result.stderr


def test_bench_decodes_together_however_slowly_it_submits(sample, tmp_path):
    library = tmp_path / "stalling.so"
    compiler = ["c++", "-shared", "-fPIC", "-x", "c++", "-", "-o", library]
    subprocess.run(compiler, input=STALLING, text=True, check=True)
    flags = ["--max-model-len", "256", "--prompt-tokens", "8", "--sequences", "3", "--context", "8"]
    result = nybble("bench", sample, *flags, status=0, LD_PRELOAD=str(library))
    assert re.search(r"decode +3 x 8 tokens .*%", result.stdout)


def test_the_http_benchmark_makes_every_measurement(sample):
    script = [sys.executable, ROOT / "bench/http_throughput.py", sample, *EXACT]
    sizes = ["--streams", "2", "--context", "8", "--max-model-len", "512"]
    command = [*script, *sizes, "--json-schema", "--cached-prefix", "256"]
    output = subprocess.check_output(command, text=True, timeout=PATIENCE)
    assert len(re.findall(r"decode, 2 x 8 tokens, .*: [\d.]+ tokens/s", output)) == 3
    assert "cached_tokens [256, 256, 256, 256, 256]" in output


def test_logits_that_are_not_finite_fail_the_request(start_server, sample, tmp_path):
    copy = copy_fixture(sample, tmp_path)
    name = "model.language_model.norm.weight"
    index = json.loads((copy / INDEX).read_text())
    shard = copy / index["weight_map"][name]
    tensors = read_shard(shard)
    dtype, shape, _ = tensors[name]
    write_shard(shard, tensors | {name: (dtype, shape, b"\x7f\x7f" * shape[0])})  # the largest BF16

    result = nybble("bench", copy, "--max-model-len", "256", *SMALL_BENCH, status=1)
    assert "a request failed" in result.stderr
    broken = start_server(copy, "--max-model-len", "256")
    status, reply, _ = broken.request(TEXT, {"prompt": [1]})
    assert (status, reply["error"]["type"]) == (500, "InternalServerError")


def test_selftest_reports_each_kernel():
    flags = ["--device", "cpu", "--quick", "--filter", "norm"]
    report = json.loads(nybble("selftest", *flags, "--json").stdout)
    assert report["passed"] == sum(kernel["cases"] for kernel in report["kernels"]) > 0
    result = nybble("selftest", *flags, status=0)
    assert report["device"] in result.stdout
    for kernel in report["kernels"]:
        assert re.search(rf"ok +{kernel['name']} +{kernel['cases']}/", result.stdout)


def test_selftest_writes_a_report_with_times_and_nothing_personal(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "nybble-report.json").write_text("earlier")
    flags = ["--device", "cpu", "--quick", "--exclude", "linear", "--report"]
    assert "nybble-report-2.json" in nybble("selftest", *flags, status=0).stderr
    assert (tmp_path / "nybble-report.json").read_text() == "earlier"
    text = (tmp_path / "nybble-report-2.json").read_text()
    assert socket.gethostname() not in text.split('"')
    assert "/" not in text  # so no path

    report = json.loads(text)
    assert report["limits"]["read_bytes_per_second"] > 0
    assert report["limits"]["fp4_flops"] == 0
    for kernel in report["kernels"]:
        assert kernel["passed"] == kernel["cases"]
        assert min(time["microseconds"] for time in kernel["times"]) > 0, kernel["name"]
    (attention, *_) = (kernel for kernel in report["kernels"] if "attention" in kernel["name"])
    (time,) = (time for time in attention["times"] if time["case"] == "bf16 1x1 past=32767")
    cache_bytes = 32768 * 4 * 256 * 2 * 2
    expected = 1e6 * cache_bytes / report["limits"]["read_bytes_per_second"]
    assert time["limit_microseconds"] == pytest.approx(expected, rel=1e-3)


def test_selftest_leaves_out_excluded_kernels():
    def kernels(*more):
        flags = ["--device", "cpu", "--quick", "--filter", "/codes-fp8-", "--json", *more]
        report = json.loads(nybble("selftest", *flags).stdout)
        return {kernel["name"] for kernel in report["kernels"]}

    every = kernels()
    assert len(every) > 1
    assert kernels("--exclude", "f32") == every - {"linear_f32"} != every


def test_selftest_fails_when_nothing_matches():
    result = nybble("selftest", "--device", "cpu", "--filter", "no-such-kernel", status=1)
    assert "no-such-kernel" in result.stderr


@pytest.fixture
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "nybble"


def test_what_tune_measures_is_used_until_it_is_damaged(sample, cache):
    flags = [sample, "--device", "cpu", "--threads", "1", "--max-num-batched-tokens", "4"]
    assert "measured" not in nybble("explain", "--verbose", *flags).stdout
    assert "Worst ratio" in nybble("tune", *flags).stdout
    report = json.loads(nybble("tune", *flags, "--json").stdout)
    (file,) = cache.iterdir()
    assert report["file"] == str(file)
    results = [result for problem in report["problems"] for result in problem["results"]]
    assert {result["rows"] for result in results} == {1, 2, 4}
    assert report["worst_ratio"] == max(result["ratio"] for result in results)
    assert "the fastest, at a measured" in nybble("explain", "--verbose", *flags).stdout

    # The file decides: here it says that the plain kernel is the fastest.
    content = json.loads(file.read_text())
    for problem in content["microseconds"].values():
        for times in problem.values():
            times["linear_plain"] = 0.01
    file.write_text(json.dumps(content))
    run = ["run", *flags, "-p", "Why?", *GREEDY]
    tuned = nybble(*run)
    assert "on linear_plain" in tuned.stderr

    file.write_text(json.dumps(content)[:-20])
    untuned = nybble(*run)
    assert (untuned.returncode, untuned.stdout) == (0, tuned.stdout)
    assert untuned.stderr.count(str(file)) == 1
    assert "linear_plain" not in untuned.stderr


def test_tune_says_at_once_that_it_cannot_write(sample, cache):
    cache.write_text("not a folder")
    message = failure("tune", sample, status=1)
    assert str(cache) in message and "XDG_CACHE_HOME" in message
