"""A folder of src/ includes only its own headers and those of the rows below it."""

import os
import re
from pathlib import Path

import pytest

SRC = Path(__file__).resolve().parents[2] / "src"

# Top to bottom. A file belongs to the longest entry that its path starts with, and the entries of
# one row do not include each other.
ROWS = [
    ["server/", "library/", "python/", "cli/"],
    ["options/"],
    ["frontend/"],
    ["engine/"],
    ["text/"],
    ["models/", "cache/"],
    ["graph/"],
    ["kernels/selftest/"],
    ["kernels/timing/"],
    ["kernels/open."],
    ["kernels/cpu/", "kernels/cuda/", "kernels/hip/"],
    ["kernels/gpu/"],
    ["kernels/catalog/"],
    ["device/"],
    ["ops/", "checkpoint/", "media/"],
    ["base/"],
]
ROW_OF = {layer: row for row, layers in enumerate(ROWS) for layer in layers}
ALLOWED = {("cli/serve.cpp", "server/")}
INCLUDE = re.compile(r'^\s*#\s*include\s*["<]([^">]+)[">]', re.MULTILINE)
# These serve every model family alike, so only their comments may name one.
GENERAL = ("engine/", "cache/", "graph/", "kernels/", "device/", "ops/", "checkpoint/", "base/")
FAMILY = re.compile(r"(?i:llama|qwen|mistral|deepseek|nemotron|gpt.?oss)|[Gg]emma")


def layer_of(path):
    return max((layer for layer in ROW_OF if path.startswith(layer)), key=len, default=None)


def faults_in(src):
    sources = [
        path for path in src.rglob("*") if path.suffix in (".h", ".cpp", ".cu", ".cuh", ".hip")
    ]
    assert sources
    for source in sorted(sources):
        name = source.relative_to(src).as_posix()
        code = re.sub(r"(?m)(^|\s)//.*", "", source.read_text())
        layer = layer_of(name)
        if layer is None:
            yield f"{name} is in no layer"
            continue
        if name.startswith(GENERAL) and (family := FAMILY.search(code)):
            yield f"{name} names {family[0]}"
        for included in INCLUDE.findall(code):
            beside = source.parent / included
            header = os.path.relpath(beside if beside.exists() else src / included, src)
            other = layer_of(header)
            if other in (None, layer) or (name, other) in ALLOWED:
                continue
            if ROW_OF[other] <= ROW_OF[layer]:
                yield f"{name} includes {header}"


def test_sources_keep_to_their_layers():
    assert list(faults_in(SRC)) == []


@pytest.mark.parametrize(
    ("source", "line", "fault"),
    [
        ("engine/a.cpp", '#include "base/b.h"  // as for Llama', None),
        ("text/bpe/a.h", '#include "text/b.h"\n#include <vector>', None),
        ("cli/serve.cpp", '#include "server/b.h"', None),
        ("cli/run.cpp", '#include "server/b.h"', "includes server/b.h"),
        ("base/a.h", '#include "engine/b.h"', "includes engine/b.h"),
        ("cache/a.h", "  #  include <models/b.h>", "includes models/b.h"),
        ("ops/a.cpp", '#include "../engine/b.h"', "includes engine/b.h"),
        ("kernels/gpu/a.cu", '#include "kernels/cuda/b.cuh"', "includes kernels/cuda/b.cuh"),
        ("checkpoint/a.cpp", 'if (type == "qwen3") return;', "names qwen"),
        ("utils/a.h", "", "is in no layer"),
    ],
)
def test_the_check_finds_faults(tmp_path, source, line, fault):
    for name, text in [("engine/b.h", ""), (source, line)]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(faults_in(tmp_path)) == ([f"{source} {fault}"] if fault else [])
