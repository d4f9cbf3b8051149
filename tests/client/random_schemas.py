"""Seeded random JSON Schemas, and the judge of their answers."""

import json
from decimal import Decimal

import jsonschema

NAMES = ["a", "b", "id", "kind", "x-1", "é", 'q"r']
VALUES = [None, True, False, 0, 1, -3, 2.5, 10, "", "a", "ab", "7", "é\n", [], [1], {}, {"a": 1}]
PATTERNS = [
    *("^[a-z]+$", "^[A-Z]{2}-[0-9]{3}$", "^https://", "@", r"\S", r"^\w+$", r"\W", r"\d$", "^a|b$"),
    *(r"^C:\\[A-Z][a-z]{2,8}$", '^"[a-c]*"$', r"^a\nb$", "^.{2,5}$", "^[^a-m]*$", "^(ab)*$"),
    *("^[A-Za-z0-9_-]{1,255}$", r"^(?!\.)(?!.*\.\.)[a-z.]+@[a-z]+$", r"^(?=.*\d)[a-z\d]{3,6}$"),
    *(r"\bok\b", "(?<!a)b", "^[é🙂]+$"),
]
BOUNDS = [-1000, -7, -1, -0.5, 0, 1e-7, 0.1, 1, 2.5, 3, 10, 99, 255, 1e6, 2**53 - 1]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]


class Schemas:
    """Each keyword of draft 2020-12 turns up, alone and beside the others."""

    def __init__(self, random):
        self.random = random
        self.references = []

    def document(self):
        definitions = {}
        for name in ["one", "two"][: self.random.choice([0, 0, 1, 2])]:
            definitions[name] = self.schema(1)
            self.references.append(f"#/$defs/{name}")
        root = self.schema(3, self.random.choice([*TYPES[2:], "object", "object"]))
        if self.random.random() < 0.1 and "properties" in root:
            root["properties"]["next"] = {"anyOf": [{"$ref": "#"}, {"type": "null"}]}
        return root | ({"$defs": definitions} if definitions else {})

    def schema(self, depth, kind=None):
        pick = self.random.choice
        if kind is None and self.random.random() < 0.15:
            references = [{"$ref": reference} for reference in self.references]
            listed = [{"const": pick(VALUES)}, {"enum": self.random.sample(VALUES, 4)}]
            return pick([True, {}, *listed, *listed, *references])
        kind = kind or pick(TYPES if depth > 0 else TYPES[:5])
        types = kind if self.random.random() < 0.85 else sorted({kind, pick(TYPES)})
        return {"type": types} | self.keywords(kind, depth, 0.3)

    def keywords(self, kind, depth, share):
        """About that share of the type's keywords, and now and then a combinator."""
        options = self.keywords_of(kind, depth)
        chosen = {name: make() for name, make in options.items() if self.random.random() < share}
        if kind == "object" and depth > 0 and self.random.random() < 0.8:
            chosen["properties"] = options["properties"]()
        if depth > 0 and self.random.random() < 0.3:
            chosen |= self.combinator(kind, depth - 1)
        return chosen

    def combinator(self, kind, depth):
        def part():
            if self.random.random() < 0.3:
                return self.schema(depth)
            return self.keywords(kind, depth, 0.25)

        name = self.random.choice(
            ["anyOf", "anyOf", "oneOf", "oneOf", "allOf", "not", "if", "$ref"]
        )
        if name == "$ref":
            return {name: self.random.choice(self.references)} if self.references else {}
        if name == "if":
            return {"if": part(), "then": part(), "else": part()}
        return {name: part() if name == "not" else [part() for _ in range(self.count(2, 3))]}

    def count(self, low, high):
        return self.random.randint(low, high)

    def keywords_of(self, kind, depth):
        pick, count = self.random.choice, self.count

        def child():
            return self.schema(depth - 1)

        def names(most):
            return self.random.sample(NAMES, count(1, most))

        def rarely(make, otherwise):
            return lambda: make() if self.random.random() < 0.4 else otherwise

        if kind in ("integer", "number"):
            lower = {name: lambda: pick(BOUNDS[:10]) for name in ("minimum", "exclusiveMinimum")}
            upper = {name: lambda: pick(BOUNDS[5:]) for name in ("maximum", "exclusiveMaximum")}
            return lower | upper | {"multipleOf": lambda: pick([2, 3, 0.5, 0.01, 7, 100, 1.5])}
        if kind == "string":
            return {
                "minLength": lambda: count(0, 4),
                "maxLength": lambda: pick([3, 4, 8, 12, 40, 255]),
                "pattern": lambda: pick(PATTERNS),
            }
        if kind == "array":
            return {
                "items": child,
                "prefixItems": lambda: [child() for _ in range(count(1, 2))],
                "minItems": lambda: count(0, 3),
                "maxItems": lambda: count(2, 5),
                "uniqueItems": rarely(lambda: True, False),
                "contains": rarely(child, True),
                "minContains": rarely(lambda: count(0, 2), 1),
                "maxContains": rarely(lambda: count(1, 2), 9),
                "unevaluatedItems": rarely(lambda: pick([False, child()]), True),
            }
        if kind == "object":
            return {
                "properties": lambda: {name: child() for name in names(4)},
                "required": lambda: names(2),
                "additionalProperties": lambda: pick([False, False, True, child()]),
                "patternProperties": rarely(lambda: {pick(["^x-", "^[a-c]$", "d"]): child()}, {}),
                "propertyNames": rarely(lambda: self.keywords("string", 0, 0.4), True),
                "minProperties": lambda: count(0, 2),
                "maxProperties": lambda: count(2, 4),
                "dependentRequired": rarely(lambda: {pick(NAMES): names(2)}, {}),
                "dependentSchemas": rarely(lambda: {pick(NAMES): {"required": names(1)}}, {}),
                "unevaluatedProperties": rarely(lambda: pick([False, child()]), True),
            }
        return {}


def is_valid(schema, text):
    """By jsonschema. It finds 0.07 no multiple of 0.01 in floats, so that keyword gets decimals."""
    judge = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    source = json.dumps(schema)
    return any(
        judge(json.loads(source, parse_float=number)).is_valid(json.loads(text, parse_float=number))
        for number in ([float, Decimal] if "multipleOf" in source else [float])
    )


def as_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
