"""Images in the offline API, against what transformers computes from them."""

import itertools
import json
from pathlib import Path
from statistics import mean

import pytest
from image_files import as_pillow_shows, data_url, picture, saved, turned
from nybble import LLM, SamplingParams
from PIL import Image

FIXTURES = Path(__file__).resolve().parents[1] / "fixtures"
MODEL = FIXTURES / "qwen35-vision"
PLACEHOLDER = json.loads((MODEL / "config.json").read_text())["image_token_id"]
# At these settings results do not depend on the batch.
EXACT = {"device": "cpu", "threads": 1, "activation_bits": 16, "kv_cache_dtype": "bfloat16"}
SCORED = SamplingParams(temperature=0, max_tokens=4, logprobs=0, ignore_eos=True)


@pytest.fixture(scope="module")
def llm():
    return LLM(MODEL, max_model_len=1024, **EXACT)


def pattern(width, height, seed, **_):
    """The picture of make_vision_fixtures.py."""
    places = itertools.product(range(height), range(width), range(3))
    levels = (
        (7 * x + 13 * y + 71 * color + 29 * (x // 3 + seed) * (y // 2 + color + 1)) % 256
        for y, x, color in places
    )
    return Image.frombytes("RGB", (width, height), bytes(levels))


def asking(*parts):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "What?"}]}]


def scores(results):
    return [result.outputs[0].cumulative_logprob for result in results]


def test_multi_modal_data_gives_transformers_logprobs(llm):
    expected = json.loads((MODEL / "images.json").read_text())
    ids = expected["ids"]
    short = [b for a, b in itertools.pairwise([None, *ids]) if not a == b == PLACEHOLDER]
    images = [pattern(**image) for image in expected["images"]]
    prompt = {"prompt_token_ids": short, "multi_modal_data": {"image": images}}
    (result,) = llm.generate(prompt, SamplingParams(max_tokens=1, prompt_logprobs=0))
    assert result.prompt_token_ids == ids
    ours = [
        at[token].logprob for at, token in zip(result.prompt_logprobs[1:], ids[1:], strict=True)
    ]
    assert mean(abs(a - b) for a, b in zip(ours, expected["logprobs"], strict=True)) < 0.02


def test_every_form_of_an_image_gives_one_answer(llm):
    image = picture(48, 24)
    parts = [
        {"type": "image_pil", "image_pil": image},
        {"image_pil": image},
        {"type": "image", "image": image},
        {"type": "image", "image": saved(image)},
        {"type": "image_url", "image_url": {"url": data_url(saved(image))}},
    ]
    other = {"type": "image", "image": picture(48, 24, seed=1)}
    *same, different = scores(llm.chat([asking(part) for part in [*parts, other]], SCORED))
    for part in (parts[0], {"type": "image"}):
        text = llm.get_tokenizer().apply_chat_template(
            asking(part), tokenize=False, add_generation_prompt=True
        )
        same += scores(llm.generate({"prompt": text, "multi_modal_data": {"image": image}}, SCORED))
    same += scores(llm.stream_chat(asking(parts[0]), SCORED))[-1:]
    assert len(set(same)) == 1 and different != same[0]


@pytest.mark.parametrize(
    "file",
    [
        saved(picture(mode="RGBA")),
        saved(picture(mode="RGBA").quantize(9)),
        saved(Image.frombytes("I;16", (45, 31), picture(90, 31, "L").tobytes())),
        saved(picture(mode="CMYK"), "JPEG", exif=turned(6)),
    ],
    ids=["alpha", "palette", "16-bit", "CMYK and turned"],
)
def test_a_pil_image_is_seen_as_its_file_is(llm, file, tmp_path):
    (tmp_path / "image").write_bytes(file)
    forms = [file, Image.open(tmp_path / "image"), as_pillow_shows(file)]
    assert len(set(scores(llm.chat([asking({"image_pil": each}) for each in forms], SCORED)))) == 1


def test_an_array_is_an_image(llm):
    numpy = pytest.importorskip("numpy")
    array = numpy.asarray(picture())
    ours, theirs = scores(llm.chat([asking({"image": x}) for x in (array, picture())], SCORED))
    assert ours == theirs
    with pytest.raises(ValueError, match=r"uint8 \[height, width, channels\], not float64"):
        llm.chat(asking({"image": array / 255}))


def test_a_call_can_ask_for_fewer_pixels(llm):
    image, fewer = picture(64, 64), {"mm_processor_kwargs": {"max_pixels": 1024}}
    prompt = {"prompt": "<|image_pad|>What?", "multi_modal_data": {"image": image}}
    results = llm.generate([prompt, prompt | fewer]) + llm.chat(asking({"image": image}), **fewer)
    assert [result.prompt_token_ids.count(PLACEHOLDER) for result in results] == [64, 16, 16]


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        ({"image": [picture()] * 2}, r"has <\|image_pad\|> 1 times, for 2 images"),
        ({"image": saved(picture(), "GIF")}, "image 0 cannot be used as an image: it is a GIF"),
        ({"image": 1.5}, "must be a PIL image"),
        ({"video": [picture()]}, "cannot have 'video'"),
    ],
)
def test_bad_data_is_refused(llm, data, complaint):
    with pytest.raises(ValueError, match=complaint):
        llm.generate({"prompt": "<|image_pad|>What?", "multi_modal_data": data})


def test_a_prompt_cannot_end_with_an_image(llm):
    with pytest.raises(ValueError, match="ends with an image"):
        llm.generate({"prompt": "<|image_pad|>", "multi_modal_data": {"image": picture()}})


def test_a_model_without_its_tower_refuses_multi_modal_data():
    blind = LLM(MODEL, max_model_len=64, language_model_only=True, **EXACT)
    with pytest.raises(ValueError, match="--language-model-only"):
        blind.generate({"prompt": "<|image_pad|>What?", "multi_modal_data": {"image": picture()}})
