"""A model that writes at random, held to random schemas and to those of pydantic and Zod."""

import collections
import datetime
import decimal
import enum
import ipaddress
import json
import random
import re
import uuid
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
import pytest
import tokenizers
from harness import TOY, running_server
from pydantic import Field
from random_schemas import NAMES, VALUES, Schemas, as_format, is_valid

ZOD = json.loads((Path(__file__).parent / "schemas/zod.json").read_text())
# Values that would show a refusal as unsatisfiable to be wrong.
WITNESSES = [*VALUES, *([value] for value in VALUES), *({n: v} for n in NAMES for v in VALUES)]


@pytest.fixture(scope="module")
def write():
    """The status and reply of some answers. The bias makes strings and lists end, and escapes."""
    tokenizer = tokenizers.Tokenizer.from_file(str(TOY / "tokenizer.json"))
    marks = {'"': 5, "]": 3, "}": 3, ",": 3, "@": 2, ".": 1, "\\": 2}
    bias = {tokenizer.token_to_id(mark): value for mark, value in marks.items()}
    with running_server(TOY) as server:

        def answers(schema, seed, n, max_tokens):
            body = {"prompt": [5], "seed": seed, "n": n, "max_tokens": max_tokens}
            body |= {"temperature": 1.5, "logit_bias": bias, "response_format": as_format(schema)}
            return server.request("/v1/completions", body)[:2]

        yield answers


def finished(status, reply):
    assert status == 200, reply
    texts = [choice["text"] for choice in reply["choices"] if choice["finish_reason"] == "stop"]
    assert texts
    return texts


def test_a_thousand_random_schemas(write):
    counts = collections.Counter()
    for seed in range(1200):
        schema = Schemas(random.Random(seed)).document()
        status, reply = write(schema, seed, 1, 200)
        if status == 200:
            (choice,) = reply["choices"]
            counts[choice["finish_reason"]] += 1
            assert choice["finish_reason"] == "length" or is_valid(schema, choice["text"]), seed
        elif "no value fits" in reply["error"]["message"]:
            counts["unsatisfiable"] += 1
            assert not any(is_valid(schema, json.dumps(value)) for value in WITNESSES), seed
        else:
            counts["error"] += 1
            assert re.search("breaks the schema's|uniqueItems", reply["error"]["message"]), seed
    print(dict(counts))
    assert counts["stop"] > 1000
    assert counts["error"] < 0.02 * (counts["stop"] + counts["error"])


class Color(str, enum.Enum):
    RED = "red"
    GREEN = "green"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    name: str = Field(min_length=1)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    name: str
    age: int | None = Field(None, ge=0, le=30)


class Tree(pydantic.BaseModel, extra="forbid"):
    value: float
    children: list["Tree"] = Field([], max_length=2)


TYPES = [
    *(str, int, float, bool, Any, Color, Tree, bytes, Path, decimal.Decimal, uuid.UUID),
    *(pydantic.UUID4, datetime.date, datetime.datetime, datetime.time, ipaddress.IPv4Address),
    *(ipaddress.IPv6Address, pydantic.PositiveInt, pydantic.NegativeFloat, Literal[1, "a", None]),
    *(list[Dog], tuple[int, str], tuple[bool, ...], int | str | None, Cat | Dog),
    *(set[str], set[int], set[Color], frozenset[bool], set[int] | None),
    *(dict[str, int], dict[Color, float], dict[str, Any]),
    Annotated[Cat | Dog, Field(discriminator="kind")],
    Annotated[str, Field(pattern=r"^[a-z]\w*$", min_length=3, max_length=8)],
    Annotated[float, Field(gt=0, lt=1e-3)],
    Annotated[int, Field(multiple_of=5, ge=-20, lt=100)],
    Annotated[list[Annotated[str, Field(max_length=5)]], Field(min_length=2, max_length=3)],
    Annotated[decimal.Decimal, Field(max_digits=5, decimal_places=2)],
]


@pytest.mark.parametrize("kind", TYPES, ids=lambda kind: str(kind)[:60])
def test_pydantics_types(write, kind):
    model = pydantic.create_model("Answer", value=(kind, ...))
    schema = model.model_json_schema()
    for text in finished(*write(schema, 1, 8, 300)):
        assert is_valid(schema, text), text
        # A Decimal's schema allows more than pydantic does.
        if "Decimal" not in str(kind):
            model.model_validate_json(text)


@pytest.mark.parametrize("name", ZOD)
def test_zods_types(write, name):
    schema = ZOD[name]
    texts = finished(*write(schema, 1, 8, 600))
    if name.startswith("encodings"):  # Python's re has no \p{...}.
        schema = json.loads(re.sub(r'"\^\(\?=[^"]*"', r'"[^ -\\"a-z]"', json.dumps(schema)))
    for text in texts:
        assert is_valid(schema, text), text
