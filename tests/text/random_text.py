"""Seeded text in many scripts, rich in what tokenizers and templates get wrong."""

PHRASES = [
    "The quick brown fox doesn't jump; it'll WALK, they'VE said. I'M sure he'd agree.",
    "def f(x):\n\treturn {'a': x ** 2, \"b\": [1.5e-3, 0x1F]}  # note\r\n",
    "Größe, Straße, naïve café, İstanbul ılık, Tiếng Việt rất đẹp",
    "Съешь ещё этих мягких булок. ΟΔΟΣ Οδυσσέας",
    "今天天气很好。東京タワーは３３３メートルです。",
    "안녕하세요 세계 \u1112\u1161\u11ab\u1100\u1173\u11af",
    "नमस्ते दुनिया क़िला ১২৩ தமிழ் ภาษาไทยน้ำ",
    "مَرْحَبًا بالعالم ١٢٣٤٥ שָׁלוֹם עוֹלָם",
    "👩‍👩‍👧‍👦 👍🏽 🇯🇵 ❤️ 1️⃣",
    "1234567890 3.14159 1,000,000 ½ Ⅷ x²",
]
ODDITIES = [
    *" \t\n\r\v\f\0\x04\x1c\x7f\x85\xa0\xad\u1680\u180e\u2003\u200b\u2028\u3000\ufeff\ufffd",
    *["  ", "    ", "\n\n", " \n ", "\r\n", "'s", "'S", "'\u017f", "'Ll", "'\u212a", "\u212b"],
    *["\\", '"', "'", "<", "&", "_", "{{", "%}"],
]
BLOCKS = [
    (0x20, 0x7E),
    (0xA0, 0x24F),
    (0x300, 0x36F),  # combining marks
    (0x591, 0x6FF),
    (0x900, 0xFFF),
    (0x1100, 0x11FF),  # Hangul letters, which compose
    (0x1AB0, 0x1AFF),  # combining marks, most of them recent
    (0x1DC0, 0x1FFF),
    (0xAC00, 0xAC40),
    (0x1F300, 0x1FAFF),
    (0xE000, 0x10FFFF),
]


def random_text(rng, pieces, extras=(), blocks=BLOCKS):
    def piece():
        kind = rng.random()
        if kind < 0.35:
            phrase = rng.choice(PHRASES)
            start = rng.randrange(len(phrase))
            return phrase[start : start + rng.randint(1, 30)]
        if kind < 0.6:
            return rng.choice(ODDITIES) * rng.choice([1, 1, 1, 2, 5])
        if kind < 0.75 and extras:
            return rng.choice(extras)
        first, last = rng.choice(blocks)
        return "".join(chr(rng.randint(first, last)) for _ in range(rng.randint(1, 4)))

    return "".join(piece() for _ in range(rng.randint(0, pieces)))


def recurring_chats(rng, separators, count):
    """Chats of the same few passages: at the start, and after each of the separators."""
    passages = [f"a{random_text(rng, 8)} with enough words in it to be cached" for _ in range(6)]
    for _ in range(count):
        turns = (rng.choice(passages) + rng.choice(separators) for _ in range(rng.randint(1, 4)))
        yield "".join(turns)
