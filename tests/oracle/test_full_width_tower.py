"""The 27B's vision tower, at its width and on a screenshot, in front of a small text model.

The bounds are those of test_full_width.py: 1.5 and 3 times what BF16 costs transformers. The
image's own positions are scored too, as they depend most on the tower.
"""

import shutil

import pytest
from oracle_server import GPU, ROOT, serve

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from image_files import data_url, saved  # noqa: E402
from make_vision_fixtures import picture, randomize  # noqa: E402
from random_models import Shape  # noqa: E402

SMALL = ROOT / "tests/fixtures/qwen35-vision"
FULL = {"depth": 4, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16}
TOY = {"depth": 2, "hidden_size": 144, "intermediate_size": 80, "num_heads": 2}


def write_checkpoint(folder, vision):
    vision = vision | {"patch_size": 16, "num_position_embeddings": 2304}
    config = transformers.AutoConfig.from_pretrained(SMALL)
    config.vision_config.update(vision)
    config.text_config.max_position_embeddings = 4096
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    randomize(model, Shape("qwen3_5", 64, (2, 1, 64), 80, False))
    model.save_pretrained(folder)
    size = {"shortest_edge": 1 << 16, "longest_edge": 1 << 24}
    processor = transformers.Qwen2VLImageProcessorPil(
        patch_size=16, size=size, image_mean=[0.5] * 3, image_std=[0.5] * 3
    )
    processor.save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(SMALL / name, folder)
    return processor


def served_logprobs(folder, device, image):
    content = [
        {"type": "image_url", "image_url": {"url": data_url(saved(image))}},
        {"type": "text", "text": "The harbour lies under the hill. " * 5},
    ]
    with serve(folder, device, "--max-num-seqs", "1") as client:
        reply = client.post(
            "/v1/chat/completions",
            messages=[{"role": "user", "content": content}],
            max_tokens=1,
            prompt_logprobs=0,
            return_token_ids=True,
        )
    ids = reply["prompt_token_ids"]
    scores = zip(ids[1:], reply["prompt_logprobs"][1:], strict=True)
    return ids, torch.tensor([score[str(token)]["logprob"] for token, score in scores])


@pytest.mark.parametrize(
    ("device", "vision", "size"),
    [("cpu", TOY, (416, 288)), pytest.param(GPU, FULL, (1920, 1088), marks=pytest.mark.gpu)],
    ids=["toy", "full"],
)
@torch.no_grad()
def test_the_server_matches_transformers(tmp_path, device, vision, size):
    processor = write_checkpoint(tmp_path, vision)
    image = picture(*size, seed=1)
    tokens, ours = served_logprobs(tmp_path, device, image)
    ids = torch.tensor([tokens], device=device)

    def reference(dtype, rotates=True):
        model = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path, dtype=dtype)
        if not rotates:
            model.model.visual.rotary_pos_emb.inv_freq.zero_()
        kinds = (ids == model.config.image_token_id).int()
        inputs = processor([image], return_tensors="pt").to(device)
        logits = model.to(device)(input_ids=ids, mm_token_type_ids=kinds, **inputs).logits
        return logits[0, :-1].float().log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0].cpu()

    exact = reference(torch.float32)
    error, rounding = (ours - exact).abs(), (reference(torch.bfloat16) - exact).abs()
    mistaken = (ours - reference(torch.float32, rotates=False)).abs()
    print(
        f"error from FP32, ours and transformers' in BF16: mean {error.mean():.4f} and "
        f"{rounding.mean():.4f}, worst {error.max():.3f} and {rounding.max():.3f}; "
        f"without the tower's RoPE {mistaken.mean():.4f}"
    )
    assert error.mean() <= 1.5 * rounding.mean() < mistaken.mean()
    assert error.max() <= 3 * rounding.max()
