"""The configs of real releases give a plan of the right size, or a refusal that names the cause."""

import pytest
from harness import FIXTURES, explain, nybble

WRITTEN = FIXTURES / "configs"
GB = 1e9
AWQ = "INT4 W4A16 by 128 with zero points"

# The linear layers' formats, and the bytes of the text model: its published size less the vision
# tower and the MTP layer, or its parameters at each format's bytes a weight.
PLANS = {
    "Qwen--Qwen3-0.6B": ({"BF16"}, 1.19),
    "Qwen--Qwen3-8B": ({"BF16"}, 16.38),
    "Qwen--Qwen3-32B-FP8": ({"BF16", "FP8 W8A16 by 128"}, 34.32),
    "Qwen--Qwen3-32B-FP8-Static-PerTensor": ({"BF16", "FP8 W8A8"}, 34.32),
    "Qwen--Qwen3.5-27B": ({"BF16"}, 53.79),
    "Qwen--Qwen3.5-35B-A3B": ({"BF16"}, 69.32),
    "meta-llama--Llama-3.1-8B-Instruct": ({"BF16"}, 16.06),
    "meta-llama--Meta-Llama-3.1-70B": ({"BF16"}, 141.11),
    "nvidia--Llama-3.1-70B-Instruct-FP8": ({"BF16", "FP8 W8A8"}, 72.66),
    "nvidia--Qwen3-235B-A22B-NVFP4": ({"BF16", "NVFP4 W4A4"}, 134.10),
    "nvidia--Qwen3.5-122B-A10B-NVFP4": ({"BF16", "NVFP4 W4A4"}, 77.52),
    "nvidia--Qwen3.6-27B-NVFP4": ({"BF16", "FP8 W8A8", "NVFP4 W4A16"}, 20.15),
    "nvidia--Qwen3.6-35B-A3B-NVFP4": ({"BF16", "FP8 W8A8", "NVFP4 W4A16"}, 20.83),
    "openai--gpt-oss-20b": ({"BF16", "MXFP4 W4A16"}, 14.34),
}
# The same for next-configs, with the smallest card that holds each. MXFP4 is held in 4.5 bits.
NEWER_PLANS = {
    "openai--gpt-oss-120b": ({"BF16", "MXFP4 W4A16"}, 68.75, "h100"),
    "nvidia--Gemma-4-31B-IT-NVFP4": ({"BF16", "NVFP4 W4A4"}, 31.48, "a100"),
    "nvidia--Gemma-4-26B-A4B-NVFP4": ({"BF16", "NVFP4 W4A4"}, 17.63, "rtx3090"),
    "nvidia--NVIDIA-Nemotron-3.5-Lightning-30B-A3B-NVFP4": (
        {"BF16", "FP8 W8A8", "NVFP4 W4A16"},
        18.87,
        "rtx3090",
    ),
    "meta-models--Muse-Glimmer-30B": ({"BF16"}, 55.71, "a100"),
}
REFUSALS = {
    "RedHatAI--Llama-4-Scout-17B-16E-Instruct-FP8-dynamic": "llama4",
    "TheBloke--Genz-70b-GPTQ": "bits is 3",
    "moonshotai--Kimi-K2.5": "kimi_k25",
    "moonshotai--Kimi-K3": "kimi_k3",
}


@pytest.fixture
def configs(published):
    return published / "checkpoint-configs"


def check_plan(folder, gpu, formats, gigabytes):
    plan = explain(folder, "--device", gpu, "-sc", "none")
    linears = [layer for layer in plan["layers"] if layer["op"].endswith("linear")]
    assert {layer["format"] for layer in linears} == formats
    assert all(layer["kernels"] for layer in plan["layers"])
    memory = plan["memory"]
    # On the device, an int4 group's scale and zero point take more than their 2.5 bytes on disk.
    weights = memory["weights_bytes"] + memory["host_embedding_bytes"]
    assert 0.995 < weights / (gigabytes * GB) < (1.07 if AWQ in formats else 1.04)
    assert memory["fits"] or memory["refusal"]
    return memory


def test_every_config_is_listed(configs):
    assert {path.parent.name for path in configs.glob("*/config.json")} == {*PLANS, *REFUSALS}


@pytest.mark.parametrize("name", PLANS)
def test_a_supported_model_is_planned(configs, name):
    memory = check_plan(configs / name, "h200", *PLANS[name])
    assert memory["fits"] or PLANS[name][1] > 130


@pytest.mark.parametrize("name", NEWER_PLANS)
def test_a_newer_family_is_planned_for_each_kind_of_card(published, name):
    formats, gigabytes, smallest = NEWER_PLANS[name]
    for gpu in {smallest, "h200", "rtx-pro-6000", "mi300x", "strix-halo"}:
        memory = check_plan(published / "next-configs" / name, gpu, formats, gigabytes)
        assert memory["fits"], gpu


def check_hoppers_own_kernels(folder):
    plan = explain(folder, "--device", "h200", "-sc", "none")
    for layer in plan["layers"]:
        names = [kernel["name"] for kernel in layer["kernels"]]
        assert not any(each.endswith("_plain") for each in names), layer
        if layer["op"] in ("attention", "expert_linear") and "image" not in layer["name"]:
            assert names[-1].endswith("_wgmma"), layer


@pytest.mark.parametrize("name", NEWER_PLANS)
def test_a_newer_family_gets_hoppers_own_kernels(published, name):
    check_hoppers_own_kernels(published / "next-configs" / name)


def test_latent_experts_get_hoppers_own_kernels():
    check_hoppers_own_kernels(WRITTEN / "nemotron3-super-nvfp4")


def test_gemmas_12b_is_planned_with_its_images():
    assert check_plan(WRITTEN / "gemma4-12b", "rtx5090", {"BF16"}, 23.81)["fits"]
    assert explain(WRITTEN / "gemma4-12b", "--device", "h200")["memory"]["tower_bytes"] > 0


def test_a_kernel_names_the_feature_that_it_lacks(published):
    gemma = published / "next-configs/nvidia--Gemma-4-31B-IT-NVFP4"
    lines = nybble("explain", gemma, "--device", "h200", "--verbose").stdout.splitlines()
    assert any("attention_decode" in line and "512" in line for line in lines)


@pytest.mark.parametrize("name", REFUSALS)
def test_an_unsupported_model_is_refused_by_name(configs, name):
    result = nybble("explain", configs / name, "--device", "h200", status=1)
    assert REFUSALS[name] in result.stderr and "not supported" in result.stderr


@pytest.mark.parametrize(
    ("name", "gpu", "formats", "gigabytes"),
    [
        ("qwen3.5-27b-awq", "rtx5090", {"FP16", AWQ}, 20.08),
        ("qwen3.5-35b-a3b-awq", "rtx5090", {"FP16", AWQ}, 22.82),
        ("qwen4-35b-a3b-nvfp4", "rtx5090", {"BF16", "NVFP4 W4A4"}, 24.30),
        ("inkling2-mini-nvfp4", "rtx5090", {"BF16", "NVFP4 W4A16", "FP8 W8A16 by 128"}, 18.9),
        ("nemotron3-super-nvfp4", "h200", {"BF16", "NVFP4 W4A4"}, 79.26),
        ("llama-70b-nvfp4", "h100", {"BF16", "NVFP4 W4A4"}, 42.71),
    ],
)
def test_a_four_bit_release_fits_its_gpu_with_graphs(name, gpu, formats, gigabytes):
    memory = check_plan(WRITTEN / name, gpu, formats, gigabytes)
    assert memory["fits"] and memory["planned_bytes"] <= memory["budget_bytes"]
    assert memory["graphs_bytes"] > 0
    assert memory["max_model_len"] >= 32768
