"""The Jinja renderer against jinja2, set up as transformers sets it up."""

import json
import random
from datetime import datetime
from pathlib import Path

import jinja2
import jinja2.ext
import pytest
from jinja2.sandbox import ImmutableSandboxedEnvironment
from random_text import random_text

# Python prints a character that its own Unicode tables lack as an escape, so these are all old.
BLOCKS = [(0x20, 0x17F), (0x300, 0x36F), (0x4E00, 0x4EFF), (0x1F600, 0x1F64F)]
MARKERS = ["<think>", "</think>", "\n</think>\n\n", "<tool_response>", "</tool_response>"]


class RefusalError(Exception):
    pass


class GenerationTag(jinja2.ext.Extension):
    tags = frozenset(["generation"])

    def parse(self, parser):
        next(parser.stream)
        body = parser.parse_statements(["name:endgeneration"], drop_needle=True)
        return jinja2.nodes.CallBlock(self.call_method("print_body"), [], [], body)

    def print_body(self, caller):
        return caller()


def refuse(message):
    raise RefusalError(message)


def tojson(value, ensure_ascii=False, indent=None, separators=None, sort_keys=False):
    options = {"indent": indent, "separators": separators, "sort_keys": sort_keys}
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


JINJA = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTag, jinja2.ext.loopcontrols]
)
JINJA.filters["tojson"] = tojson
JINJA.globals.update(raise_exception=refuse, strftime_now=lambda f: datetime.now().strftime(f))


def compare(driver, source, variables, template=None):
    """Checks that both give the same text or both fail, and says whether they rendered."""
    context = f"{source[:300]!r} on {variables!a}"
    try:
        template = template or JINJA.from_string(source)
        expected = template.render({"tools": None, "documents": None, **variables})
    except Exception as error:
        expected = error
    try:
        actual = driver("render", source=source, variables=variables)
    except driver.Error as error:
        assert isinstance(expected, Exception), f"{error}, not {expected!r}: {context}"
        if isinstance(expected, RefusalError):
            assert str(error).endswith(f"refuses this conversation: {expected}"), context
        return False
    assert actual == expected, context
    return True


def text(rng, pieces=4):
    return random_text(rng, pieces, MARKERS, BLOCKS)


def random_json(rng, depth=0):
    makers = [
        lambda: text(rng, 2),
        lambda: rng.choice([None, True, False, 0, -7, 2**63, -(2**63), 1.0, -0.0, 1e16, 1e15]),
        lambda: rng.uniform(-1, 1) * 10 ** rng.randint(-20, 20),
        lambda: [random_json(rng, depth + 1) for _ in range(rng.randint(0, 3))],
        lambda: random_object(rng, depth + 1),
    ]
    return rng.choice(makers if depth < 3 else makers[:3])()


def random_object(rng, depth=0):
    keys = rng.sample(["zone", "city", "名前", "items", "a b", "type"], rng.randint(0, 3))
    return {key: random_json(rng, depth) for key in keys}


def random_content(rng):
    parts = [
        {"type": "text", "text": text(rng)},
        {"type": "image_url", "image_url": {"url": "cat.png"}},
        {"type": "video"},
        {"type": "audio"},
    ]
    choices = [text(rng), rng.choices(parts, [12, 3, 2, 1], k=2), None, random_json(rng)]
    return rng.choices(choices, [30, 5, 1, 1])[0]


def random_message(rng, role):
    message = {"role": role, "content": random_content(rng)}
    if role == "assistant" and rng.random() < 0.4:
        message["reasoning_content"] = rng.choice([text(rng), None])
    if role == "assistant" and rng.random() < 0.5:
        message["tool_calls"] = []
        for _ in range(rng.choice([0, 1, 1, 1, 1, 2])):
            arguments = random_object(rng) if rng.random() < 0.9 else '{"a": 1}'
            call = {"name": rng.choice(["weather", "brave_search"]), "arguments": arguments}
            message["tool_calls"].append({"function": call} if rng.random() < 0.9 else call)
    return message


def random_conversation(rng):
    roles = ["system"] * (rng.random() < 0.5) + ["user"] * (rng.random() < 0.9)
    others = ["user", "assistant", "tool", "system", "developer"]
    roles += rng.choices(others, [15, 25, 12, 1, 1], k=rng.randint(0, 5))
    function = {"name": "weather", "description": text(rng), "parameters": random_object(rng)}
    optional = {
        "tools": [{"type": "function", "function": function}] * rng.randint(0, 2),
        "enable_thinking": rng.random() < 0.5,
        "preserve_thinking": rng.random() < 0.5,
        "add_vision_id": True,
        "tools_in_user_message": False,
        "builtin_tools": ["brave_search", "code_interpreter"],
        "bos_token": "<s>",
    }
    return {
        "messages": [random_message(rng, role) for role in roles],
        "add_generation_prompt": rng.random() < 0.7,
        **{key: value for key, value in optional.items() if rng.random() < 0.4},
    }


def compare_on_conversations(driver, source):
    rng = random.Random(5)
    template = JINJA.from_string(source)
    rendered = sum(compare(driver, source, random_conversation(rng), template) for _ in range(400))
    assert 100 < rendered < 400, "the conversations should cover both prompts and errors"


def test_real_templates(driver, published):
    sources = {path.read_text() for path in published.glob("*/*/chat_template.jinja")}
    assert len(sources) >= 5
    for source in sorted(sources):
        compare_on_conversations(driver, source)


def test_the_samples_template(driver, sample):
    compare_on_conversations(driver, (sample / "chat_template.jinja").read_text())


def test_smollm2_template(driver, smollm2_file):
    config = json.loads(smollm2_file("tokenizer_config.json").read_text())
    compare_on_conversations(driver, config["chat_template"])


VARIABLES = {
    "s": " Héllo, wörld! ",
    "n": 7,
    "f": 2.5,
    "xs": [3, 1, 2],
    "d": {"b": 1, "a": [True, None], "C": "x"},
    "people": [
        {"name": "bo", "age": 30, "pet": {"kind": "cat"}},
        {"name": "Al", "age": 25},
        {"name": "cy", "age": 30, "pet": None},
    ],
}


def snippets(name):
    lines = (Path(__file__).parent / name).read_text().splitlines()
    return [line.replace("⏎", "\n") for line in lines if line and not line.startswith("#")]


@pytest.mark.parametrize("source", snippets("snippets_that_render.txt"))
def test_snippet_renders(driver, source):
    assert compare(driver, source, VARIABLES)


@pytest.mark.parametrize("source", snippets("snippets_that_fail.txt"))
def test_snippet_fails(driver, source):
    assert not compare(driver, source, VARIABLES)


def test_white_space_control(driver):
    rng = random.Random(6)

    def gap():
        return "".join(rng.choices([" ", "\t", "\n", "\r\n", "\xa0", "x"], k=rng.randint(0, 3)))

    def tag(opener, inside, closer):
        signs = rng.choices(["", "-", "+"], [4, 2, 1], k=2)
        return f"{opener}{signs[0]} {inside} {signs[1]}{closer}{gap()}"

    makers = [
        lambda: tag("{{", "n", "}}"),
        lambda: tag("{#", "note", "#}"),
        lambda: tag("{%", "if n", "%}") + tag("{%", "endif", "%}"),
        lambda: tag("{%", "raw", "%}") + "{{" + gap() + tag("{%", "endraw", "%}"),
    ]
    sources = [gap() + "".join(make() for make in rng.choices(makers, k=3)) for _ in range(1000)]
    assert sum(compare(driver, source, VARIABLES) for source in sources) > 500


def test_operators_on_every_pair_of_types(driver):
    values = ["missing", "none", "true", "0", "-3", "n", "f", "-0.5", "'é'", "xs", "(1, 2)", "d"]
    operators = ["+", "-", "*", "/", "//", "%", "~", "==", "<", "<=", ">", "in", "and", "or"]
    for left in values:
        for right in values:
            for operator in operators:
                if (left, operator) != ("'é'", "%"):
                    compare(driver, f"{{{{ {left} {operator} {right} }}}}", VARIABLES)
            compare(driver, f"{{{{ ({left})[{right}] }}}}", VARIABLES)


def test_filters_and_tests_on_every_type(driver):
    values = ["missing", "none", "true", "-3", "f", "s", "''", "xs", "[]", "(1,)", "d"]
    filters = """abs capitalize count default('x') dictsort e first float indent int items|list
        join('-') last length list lower map('string')|list max min reject|list reverse|list round
        safe select('none')|list sort string sum title tojson trim unique|list upper"""
    tests = """boolean callable defined false float integer iterable lower mapping none number
        sequence string true undefined upper"""
    uses = [f"| {name}" for name in filters.split()] + [f"is {name}" for name in tests.split()]
    for value in values:
        for use in uses:
            compare(driver, f"{{{{ ({value}) {use} }}}}", VARIABLES)


def test_string_operations_on_random_text(driver):
    source = """{{ [s, s.strip(), s.lstrip(t), s.rstrip(t), s.split(), s.split(none, i),
        s.rsplit(none, i), s.split(t or ' ', i), s.rsplit(t or ' ', i), s.splitlines(),
        s.splitlines(true), s.replace(t, '-', i), s.find(t), s.rfind(t), s.count(t), t in s,
        s.partition(t or ' '), s.rpartition(t or ' '), s.startswith(t), s.endswith((t, 'a')),
        s[i:j], s[j::-2], s[:i:3], s[i], s|length, s|indent(2, true), s|tojson(true), s.lower(),
        s.upper(), s.title(), s|title, s|capitalize, s < t] }}"""
    rng = random.Random(7)
    template = JINJA.from_string(source)
    for _ in range(1000):
        s = text(rng, 6)
        start = rng.randint(0, len(s))
        t = s[start : start + rng.randint(0, 2)]
        variables = {"s": s, "t": t, "i": rng.randint(-3, 4), "j": rng.randint(-30, 30)}
        assert compare(driver, source, variables, template)


def test_prints_random_json(driver):
    source = """{{ v }} {{ [v] }} {{ v|tojson }} {{ v|tojson(indent=2, sort_keys=true) }}
        {{ v|tojson(ensure_ascii=true, separators=(',', ':')) }} {{ v|tojson(indent=0) }}"""
    rng = random.Random(8)
    template = JINJA.from_string(source)
    for _ in range(1000):
        assert compare(driver, source, {"v": random_json(rng)}, template)
