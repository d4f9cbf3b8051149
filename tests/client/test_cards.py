"""First contact with a GPU, through the stand-ins of tests/kernels/stand_in."""

import json
import os
import re
import shutil
import subprocess

import pytest
from harness import FIXTURES, PROGRAM, TEXT, TOY, Server, environment, explain, nybble

MODEL = FIXTURES / "mtp/dense"
LARGE = FIXTURES / "configs/qwen3.5-27b-awq"
RUN = ("run", MODEL, "-p", "When the fog lifts,", "--max-tokens", "20", "--temperature", "0")
GIB = 2**30


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Runs a copy of the program, which looks for its GPU's library beside itself."""
    program = shutil.copy(PROGRAM, tmp_path)
    for name in [name for name in os.environ if "VISIBLE" in name]:
        monkeypatch.delenv(name)
    stand_ins = PROGRAM.parent / "stand_in"
    shutil.copy(stand_ins / "libstand_in_driver.so", tmp_path / "libcuda.so.1")

    def run(*arguments, traits="", library="libstand_in_backend.so", **variables):
        (tmp_path / "libnybble_cuda.so").unlink(missing_ok=True)
        if library:
            (tmp_path / "libnybble_cuda.so").symlink_to(stand_ins / library)
        variables |= {"STAND_IN": traits, "LD_LIBRARY_PATH": str(tmp_path)}
        return nybble(*arguments, "--threads", "1", settings=(), program=program, **variables)

    return run


@pytest.fixture
def answer(machine):
    done = machine(*RUN, "--device", "cpu", traits="refuses", status=0)
    assert "GPU" not in done.stderr
    return done.stdout


@pytest.mark.parametrize(
    "command", [RUN, ("serve", MODEL, "--port", "0"), ("explain", MODEL), ("selftest",)]
)
def test_a_gpu_that_its_back_end_cannot_use_is_an_error(machine, command):
    done = machine(*command, traits="refuses", status=1)
    assert "the stand-in's reason" in done.stderr and "--device cpu" in done.stderr


def test_so_is_a_back_end_that_does_not_load_or_a_driver_that_does_not_start(machine):
    assert "--device cpu" in machine(*RUN, library="libstand_in_driver.so", status=1).stderr
    assert "--device cpu" in machine(*RUN, traits="refuses", STAND_IN_CUINIT="803", status=1).stderr


def test_a_build_for_the_cpu_warns_of_the_gpu(machine, answer):
    done = machine(*RUN, library=None)
    assert done.stdout == answer
    assert re.search("warning.*NVIDIA GPU.*no back end.*--device cpu", done.stderr, re.IGNORECASE)


@pytest.mark.parametrize(
    "variables",
    [{"STAND_IN_CUINIT": "100"}, {"STAND_IN_CUINIT": "34"}, {"CUDA_VISIBLE_DEVICES": ""}],
)
def test_without_a_gpu_the_cpu_runs(machine, answer, variables):
    assert machine(*RUN, traits="refuses", **variables).stdout == answer


@pytest.mark.parametrize("fault", ["faults-at-once", "faults-late"])
def test_a_sticky_error_names_its_kernel_and_a_way_round_that_works(machine, fault):
    done = machine("serve", MODEL, "--port", "0", "--max-num-seqs", "96", traits=fault, status=1)
    assert "linear_f32 stopped the device" in done.stderr and "illegal instruction" in done.stderr
    assert "self-check" not in done.stderr
    flags = re.search(r"start again with (.*?)\. ", done.stderr)[1].split()
    machine("bench", MODEL, "--max-num-seqs", "96", *flags, traits=fault, status=0)


def test_selftest_stops_at_a_sticky_error(machine):
    done = machine("selftest", "--quick", "--json", "--filter", "linear", traits="faults-at-once")
    report = json.loads(done.stdout)
    assert done.returncode == 1 and report["failed"] == 1
    (failed,) = [kernel for kernel in report["kernels"] if kernel["failures"]]
    assert "--exclude linear_f32" in failed["failures"][0]["detail"]


def test_an_error_that_is_not_sticky_only_changes_the_kernel(machine):
    done = machine(*RUN, traits="fails-to-launch")
    assert done.returncode == 0 and "linear_f32 failed its self-check" in done.stderr


@pytest.mark.parametrize("traits", ["", "skips-in-graphs"])
def test_graphs_that_replay_wrongly_are_not_used(machine, answer, traits):
    done = machine(*RUN, traits=traits)
    assert done.stdout == answer
    assert ("graphs are off" in done.stderr) == bool(traits)


def test_a_kernel_whose_results_vary_stops_the_start(machine):
    assert "different results from run to run" in machine(*RUN, traits="races", status=1).stderr


def test_rocm_7_2_gets_a_warning_about_graphs(machine):
    assert "ROCm 7.2" in machine(*RUN, traits="rocm-7.2").stderr
    assert "ROCm 7.2" not in machine(*RUN, "--enforce-eager", traits="rocm-7.2").stderr


@pytest.mark.parametrize("traits", ["display", "display spills"])
def test_memory_that_lies_on_the_host_is_reported(machine, traits):
    done = machine(*RUN, "--kv-cache-memory-bytes", str(300 << 20), traits=traits, status=0)
    assert ("256.0 MiB of the planned memory is as slow" in done.stderr) == ("spills" in traits)


def test_a_desktop_keeps_a_margin(machine):
    def left_free(traits, *flags):
        report = machine("explain", TOY, "--json", *flags, traits=traits).stdout
        memory = json.loads(report)["memory"]
        return 20.5 * GIB - (memory["budget_bytes"] - memory["driver_bytes"])

    assert left_free("rtx4090") == GIB / 4
    assert left_free("rtx4090 display") == GIB
    assert left_free("rtx4090 display", "--kv-cache-memory-bytes", "1000000000") == GIB
    assert left_free("rtx4090 display", "--gpu-memory-utilization", "1") == GIB / 4


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        (LARGE, ()),
        (LARGE, ("--gpu-memory-utilization", "0.9")),
        (LARGE.with_name("llama-70b-nvfp4"), ()),
        (TOY, ()),
    ],
)
def test_unified_memory_is_left_to_the_system(model, flags):
    plan = explain(model, "--device", "dgx-spark", *flags)
    memory = plan["memory"]
    assert plan["device"]["memory_bytes"] - memory["budget_bytes"] >= 16 * GIB
    assert memory["planned_bytes"] - memory["weights_bytes"] < 48 * GIB
    assert memory["max_num_seqs"] <= 64
    config = json.loads((model / "config.json").read_text())
    assert memory["max_model_len"] == config.get("text_config", config)["max_position_embeddings"]


def test_a_refusal_names_the_utilization_that_takes_enough_of_the_margin():
    line = (LARGE, "--device", "dgx-spark", "--max-num-seqs", "508", "--max-model-len", "256K")
    refusal = explain(*line)["memory"]["refusal"]
    assert "less 16.00 GiB for the system" in refusal
    flag = re.search(r"--gpu-memory-utilization [\d.]+$", refusal)[0].split()
    assert explain(*line, *flag)["memory"]["fits"]


def test_two_cards_give_the_answer_of_one(machine, answer):
    done = machine(*RUN, "--device", "cuda", "-tp", "2", traits="two-cards", status=0)
    assert done.stdout == answer


def test_ranks_need_their_cards_and_spare_cards_are_offered(machine):
    line = ("explain", LARGE.with_name("llama-70b-nvfp4"))
    assert (
        "needs 2 GPUs, and this process sees 1"
        in machine(*line, "-tp", "2", traits="rtx4090").stderr
    )
    offer = "This machine has 2 GPUs, and --tensor-parallel-size 2 shares the model"
    assert offer in machine(*line, traits="rtx4090 two-cards").stdout
    assert offer not in machine(*line, traits="rtx4090").stdout
    assert offer in machine(*RUN, traits="two-cards", STAND_IN_TAKEN=str(MODEL), status=1).stderr


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("second-fails", "rank 1 has failed: the card has fallen off the bus"),
        ("second-hangs", "rank 1 did not answer within 3 s"),
    ],
)
def test_a_rank_that_fails_or_hangs_ends_the_server(machine, tmp_path, fault, message):
    machine("--version")  # This lays out the libraries.
    command = [tmp_path / "nybble", "serve", MODEL, "--port", "0", "--device", "cuda:0,1"]
    command += ["--threads", "1", "--distributed-timeout-seconds", "3"]
    log = tmp_path / "log"
    variables = environment({"STAND_IN": fault, "LD_LIBRARY_PATH": str(tmp_path)})
    with log.open("w") as file, subprocess.Popen(command, stderr=file, env=variables) as process:
        try:
            server = Server(process, log)
            assert server.request(TEXT, {"prompt": [1] * 5, "max_tokens": 3})[0] == 200
            status, reply, _ = server.request(TEXT, {"prompt": [2] * 37, "max_tokens": 3})
            assert status == 500 and message in reply["error"]["message"]
            assert process.wait(20) == 1
        finally:
            process.kill()
    assert message in log.read_text().splitlines()[-1]
