"""A folder of src/ includes only its own headers and those of the rows below it."""

import os
import re
from pathlib import Path

import pytest

SRC = Path(__file__).resolve().parents[2] / "src"

# Top to bottom. A file belongs to the longest entry that its path starts with.
ROWS = [
    ["python/"],
    ["library/"],
    ["cli/"],
    ["server/"],
    ["engine/"],
    ["text/"],
    ["models/", "cache/"],
    ["graph/"],
    ["kernels/selftest/", "kernels/timing/"],
    ["kernels/open."],
    ["kernels/presence.", "kernels/cpu/", "kernels/cuda/", "kernels/hip/"],
    ["kernels/gpu/"],
    ["kernels/catalog/"],
    ["device/"],
    ["ops/", "checkpoint/"],
    ["base/"],
]
ROW_OF = {layer: row for row, layers in enumerate(ROWS) for layer in layers}
INCLUDE = re.compile(r'^\s*#\s*include\s*["<]([^">]+)[">]', re.MULTILINE)


def layer_of(path):
    return max((layer for layer in ROW_OF if path.startswith(layer)), key=len, default=None)


def faults_in(src):
    sources = [
        path for path in src.rglob("*") if path.suffix in (".h", ".cpp", ".cu", ".cuh", ".hip")
    ]
    assert sources
    for source in sorted(sources):
        name = source.relative_to(src).as_posix()
        layer = layer_of(name)
        if layer is None:
            yield f"{name} is in no layer"
            continue
        for included in INCLUDE.findall(source.read_text()):
            beside = source.parent / included
            header = os.path.relpath(beside if beside.exists() else src / included, src)
            other = layer_of(header)
            if other not in (None, layer) and ROW_OF[other] <= ROW_OF[layer]:
                yield f"{name} includes {header}"


def test_sources_keep_to_their_layers():
    assert list(faults_in(SRC)) == []


@pytest.mark.parametrize(
    ("source", "line", "faults"),
    [
        ("engine/a.cpp", '#include "base/b.h"', []),
        ("text/bpe/a.h", '#include "text/b.h"\n#include <vector>', []),
        ("base/a.h", '#include "engine/b.h"', ["base/a.h includes engine/b.h"]),
        ("text/a.h", "  #  include <models/b.h>", ["text/a.h includes models/b.h"]),
        ("ops/a.cpp", '#include "../engine/b.h"', ["ops/a.cpp includes engine/b.h"]),
        (
            "kernels/gpu/a.cu",
            '#include "kernels/cuda/b.cuh"',
            ["kernels/gpu/a.cu includes kernels/cuda/b.cuh"],
        ),
        ("utils/a.h", "", ["utils/a.h is in no layer"]),
    ],
)
def test_the_check_finds_faults(tmp_path, source, line, faults):
    for name, text in [("engine/b.h", ""), (source, line)]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(faults_in(tmp_path)) == faults
