"""Answers under JSON Schemas: what a model can write, and what it cannot."""

import json

import pytest
from harness import running_server
from random_schemas import as_format, is_valid
from scripted_model import ScriptedModel, in_pieces


def string(**keywords):
    return {"type": "string", **keywords}


def number(**keywords):
    return {"type": "number", **keywords}


def having(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def optional(**properties):
    return {"type": "object", "properties": properties}


def tagged(tag, **properties):
    return optional(tag={"const": tag}, **properties)


INTEGER = {"type": "integer"}
EITHER = {"anyOf": [{"required": ["name"]}, {"required": ["id"]}]}
EMAIL = r"^(?!\.)(?!.*\.\.)[a-z.]+@[a-z]+\.[a-z]{2,}$"
A, B = having(a=INTEGER), having(b=INTEGER)

# Each schema with texts, which jsonschema sorts into those that must be allowed and the others.
CASES = [
    ({"allOf": [A, B]}, '"just words"', '{"a": 1}', '{"a": 1, "b": 2}'),
    (optional(name=string(), id=INTEGER) | EITHER, '"Nile"', "{}", '{"id": 1}', '{"id": "x"}'),
    (string(anyOf=[{"maxLength": 1}, {"minLength": 3}]), "7", '"a"', '"ab"', '"abc"'),
    ({"type": "object", "required": ["a"]}, "{}", '{"a": 1}', '{"a": [], "b": {}}'),
    (string(pattern="^[a-z]+$", maxLength=4), '"abcd"', '"abcde"', '""'),
    (string(pattern="^(ab)+$", minLength=3), '"ab"', '"abab"', '"aba"'),
    (string(maxLength=40), r'"say \"hi\"\nbye"', '"a\tb"', r'"\x"', r'"\/\b\f\r\t\\"'),
    (string(minLength=1), r'"She said \"hi\"."', '""', r'"\u0000"'),
    (string(minLength=2, maxLength=2), r'"\ud83d\ude42\u00e9"', '"🙂東"', r'"\n"', '"🙂🙂🙂"'),
    (string(maxLength=255), f'"{"é" * 255}"', f'"{"é" * 256}"'),
    (string(pattern=r"^C:\\[A-Z][a-z]{2,8}$"), r'"C:\\Users"', r'"C:\Users"'),
    (string(pattern='^"a\nb"$'), r'"\"a\nb\""', '"\\"a\nb\\""'),
    (string(pattern="^https://"), '"https://example.com"', '"http://example.com"'),
    (string(pattern="@"), '"a@b"', '"ab"'),
    (string(pattern=r"\S"), '" two words "', '"  "'),
    (string(pattern="^[A-Za-z0-9_-]{1,255}$"), f'"{"a" * 255}"', f'"{"a" * 256}"'),
    (string(pattern=EMAIL), '"a.b@c.de"', '".a@c.de"', '"a..b@c.de"'),
    (string(pattern=r"(?i)(?<!a)b\b"), '"cB d"', '"Ab"', '"bc"'),
    (number(exclusiveMinimum=0, exclusiveMaximum=1e-6), "1e-7", "0.0000005", "0", "0.000001"),
    (number(minimum=-1.5, exclusiveMaximum=0.1), "-1.5", "-1.51", "0.0999999999999999999999"),
    (number(minimum=0), "1.5e-12", "3.14159265358979", "6E+23", "-1e-9"),
    (number(multipleOf=0.01), "19.99", "0.07", "0.075", "3"),
    (INTEGER | {"minimum": 0.5, "maximum": 1e20}, "1", "0", "18446744073709551616", "1.5"),
    (INTEGER | {"exclusiveMaximum": 2**64}, str(2**64 - 1), str(2**64)),
    (INTEGER | {"multipleOf": 1500, "maximum": 9000}, "4500", "-3000", "150", "10500"),
    (INTEGER | {"not": {"enum": [3, 4.0]}}, "3", "4", "34"),
    ({"oneOf": [number(), INTEGER]}, "1.5", "1", "1.0"),
    ({"$defs": {"s": string()}, "$ref": "#/$defs/s", "maxLength": 1}, '"a"', '"ab"', "1"),
    ({"$defs": {"s": string(**{"$anchor": "s"})}, "items": {"$ref": "#s"}}, '["a"]', "[1]"),
    ({"$defs": {"a/b c": INTEGER}, "allOf": [{"$ref": "#/$defs/a~1b%20c"}, {}]}, "1", '"a"'),
    (
        optional(a=INTEGER, b=INTEGER) | {"if": having(a={"const": 1}), "then": B},
        *('{"a": 1}', '{"a": 2}', '{"a": 1, "b": 2}', "{}"),
    ),
    (
        optional(a=INTEGER, b=INTEGER) | {"dependentRequired": {"a": ["b"]}},
        *('{"a": 1}', '{"b": 1}', '{"a": 1, "b": 2}'),
    ),
    (
        {"oneOf": [tagged(tag, n=INTEGER) for tag in "abcdefghij"]},
        *('{"n": 1}', '{"tag": "j", "n": 1}', '{"tag": "k"}'),
    ),
    ({"oneOf": [{"const": f"code {n}", "title": "A"} for n in range(500)]}, '"code 499"', '"x"'),
    ({"type": "array", "contains": {"const": 5}, "maxContains": 1}, "[1, 5, 2]", "[1]", "[5, 5]"),
    ({"items": string(), "uniqueItems": True}, '["ab", "a", "abc"]', '["ab", "c", "ab"]'),
    ({"items": INTEGER, "uniqueItems": True}, "[1, 12, 2]", "[12, 1, 12]"),
    ({"prefixItems": [INTEGER], "unevaluatedItems": False}, "[1]", "[1, 2]"),
    (
        {"allOf": [A], "unevaluatedProperties": string()},
        *('{"a": 1, "z": "s"}', '{"a": 1, "z": 2}'),
    ),
    (
        {"patternProperties": {"^x-": INTEGER}, "additionalProperties": string()},
        *('{"x-a": 1, "y": "s"}', '{"x-a": "s"}', '{"y": 1}'),
    ),
    (optional(a=INTEGER) | {"additionalProperties": True}, '{"a": "s"}', '{"ab": "s"}'),
    ({"propertyNames": {"maxLength": 1}, "minProperties": 2}, '{"a": 1, "b": 1}', '{"a": 1}'),
    ({"type": "object", "minProperties": 2}, '{"a": 1, "a": 1}', '{"a": 1, "b": 1}'),
    ({"enum": [[1, {"k": None}], "é\n"]}, '[1, {"k": null}]', r'"é\n"', "[1, {}]"),
    (optional(title=INTEGER, default=INTEGER, type=INTEGER), '{"title": 1}', '{"default": "x"}'),
]
# A format is enforced, though jsonschema takes it for an annotation: the good text, and the bad.
FORMATS = [
    ("date", "2024-02-29", "2023-02-29"),
    ("date-time", "2024-12-31T23:59:59.5+01:00", "2024-12-31 23:59"),
    ("time", "08:00:00Z", "24:00:00Z"),
    ("duration", "P1DT2.5S", "P1DT"),
    ("email", "a.b+c@example.co.uk", "a..b@example.com"),
    ("hostname", "a-1.example.com", "-a.com"),
    ("ipv4", "192.168.0.255", "192.168.0.256"),
    ("ipv6", "fe80::1:10.0.0.1", "1::2::3"),
    ("uri", "https://u@example.com:80/a%20b?q=1#f", "example.com/a"),
    ("uri-reference", "../a?b", "a b"),
    ("uri-template", "/users/{id}{?a,b*}", "/users/{id"),
    ("json-pointer", "/a~1b/0", "/a~2"),
    ("relative-json-pointer", "1/a", "/a"),
    ("uuid", "123e4567-e89b-12d3-a456-426614174000", "123e4567"),
]
# What no grammar can rule out: the schema, a good text, a bad one, and the keyword to blame.
CHECKED = [
    (
        having(rows={"anyOf": [{"items": A, "uniqueItems": True, "type": "array"}, A]}),
        *(
            '{"rows": [{"a": 1}, {"a": 2}]}',
            '{"rows": [{"a": 1}, {"a": 1}]}',
            "uniqueItems at /rows",
        ),
    ),
    (string(pattern=r"^(.)\1$"), '"🙂🙂"', '"ab"', "pattern at its root"),
]
SPACINGS = ['{"a":1,"b":2}', '{"a": 1, "b": 2}', '{\n  "a": 1,\n  "b": 2\n}']
TAGGED = ['So: <f>{"a": 1}</f> done', "No tag.", '<f>{"a": "x"}</f>']
LONG = f'"{"word " * 20000}"'


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    texts = [text for _, *texts in CASES for text in texts]
    texts += [json.dumps(text) for _, *texts in FORMATS for text in texts]
    texts += [text for _, good, bad, _ in CHECKED for text in (good, bad)]
    texts += [*SPACINGS, *TAGGED, LONG]
    return ScriptedModel(tmp_path_factory.mktemp("model"), map(in_pieces, texts))


@pytest.fixture(scope="module")
def server(model):
    with running_server(model.folder, "--max-model-len", "1K") as started:
        yield started


def ask(server, model, text, **fields):
    message = {"role": "user", "content": model.cue(in_pieces(text))}
    return server.request("/v1/chat/completions", {"messages": [message], **fields})[:2]


def judged_valid(schema, text):
    try:
        return is_valid(schema, text)
    except json.JSONDecodeError:
        return False


@pytest.mark.parametrize("case", CASES, ids=lambda case: json.dumps(case[0])[:60])
def test_a_text_can_be_written_if_and_only_if_it_is_valid(server, model, case):
    schema, *texts = case
    valid = {text: judged_valid(schema, text) for text in texts}
    assert set(valid.values()) == {True, False}
    fields = {"response_format": as_format(schema)}
    assert {text: model.can_say(server, in_pieces(text), **fields) for text in texts} == valid


@pytest.mark.parametrize(("name", "good", "bad"), FORMATS)
def test_formats(server, model, name, good, bad):
    fields = {"response_format": as_format(string(format=name))}
    assert model.can_say(server, in_pieces(json.dumps(good)), **fields)
    assert not model.can_say(server, in_pieces(json.dumps(bad)), **fields)


def test_a_hyphen_beside_a_class_is_a_hyphen_as_in_javascript(server, model):
    fields = {"response_format": as_format(string(pattern=r"^[\w-.]+$"))}
    assert model.can_say(server, in_pieces('"a-1.example.com"'), **fields)
    assert not model.can_say(server, in_pieces('"a b"'), **fields)


def test_a_long_string_is_checked_against_its_pattern(server, model):
    schema = string(pattern=r"^(\w+ )+$")
    assert model.can_say(server, in_pieces(LONG), response_format=as_format(schema))


@pytest.mark.parametrize(("schema", "good", "bad", "blame"), CHECKED)
def test_an_answer_that_breaks_its_schema_is_an_error(server, model, schema, good, bad, blame):
    assert model.can_say(server, in_pieces(good), response_format=as_format(schema))
    cue = model.cue(in_pieces(bad))
    messages = [{"role": "user", "content": cue}]
    own_format = {"format": {"type": "json_schema", "name": "answer", "schema": schema}}
    for path, body in {
        "/v1/chat/completions": {"messages": messages, "response_format": as_format(schema)},
        "/v1/completions": {"prompt": cue, "max_tokens": 99, "response_format": as_format(schema)},
        "/v1/responses": {"input": cue, "text": own_format},
        "/v1/messages": {"messages": messages, "max_tokens": 99, "output_config": own_format},
    }.items():
        status, reply, _ = server.request(path, body)
        assert (status, blame in reply["error"]["message"]) == (400, True), reply
        events = server.request(path, {**body, "stream": True})[1]
        assert blame in events
        for success in ('"stop"', "response.completed", "message_stop"):
            assert success not in events


def test_a_stop_string_inside_the_json_is_an_error_and_a_limit_is_not(server, model):
    fields = {"response_format": as_format({"allOf": [A, B]})}
    status, reply = ask(server, model, SPACINGS[2], stop="\n", **fields)
    assert (status, "`stop`" in reply["error"]["message"]) == (400, True)
    status, reply = ask(server, model, SPACINGS[2], max_tokens=2, **fields)
    assert (status, reply["choices"][0]["finish_reason"]) == (200, "length")


@pytest.mark.parametrize(
    ("options", "allowed"),
    [
        ({}, [True, True, True]),
        ({"disable_any_whitespace": True}, [False, True, False]),
        ({"whitespace_pattern": " ?"}, [True, True, False]),
        ({"whitespace_pattern": ""}, [True, False, False]),
    ],
)
def test_whitespace_options(server, model, options, allowed):
    outputs = {"json": {"allOf": [A, B]}, **options}
    said = [model.can_say(server, in_pieces(text), structured_outputs=outputs) for text in SPACINGS]
    assert said == allowed


def test_a_structural_tag_constrains_the_tagged_parts(server, model):
    tag = {"begin": "<f>", "end": "</f>"}
    content = {"type": "json_schema", "json_schema": A}
    triggered = {"type": "triggered_tags", "triggers": ["<f"], "tags": [tag | {"content": content}]}
    for spec in ({"structures": [tag | {"schema": A}], "triggers": ["<f"]}, {"format": triggered}):
        spec["type"] = "structural_tag"
        for fields in (
            {"response_format": spec},
            {"structured_outputs": {"structural_tag": json.dumps(spec)}},
        ):
            said = [model.can_say(server, in_pieces(text), **fields) for text in TAGGED]
            assert said == [True, True, False]


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (number(minimum=2, exclusiveMaximum=2), "no value fits the schema"),
        (having(a=INTEGER | {"exclusiveMinimum": 1, "maximum": 1.5}), "no value fits the schema"),
        (having(next={"$ref": "#"}), "no value fits the schema"),
        ({"$ref": "other.json#/a"}, '"other.json#/a", which is not in the schema'),
        ({"anyOf": [{"$ref": "#"}, INTEGER]}, "go round in a circle"),
        (optional(a={"type": "str"}), "#/properties/a/type must be null, boolean"),
        (string(maxLength="5"), '#/maxLength must be a whole number, not "5"'),
        (string(pattern="(a"), "the pattern (a is not a regular expression"),
    ],
)
def test_a_schema_that_cannot_work_is_refused_by_name(server, model, schema, message):
    status, reply = ask(server, model, "{}", response_format=as_format(schema))
    assert (status, message in reply["error"]["message"]) == (400, True), reply
