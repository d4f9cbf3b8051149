"""Python's values as the flags and the JSON that the engine reads and checks."""

import json
import os
from collections.abc import Iterator, Mapping
from typing import Any


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):  # NumPy's and torch's arrays and scalars
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, set | frozenset | range):
        return list(value)
    raise TypeError(f"a {type(value).__name__} is not a number, string, list or dict")


def to_json(fields: Mapping[str, Any]) -> str:
    members = []
    for name, value in fields.items():
        if value is None:
            continue
        try:
            text = json.dumps(value, default=_plain, allow_nan=False)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{name} cannot be used: {error}") from None
        members.append(f"{json.dumps(name)}:{text}")
    return "{" + ",".join(members) + "}"


def to_flags(keywords: Mapping[str, Any]) -> Iterator[str]:
    for name, given in keywords.items():
        for value in given if isinstance(given, list | tuple | set) else [given]:
            if value is None:
                continue
            if isinstance(value, bool | Mapping):
                text = json.dumps(value, default=_plain)
            elif isinstance(value, os.PathLike):
                text = os.fsdecode(value)
            else:
                text = str(value)
            yield f"--{name}={text}"
