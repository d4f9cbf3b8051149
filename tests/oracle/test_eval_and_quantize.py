"""`nybble quantize` against NVIDIA Model Optimizer, and `nybble eval` against transformers."""

import json
import pydoc_data.topics
import shutil
import subprocess

import pytest
from oracle_server import PROGRAM, ROOT, mean_difference, serve

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")
mtq = pytest.importorskip("modelopt.torch.quantization")
export = pytest.importorskip("modelopt.torch.export")

NVFP4 = mtq.qtensor.NVFP4QTensor
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 512


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def nybble(*arguments):
    command = [PROGRAM, *map(str, arguments)]
    return subprocess.run(command, stdout=subprocess.PIPE, timeout=600, check=True).stdout


def tensors_of(folder):
    shards = [safetensors.load_file(shard) for shard in folder.glob("*.safetensors")]
    return {name: tensor for shard in shards for name, tensor in shard.items()}


def decode(codes, scales, global_scale):
    shape = torch.Size((codes.shape[0], 2 * codes.shape[1]))
    return NVFP4(shape, torch.float32, codes).dequantize(
        scale=scales, double_scale=global_scale, block_sizes={-1: 16}
    )


def dequantized(stored):
    return {
        name: decode(codes, stored[name + "_scale"], stored[name + "_scale_2"])
        for name, codes in stored.items()
        if codes.dtype == torch.uint8
    }


def plainly_rounded(weight):
    packed, scales, global_scale = NVFP4.quantize(weight, 16)
    return decode(packed._quantized_data, scales, global_scale)


def log_softmax(model, ids, weights):
    assert not model.load_state_dict(weights, strict=False).unexpected_keys
    return model(torch.tensor([ids])).logits[0, :-1].double().log_softmax(-1)


def of_text(logprobs, ids):
    return logprobs[torch.arange(len(ids) - 1), ids[1:]]


def test_a_real_model_is_scored_as_transformers_scores_it(tmp_path):
    text = pydoc_data.topics.topics["execmodel"]
    (tmp_path / "text").write_text(text)
    out = tmp_path / "out"
    nybble("quantize", MODEL, out)
    flags = "--text", tmp_path / "text", "--max-tokens", TOKENS, "--device", "cpu", "--json"
    report = json.loads(nybble("eval", out, "--baseline", MODEL, *flags))

    ids = transformers.AutoTokenizer.from_pretrained(out)(text)["input_ids"][:TOKENS]
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    ours = dequantized(tensors_of(out))
    plain = {name: plainly_rounded(model.get_parameter(name)) for name in ours}
    p, q, q_plain = (log_softmax(model, ids, weights) for weights in ({}, ours, plain))
    exact, exact_plain = ((p.exp() * (p - other)).sum(-1).mean().item() for other in (q, q_plain))
    bound = report["kl_lower_bound"]["value"]
    print(
        f"KL: exact {exact:.4f}, bound {bound:.4f} ({bound / exact:.0%}); plain {exact_plain:.4f}"
    )
    assert 0.6 * exact < bound < exact < exact_plain

    for key, logprobs in (("baseline_perplexity", p), ("perplexity", q)):
        expected = (-of_text(logprobs, ids).mean()).exp().item()
        print(f"{key}: ours {report[key]['value']:.3f}, transformers {expected:.3f}")
        assert report[key]["value"] == pytest.approx(expected, rel=0.01)
    agreement = (p.argmax(-1) == q.argmax(-1)).double().mean().item()
    assert report["top1_agreement"]["value"] == pytest.approx(agreement, abs=0.02)


def random_hybrid():
    from hybrid_checkpoint import TOY, text_config

    torch.manual_seed(0)
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2}
    config = transformers.Qwen3_5Config(
        text_config=text_config(TOY) | {"initializer_range": 0.05},
        vision_config=vision | {"out_hidden_size": TOY.hidden, "num_position_embeddings": 16},
    )
    return transformers.Qwen3_5ForConditionalGeneration(config).bfloat16().eval()


def layout(tensors):
    return {name: (tensor.dtype, tensor.shape) for name, tensor in tensors.items()}


def modules_by_global_scale(tensors):
    groups = {}
    for name in sorted(name for name in tensors if name.endswith("_scale_2")):
        groups.setdefault(tensors[name].item(), []).append(name)
    return sorted(groups.values())


def test_a_hybrid_is_written_as_model_optimizer_writes_it(tmp_path):
    source, out, theirs = tmp_path / "source", tmp_path / "out", tmp_path / "theirs"
    model = random_hybrid()
    for weight in model.parameters():  # Each matrix gets a largest weight of its own.
        weight.mul_(0.5 + torch.rand(()))
    model.save_pretrained(source, max_shard_size="1MB")
    shutil.copy(ROOT / "tests/fixtures/qwen3-fp8/tokenizer.json", source)
    nybble("quantize", source, out)
    original, stored = tensors_of(source), tensors_of(out)

    weights = dequantized(stored)
    for name, weight in original.items():
        if name not in weights:
            assert torch.equal(stored[name], weight), name
            continue
        # Given our scales, Model Optimizer picks the same values, but for a few near ties.
        scales = stored[name + "_scale"], stored[name + "_scale_2"]
        again = decode(NVFP4.quantize(weight, 16, *scales)[0]._quantized_data, *scales)
        assert (again == weights[name]).float().mean() > 0.995, name
        assert (weights[name] - weight).norm() < 0.9 * (plainly_rounded(weight) - weight).norm()

    ids = torch.randint(380, (100,)).tolist()
    with serve(out, "cpu") as written, serve(source, "cpu", "--quantize", "nvfp4") as loaded:
        logprobs = written.score(ids).logprobs
        assert logprobs == loaded.score(ids).logprobs
    expected = of_text(log_softmax(model.float(), ids, weights), ids).tolist()
    assert mean_difference(logprobs, expected) < 0.02

    model = type(model).from_pretrained(source, dtype=torch.bfloat16)
    mtq.quantize(model, mtq.W4A16_NVFP4_CFG, lambda calibrated: calibrated(torch.tensor([ids])))
    export.export_hf_checkpoint(model, export_dir=theirs)
    assert layout(stored) == layout(tensors_of(theirs))
    assert modules_by_global_scale(stored) == modules_by_global_scale(tensors_of(theirs))

    own, their_own = (json.loads((f / "hf_quant_config.json").read_text()) for f in (out, theirs))
    embedded = json.loads((out / "config.json").read_text())["quantization_config"]
    assert embedded == export.convert_hf_config.convert_hf_quant_config_format(own)
    for config in (own, their_own):
        config["quantization"]["exclude_modules"].sort()
    assert own["quantization"] == their_own["quantization"]
    index = json.loads((out / "model.safetensors.index.json").read_text())
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in stored.values())
    for name, shard in index["weight_map"].items():
        assert name in safetensors.load_file(out / shard)


def test_stacked_experts_are_written_as_model_optimizer_writes_them(tmp_path):
    source, out, theirs = tmp_path / "source", tmp_path / "out", tmp_path / "theirs"
    fixture = ROOT / "tests/fixtures/qwen35-moe-awq"
    config = transformers.AutoConfig.from_pretrained(fixture)
    del config.quantization_config
    torch.manual_seed(0)
    model = transformers.Qwen3_5MoeForConditionalGeneration(config).bfloat16().eval()
    config.save_pretrained(source)
    safetensors.save_file(model.state_dict(), source / "model.safetensors")
    shutil.copy(fixture / "tokenizer.json", source)
    nybble("quantize", source, out)
    stored = tensors_of(out)

    weights = dequantized(stored)
    experts = model.model.language_model.layers[2].mlp.experts
    gate, up = experts.gate_up_proj[4].chunk(2)
    for name, weight in (("gate", gate), ("up", up), ("down", experts.down_proj[4])):
        ours = weights[f"model.language_model.layers.2.mlp.experts.4.{name}_proj.weight"]
        assert (ours - weight).norm() < 0.9 * (plainly_rounded(weight) - weight).norm()

    ids = torch.randint(380, (100,)).tolist()
    with serve(out, "cpu") as written, serve(source, "cpu", "--quantize", "nvfp4") as loaded:
        assert written.score(ids).logprobs == loaded.score(ids).logprobs

    model = type(model).from_pretrained(source, dtype=torch.bfloat16)
    mtq.quantize(model, mtq.W4A16_NVFP4_CFG, lambda calibrated: calibrated(torch.tensor([ids])))
    export.export_hf_checkpoint(model, export_dir=theirs)
    assert layout(stored) == layout(tensors_of(theirs))
