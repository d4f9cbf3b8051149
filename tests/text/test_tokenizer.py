"""The tokenizer against the `tokenizers` library."""

import json
import random
import unicodedata

import pytest
from random_text import random_text, recurring_chats
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?"
SPACES = r"+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
PATTERNS = {
    "qwen3.5": CONTRACTIONS + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]" + SPACES,
    "qwen3": CONTRACTIONS + r"\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]" + SPACES,
    "llama3": CONTRACTIONS + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]" + SPACES,
}
WORD_END = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?|"
UPPER, LOWER = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
SIGNS = r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
PATTERNS["o200k"] = rf"{UPPER}*{LOWER}+{WORD_END}{UPPER}+{LOWER}*{WORD_END}\p{{N}}{{1,3}}{SIGNS}"
PATTERNS["tekken"] = rf"{UPPER}*{LOWER}+|{UPPER}+{LOWER}*|\p{{N}}{SIGNS}"
ADDED = [
    AddedToken("<|end|>", special=True, normalized=False),
    AddedToken("<|end|>!", special=True, normalized=False),
    AddedToken("<think>", normalized=False),
    AddedToken("<left>", lstrip=True, special=True, normalized=False),
    AddedToken("<right>", rstrip=True, normalized=False),
    AddedToken("<both>", lstrip=True, rstrip=True, normalized=True),
    AddedToken("word", single_word=True, normalized=False),
    AddedToken("cafe\u0301世", normalized=True),
    AddedToken("<｜wide▁open｜>", special=True, normalized=False),
    AddedToken("é!", normalized=False),
    AddedToken("\t\t", normalized=False),
]
# Without the surrogates and the planes that are empty or private.
IN_USE = [chr(c) for c in [*range(0xD800), *range(0xE000, 0x40000), *range(0xE0000, 0xE1000)]]


def split_then_bytes(pattern):
    return pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(pattern), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )


def train(kind):
    tokenizer = Tokenizer(models.BPE(ignore_merges=kind == "llama3"))
    tokenizer.decoder = decoders.ByteLevel()
    if kind in PATTERNS:
        tokenizer.pre_tokenizer = split_then_bytes(PATTERNS[kind])
    elif kind == "gpt2":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.Digits(), pre_tokenizers.ByteLevel(add_prefix_space=True)]
        )
    if kind.startswith("qwen"):
        tokenizer.normalizer = normalizers.NFC()
    rng = random.Random(1)
    trainer = trainers.BpeTrainer(
        vocab_size=3000, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator((random_text(rng, 20) for _ in range(1500)), trainer)
    tokenizer.add_tokens(ADDED)
    if kind == "llama3":
        specials = [(name, tokenizer.token_to_id(name)) for name in ("<left>", "<|end|>")]
        template = processors.TemplateProcessing("<left> $A <|end|>", special_tokens=specials)
        tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), template])
    document = json.loads(tokenizer.to_str())
    if kind == "llama3":  # Leaves words that only ignore_merges can reach.
        document["model"]["merges"] = document["model"]["merges"][::2]
    return document


@pytest.fixture(
    scope="module", params=[*PATTERNS, "gpt2", "digits-prefix-space", "sample", "smollm2"]
)
def tokenizer_file(request, tmp_path_factory):
    if request.param == "sample":
        return request.getfixturevalue("sample") / "tokenizer.json"
    if request.param == "smollm2":
        return request.getfixturevalue("smollm2_file")("tokenizer.json")
    path = tmp_path_factory.mktemp("trained") / "tokenizer.json"
    path.write_text(json.dumps(train(request.param)))
    return path


@pytest.fixture
def reference(driver, tokenizer_file):
    tokenizer = Tokenizer.from_file(str(tokenizer_file))
    assert driver("load", path=str(tokenizer_file)) == tokenizer.get_vocab_size()
    return tokenizer


def test_encodes_random_text(driver, reference):
    rng = random.Random(2)
    added = [token.content for token in reference.get_added_tokens_decoder().values()]
    extras = [*added, *(text[:-1] for text in added), "café世"]
    for _ in range(3000):
        text, special = random_text(rng, 12, extras), rng.random() < 0.5
        expected = reference.encode(text, add_special_tokens=special).ids
        assert driver("encode", text=text, special=special) == expected, ascii(text)


def test_a_cached_passage_keeps_its_tokens_wherever_it_stands(driver, reference):
    added = [token.content for token in reference.get_added_tokens_decoder().values()]
    for text in recurring_chats(random.Random(3), added, 100):
        expected = reference.encode(text, add_special_tokens=False).ids
        assert driver("encode_chat", parts=[[text, True]]) == expected, ascii(text)


def test_decodes_random_ids(driver, reference):
    rng = random.Random(3)
    size = reference.get_vocab_size()
    pools = [range(size + 5), range(300), list(reference.get_added_tokens_decoder())]
    for _ in range(1000):
        ids = [rng.choice(rng.choice(pools)) for _ in range(rng.randint(0, 8))]
        skip = rng.random() < 0.5
        assert driver("decode", ids=ids, skip=skip) == reference.decode(ids, skip), ids


def test_encodes_long_runs(driver, reference):
    for unit in ["a", " ", "\n", " \n", "7", "-", "世", "\u0301\u0323", "<right> "]:
        text = "x" + unit * 5001 + "y"
        assert driver("encode", text=text, special=True) == reference.encode(text).ids, ascii(unit)


@pytest.mark.parametrize("character_class", [r"\p{L}", r"\p{M}", r"\p{N}", r"\s", "Digits"])
def test_classifies_every_character(driver, tmp_path, character_class):
    """Each "~" merges with the byte after it, unless the pre-tokenizer has cut between them."""
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    spellings = alphabet + ["~" + letter for letter in alphabet]
    vocabulary = {spelling: index for index, spelling in enumerate(spellings)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("~", letter) for letter in alphabet]))
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.pre_tokenizer = split_then_bytes(character_class)
    if character_class == "Digits":
        tokenizer.pre_tokenizer[0] = pre_tokenizers.Digits(individual_digits=True)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    driver("load", path=str(tmp_path / "tokenizer.json"))
    for start in range(0, len(IN_USE), 256):
        text = "~" + "~".join(IN_USE[start : start + 256])
        assert driver("encode", text=text, special=False) == tokenizer.encode(text).ids, ascii(text)


def test_normalizes_every_character(driver):
    nfc = normalizers.NFC().normalize_str
    for start in range(0, len(IN_USE), 256):
        # Alone, decomposed, and between the marks of the highest and lowest combining classes.
        text = "".join(
            f"{c} {unicodedata.normalize('NFD', c)} a\u0345{c}\u0334 "
            for c in IN_USE[start : start + 256]
        )
        assert driver("nfc", text=text) == nfc(text), hex(ord(IN_USE[start]))


def test_composes_pairs(driver):
    nfc = normalizers.NFC().normalize_str
    hangul = [
        *range(0x1100, 0x1114),
        *range(0x115F, 0x1177),
        *range(0x11A6, 0x11C4),
        0xAC00,
        0xAC01,
    ]
    recent = [0x307, 0x105D2, 0x11930, 0x11935, 0x11382, 0x113C2, 0x113C9, 0x1611E, 0x16D67]
    for codes in (hangul, recent, range(0xB3C, 0xB58), range(0xDCA, 0xDE0), range(0xF71, 0xF82)):
        text = " ".join(chr(a) + chr(b) + chr(b) for a in codes for b in codes)
        assert driver("nfc", text=text) == nfc(text)


def test_repairs_bytes_as_python_does(driver):
    rng = random.Random(4)
    edges = bytes.fromhex("00 41 7f 80 8f 90 9f a0 bf c0 c1 c2 df e0 e1 ed ef f0 f1 f4 f5 ff")
    for _ in range(5000):
        raw = rng.choices(edges, k=rng.randint(0, 7))
        assert driver("repair", bytes=raw) == bytes(raw).decode(errors="replace"), raw
