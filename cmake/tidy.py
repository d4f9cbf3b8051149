"""Usage: tidy.py CLANG_TIDY BUILD JOBS SOURCE...

Runs clang-tidy on the sources as that build compiles them, which for most is a folder at a time.
"""

import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

CONFIG = Path(__file__).resolve().parents[1] / ".clang-tidy"


def units_of(build: Path, sources: list[Path]) -> list[Path]:
    """The files to read, largest first, so that no core waits long for the other at the end."""
    unit_of: dict[Path, Path] = {}
    for command in json.loads((build / "compile_commands.json").read_text()):
        unit = Path(command["file"])
        if unit.parent.name == "Unity":
            members = re.findall(r'^#include "(.*)"', unit.read_text(), re.MULTILINE)
            unit_of |= {Path(member).resolve(): unit for member in members}
    sizes: dict[Path, int] = {}
    for source in sources:
        unit = unit_of.get(source.resolve(), source)
        sizes[unit] = sizes.get(unit, 0) + source.stat().st_size
    return sorted(sizes, key=lambda unit: -sizes[unit])


def unused_usings(source: Path) -> list[str]:
    """misc-unused-using-decls reads only a unit's own file, and not those that it includes."""
    text = source.read_text()
    names = re.findall(r"^using (?:\w*::)+(\w+);", text, re.MULTILINE)
    return [name for name in names if len(re.findall(rf"\b{name}\b", text)) == 1]


def main(clang_tidy: str, build: str, jobs: str, *names: str) -> int:
    sources = [Path(name) for name in names]
    unused = [f"{file}: unused using of {name}" for file in sources for name in unused_usings(file)]
    for message in unused:
        print(message)
    command = [clang_tidy, "--quiet", f"--config-file={CONFIG}", "-p", build]
    with ThreadPoolExecutor(int(jobs)) as pool:
        runs = [[*command, str(unit)] for unit in units_of(Path(build), sources)]
        statuses = list(pool.map(subprocess.call, runs))
    return int(bool(unused) or any(statuses))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
