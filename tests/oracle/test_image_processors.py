"""The views of an image, against those of transformers' image processors."""

from pathlib import Path

import numpy as np
import pytest
import skimage
from huggingface_hub import snapshot_download
from image_files import Refusal, as_pillow_shows, picture, run_driver, saved
from transformers import AutoProcessor, Gemma4ImageProcessor, Qwen2VLImageProcessor

PHOTOGRAPHS = Path(skimage.__file__).parent / "data"
QWEN = {"size": {"shortest_edge": 65536, "longest_edge": 16777216}, "patch_size": 16}
QWEN |= {"merge_size": 2, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
# 1040 and 1072 are halves that round to even, one down and one up.
SIZES = [(1920, 1080), (1040, 1072), (1, 1), (10, 15), (33, 3000), (641, 97), (512, 512)]
IMAGES = ["astronaut.png", "coffee.png", "page.png", "rocket.jpg", "logo.png", *SIZES]


def file_of(image: str | tuple[int, int]) -> bytes:
    if isinstance(image, str):
        return (PHOTOGRAPHS / image).read_bytes()
    return saved(picture(*image), compress_level=0)


def normalized(head: dict, pixels: bytes) -> np.ndarray:
    """[view][height][width][3], as the tower gets them."""
    levels = np.frombuffer(pixels, np.uint8).reshape(-1, head["height"], head["width"], 3)
    return levels * np.float32(head["gain"]) + np.float32(head["offset"])


def assert_within_a_level(head: dict, ours: np.ndarray, theirs: np.ndarray) -> None:
    assert ours.shape == theirs.shape
    levels = np.abs(ours - theirs) / head["gain"]
    print(f"worst {levels.max():.2f} levels")
    assert levels.max() < 1.01 and levels.mean() < 0.001


def compare_scaled(image: str | tuple[int, int], config: dict, overrides: dict) -> None:
    file = file_of(image)
    processor = Qwen2VLImageProcessor(**config | {"size": dict(config["size"])} | overrides)
    result = processor(as_pillow_shows(file), return_tensors="np")
    _, rows, columns = result["image_grid_thw"][0]
    patches = result["pixel_values"].reshape(rows // 2, columns // 2, 2, 2, 3, 2, 16, 16)
    theirs = patches[..., 0, :, :].transpose(0, 2, 5, 1, 3, 6, 4)
    head, pixels = run_driver(file, {"preprocessor": config, "overrides": overrides})
    assert head["tokens"] == rows * columns // 4
    assert_within_a_level(head, normalized(head, pixels), theirs.reshape(1, 16 * rows, -1, 3))


@pytest.mark.parametrize("image", IMAGES, ids=str)
@pytest.mark.parametrize("overrides", [{}, {"min_pixels": 4096, "max_pixels": 200_000}], ids=str)
def test_qwens_view(image, overrides):
    compare_scaled(image, QWEN, overrides)


@pytest.mark.parametrize("resample", [2, 3])
def test_a_preprocessors_other_values_are_followed(resample):
    config = {key: QWEN[key] for key in ("size", "patch_size")} | {"resample": resample}
    compare_scaled("chelsea.png", config, {"min_pixels": 500_000})


def test_a_strip_is_refused_by_both():
    with pytest.raises(ValueError, match="aspect ratio"):
        Qwen2VLImageProcessor(**QWEN)(picture(402, 2))
    with pytest.raises(Refusal, match="402 x 2 pixels, and one side may be at most 200 times"):
        run_driver(file_of((402, 2)), {"preprocessor": QWEN})


@pytest.mark.parametrize("image", [*IMAGES, (4000, 7)], ids=str)
@pytest.mark.parametrize("overrides", [{}, {"max_soft_tokens": 70}], ids=str)
def test_gemmas_view(image, overrides):
    file = file_of(image)
    processor = Gemma4ImageProcessor()
    result = processor(as_pillow_shows(file), return_tensors="np", **overrides)
    columns, rows = result["image_position_ids"][0].max(0) + 1
    patches = result["pixel_values"][0, : rows * columns].reshape(rows, columns, 16, 16, 3)
    theirs = patches.transpose(0, 2, 1, 3, 4).reshape(1, 16 * rows, -1, 3)
    settings = {"filled": True, "merge": 3, "preprocessor": processor.to_dict()}
    head, pixels = run_driver(file, settings | {"overrides": overrides})
    assert head["tokens"] == result["num_soft_tokens_per_image"][0]
    assert_within_a_level(head, normalized(head, pixels), theirs)


@pytest.fixture(scope="module")
def smolvlm():
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    return AutoProcessor.from_pretrained(snapshot_download(name, allow_patterns="*.json"))


@pytest.mark.parametrize("image", IMAGES, ids=str)
@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"do_image_splitting": False},
        {"size": {"longest_edge": 700}},
        {"size": {"longest_edge": 300}},
    ],
    ids=str,
)
def test_smolvlms_tiles_and_their_text(smolvlm, image, overrides):
    file = file_of(image)
    result = smolvlm(
        text="<image>", images=[as_pillow_shows(file)], return_tensors="np", **overrides
    )
    config = smolvlm.image_processor.to_dict()
    settings = {"tile": 512, "merge": 4, "preprocessor": config, "overrides": overrides}
    head, pixels = run_driver(file, settings)
    text = head["markup"].replace("<image>", "<image>" * head["tokens"])
    assert text == smolvlm.tokenizer.decode(result["input_ids"][0])
    theirs = result["pixel_values"][0].transpose(0, 2, 3, 1)
    assert_within_a_level(head, normalized(head, pixels), theirs)
