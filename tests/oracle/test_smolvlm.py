"""A real vision model on the CPU, asked about scikit-image's photographs."""

from pathlib import Path

import pytest
import skimage
import torch
from image_files import as_pillow_shows, data_url
from oracle_server import serve
from transformers import AutoModelForImageTextToText, AutoProcessor

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PHOTOGRAPHS = Path(skimage.__file__).parent / "data"
WHOLE = {"do_image_splitting": False}
TWO_TILES = {"size": {"longest_edge": 1024}}  # of a wide page
MAX_TOKENS = 16


@pytest.fixture(scope="module")
def client():
    with serve(MODEL, "cpu", "--max-model-len", "2048", "--max-num-seqs", "1") as started:
        yield started


@pytest.fixture(scope="module")
def reference():
    model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    return AutoProcessor.from_pretrained(MODEL), model


@pytest.mark.parametrize(
    ("names", "question", "sizes", "word"),
    [
        (["chelsea.png"], "What animal is this?", WHOLE, "cat"),
        (["rocket.jpg"], "What is on the launch pad?", WHOLE, "rocket"),
        (["astronaut.png", "coffee.png"], "What is in the second picture?", WHOLE, "cup"),
        (["page.png"], "What is the title?", TWO_TILES, "segmentation"),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, list) else "",
)
def test_greedy_answers_are_transformers(client, reference, names, question, sizes, word):
    files = [(PHOTOGRAPHS / name).read_bytes() for name in names]
    words = {"type": "text", "text": question}
    parts = [{"type": "image_url", "image_url": {"url": data_url(file)}} for file in files]
    (choice,) = client.choices(
        "/v1/chat/completions",
        messages=[{"role": "user", "content": [*parts, words]}],
        mm_processor_kwargs=sizes,
        max_tokens=MAX_TOKENS,
        temperature=0,
        return_token_ids=True,
    )

    processor, model = reference
    messages = [{"role": "user", "content": [*[{"type": "image"}] * len(files), words]}]
    prompt = processor.apply_chat_template(messages, add_generation_prompt=True)
    images = [as_pillow_shows(file) for file in files]
    inputs = processor(text=prompt, images=images, return_tensors="pt", **sizes)
    output = model.generate(**inputs, do_sample=False, max_new_tokens=MAX_TOKENS)
    expected = output[0, inputs["input_ids"].shape[1] :].tolist()
    print(repr(choice["message"]["content"]), repr(processor.decode(expected)))
    assert choice["token_ids"] == expected
    assert word in choice["message"]["content"].lower()
