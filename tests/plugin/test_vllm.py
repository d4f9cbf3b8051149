"""The plugin inside a real vLLM, on its CPU platform. `make test-vllm` runs this.

vLLM's own loader builds the model and fills its layers. Its attention kernels for the CPU are not
in the wheel, so the tests drive the layers, and not the engine.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from nybble import ops
from safetensors.torch import load_file, save_file
from torch_support import dequantize

ROOT = Path(__file__).parents[2]
FIXTURE = ROOT / "tests/fixtures/llama-nvfp4"
LAYER = "model.layers.0."
ENVIRONMENT = {
    "VLLM_TARGET_DEVICE": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
}


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """A folder with the entry point that pyproject.toml declares, as pip would write it."""
    folder = tmp_path_factory.mktemp("site")
    pattern = r'\[project.entry-points."(.+)"\]\n(\w+) = "(.+)"'
    group, name, target = re.search(pattern, (ROOT / "pyproject.toml").read_text()).groups()
    info = folder / "nybble-0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: nybble\nVersion: 0\n")
    (info / "entry_points.txt").write_text(f"[{group}]\n{name} = {target}\n")
    return folder


@pytest.fixture(scope="module")
def load_model(installed):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(installed)
        for name, value in (
            ENVIRONMENT | {"VLLM_PLUGINS": "nybble", "GLOO_SOCKET_IFNAME": "lo"}
        ).items():
            patch.setenv(name, value)
        from vllm import distributed
        from vllm.config import set_current_vllm_config
        from vllm.engine.arg_utils import EngineArgs
        from vllm.model_executor.model_loader import get_model

        def load(folder, dtype="bfloat16"):
            arguments = EngineArgs(
                str(folder),
                dtype=dtype,
                enforce_eager=True,
                kv_cache_dtype="bfloat16",
                max_model_len=64,
            )
            config = arguments.create_engine_config()
            with set_current_vllm_config(config):
                if not distributed.model_parallel_is_initialized():
                    rendezvous = f"file://{installed}/rendezvous"
                    distributed.init_distributed_environment(1, 0, rendezvous, 0, "gloo")
                    distributed.initialize_model_parallel()
                return get_model(vllm_config=config).model.layers[0]

        yield load


def variant(folder, algorithm, change):
    shutil.copytree(FIXTURE, folder, dirs_exist_ok=True)
    for name in ("config.json", "hf_quant_config.json"):
        text = (folder / name).read_text()
        (folder / name).write_text(text.replace('"NVFP4"', json.dumps(algorithm)))
    tensors = change(load_file(folder / "model.safetensors"))
    save_file(tensors, folder / "model.safetensors")
    return tensors


def assert_close(got, expected, bound):
    assert (got.dtype, got.shape) == (torch.bfloat16, expected.shape)
    assert ((got - expected).norm(dim=-1) / expected.norm(dim=-1)).max() < bound


@pytest.mark.parametrize(
    ("algorithm", "format", "kernel", "bound"),
    [
        ("NVFP4", "NVFP4 W4A4", "linear_int8", 3e-2),
        ("W4A16_NVFP4", "NVFP4 W4A16", "linear_f32", 1e-2),
    ],
)
def test_a_model_that_vllm_loads_runs_on_our_kernels(
    load_model, tmp_path, algorithm, format, kernel, bound
):
    torch.manual_seed(0)
    # Each fused part must keep a scale of its own.
    scale = LAYER + "self_attn.v_proj.weight_scale_2"
    tensors = variant(tmp_path, algorithm, lambda stored: stored | {scale: 3 * stored[scale]})
    layer = load_model(tmp_path)
    assert layer.mlp.down_proj.quant_method.linear.format == format

    def product(x, name):
        suffixes = ("weight", "weight_scale", "weight_scale_2")
        return x.float() @ dequantize({s: tensors[f"{LAYER}{name}.{s}"] for s in suffixes}).T

    x = torch.randn(9, layer.hidden_size).bfloat16()
    with torch.no_grad():
        qkv = torch.cat([product(x, f"self_attn.{name}_proj") for name in "qkv"], dim=-1)
        assert_close(layer.self_attn.qkv_proj(x), qkv, bound)
        hidden = torch.nn.functional.silu(product(x, "mlp.gate_proj")) * product(x, "mlp.up_proj")
        assert_close(layer.mlp(x), product(hidden, "mlp.down_proj"), bound)
        assert ops.last_kernel() == kernel

        whole = torch.compile(layer.mlp, backend="aot_eager", fullgraph=True, dynamic=True)
        assert torch.equal(whole(x), layer.mlp(x))


def test_a_scale_that_the_checkpoint_lacks_is_refused(load_model, tmp_path):
    lost = LAYER + "mlp.up_proj.weight_scale_2"
    variant(tmp_path, "NVFP4", lambda stored: {k: v for k, v in stored.items() if k != lost})
    with pytest.raises(ValueError, match="gate_up_proj: tensor part1.weight_scale_2 holds NaN"):
        load_model(tmp_path)


def test_it_does_nothing_unless_it_is_named(installed):
    program = """
import sys
from vllm.plugins import load_general_plugins
load_general_plugins()
assert "nybble.vllm_plugin" in sys.modules and "nybble.ops" not in sys.modules
"""
    environment = {name: value for name, value in os.environ.items() if name != "VLLM_PLUGINS"}
    environment |= ENVIRONMENT | {"PYTHONPATH": os.pathsep.join([str(installed), *sys.path])}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)
