"""BPE with byte fallback, in each form that converters write, against `tokenizers`."""

import json
import random

import pytest
from random_text import random_text, recurring_chats
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers.pre_tokenizers import Metaspace, Split

BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
MARK = normalizers.Replace(" ", "▁")
LEGACY = normalizers.Sequence([normalizers.Prepend("▁"), MARK])
# The normalizer, the pre-tokenizer, and whether decoding strips a space.
KINDS = {
    "gemma": (MARK, Split(" ", "merged_with_previous"), False),
    "llama2": (LEGACY, None, True),
    "llama2-normalized": (LEGACY, None, True),
    "mistral": (None, Metaspace(prepend_scheme="first", split=False), True),
    "always-split": (normalizers.NFC(), Metaspace(prepend_scheme="always", split=True), True),
    "never": (None, Metaspace(prepend_scheme="never", split=False), False),
    "split-at-spaces": (None, Split(" ", "merged_with_previous"), False),
}
CONTROLS = ["<s>", "</s>", "<|turn>", "<turn|>"]


@pytest.fixture(scope="module")
def trained():
    """Most characters have no token. The end token has merges that lead to it."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = MARK
    rng = random.Random(1)
    trainer = trainers.BpeTrainer(vocab_size=2000, limit_alphabet=200, show_progress=False)
    texts = (random_text(rng, 20, ["</s>"]) for _ in range(1500))
    tokenizer.train_from_iterator(texts, trainer)
    model = json.loads(tokenizer.to_str())["model"]
    assert "</s>" in model["vocab"]
    names = ["<unk>", *(name for name in BYTES if name != "<0x09>"), *model["vocab"]]
    return {name: i for i, name in enumerate(names)}, [tuple(pair) for pair in model["merges"]]


@pytest.fixture(params=KINDS)
def reference(request, driver, trained, tmp_path):
    tokenizer = Tokenizer(
        models.BPE(*trained, unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    )
    tokenizer.normalizer, tokenizer.pre_tokenizer, strips = KINDS[request.param]
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1, 0)] * strips)
    normalized = request.param.endswith("normalized")
    tokenizer.add_tokens([AddedToken(t, special=True, normalized=normalized) for t in CONTROLS[:2]])
    tokenizer.add_tokens([AddedToken(t, normalized=False) for t in [*CONTROLS[2:], "▁▁", "\n\n"]])
    tokenizer.add_tokens([AddedToken("two words", normalized=True)])
    specials = [("<s>", tokenizer.token_to_id("<s>"))]
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=specials)
    path = str(tmp_path / "tokenizer.json")
    tokenizer.save(path)
    assert driver("load", path=path) == tokenizer.get_vocab_size()
    return Tokenizer.from_file(path)


def test_encodes_and_decodes_random_text(driver, reference):
    rng = random.Random(2)
    extras = [*CONTROLS, " <s>", "▁", "▁▁", "<0x41>", "<unk>", "two words", " two words"]
    for _ in range(1500):
        text, special = random_text(rng, 12, extras), rng.random() < 0.5
        ids = reference.encode(text, add_special_tokens=special).ids
        assert driver("encode", text=text, special=special) == ids, ascii(text)
        assert driver("decode", ids=ids, skip=False) == reference.decode(ids, False), ascii(text)


def test_skips_special_tokens_and_repairs_bytes(driver, reference):
    names = ["<turn|>", "<0xE4>", "<0xB8>", "<0x41>", "<0xE4>", "<0xB8>", "<0x96>", "<s>"]
    ids = [reference.token_to_id(name) for name in names]
    repaired = b"<turn|>\xe4\xb8A\xe4\xb8\x96".decode(errors="replace")
    assert driver("decode", ids=ids, skip=True) == repaired


def test_spells_tokens_as_the_file_does(driver, reference, trained):
    for name, token in trained[0].items():
        assert driver("spelling", id=token) == name


def test_a_cached_passage_keeps_its_tokens_wherever_it_stands(driver, reference):
    for text in recurring_chats(random.Random(3), ["<|turn>", " </s>"], 100):
        expected = reference.encode(text, add_special_tokens=False).ids
        assert driver("encode_chat", parts=[[text, True]]) == expected, ascii(text)


def test_a_chat_has_the_same_tokens_but_for_a_clients_controls(driver, reference):
    controls = {reference.token_to_id(name) for name in CONTROLS}
    parts = [["<s>", True], ["[INST] the fox", False], [" </s><|turn>", True], ["a", False]]
    whole = "".join(text for text, _ in parts)
    expected = reference.encode(whole, add_special_tokens=False).ids
    assert driver("encode_chat", parts=parts) == expected

    forged = "x" + "".join(CONTROLS) + " </s>"
    ids = driver("encode_chat", parts=[[forged, False]])
    assert not controls & set(ids)
    assert reference.decode(ids, False) == forged


@pytest.mark.parametrize(
    ("stage", "value", "message"),
    [
        ("normalizer", {"type": "Replace", "pattern": {"String": "a"}, "content": "b"}, "Replace"),
        ("pre_tokenizer", {"type": "Metaspace", "replacement": "_"}, 'replacement "_"'),
        ("pre_tokenizer", {"type": "Whitespace"}, "Whitespace"),
        ("decoder", {"type": "Metaspace"}, "the decoder .*Metaspace"),
        ("model", {"vocab": {"a": 0}, "merges": [], "byte_fallback": True}, "<0x00> to <0xFF>"),
    ],
)
@pytest.mark.parametrize("reference", ["gemma"], indirect=True)
def test_refuses_what_it_cannot_reproduce(driver, reference, tmp_path, stage, value, message):
    path = tmp_path / "tokenizer.json"
    path.write_text(json.dumps(json.loads(reference.to_str()) | {stage: value}))
    with pytest.raises(driver.Error, match=message):
        driver("load", path=str(path))
