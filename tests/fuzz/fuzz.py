"""Runs the fuzzers that `make fuzz` has built.

What they learn is kept in the build folder, and so is the input of any finding.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from seeds import SEEDS

HERE = Path(__file__).resolve().parent


def children_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def run(folder: Path, target: str, seconds: int) -> int:
    corpus = folder / "corpus" / target
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(SEEDS[target]()):
        (corpus / f"seed-{number}").write_bytes(seed)
    flags = [f"-max_total_time={seconds}", "-max_len=8192", "-timeout=60", "-print_final_stats=1"]
    command = [folder / f"{target}_fuzzer", *flags, f"-artifact_prefix={folder}/{target}-", corpus]
    before = children_seconds()
    with tempfile.TemporaryDirectory() as scratch:
        status = subprocess.run(command, env=os.environ | {"TMPDIR": scratch}).returncode
    print(f"{target}: exit status {status} after {children_seconds() - before:.0f} s of CPU time")
    return status


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", help=f"of {', '.join(SEEDS)}; the default is all")
    parser.add_argument("--build", type=Path, default=HERE.parents[1] / "build/fuzzers")
    parser.add_argument("--seconds", type=int, default=600, help="for each target")
    arguments = parser.parse_args()
    if unknown := set(arguments.targets) - set(SEEDS):
        parser.error(f"there is no target {unknown.pop()}")
    for target in arguments.targets or SEEDS:
        if run(arguments.build.resolve(), target, arguments.seconds) != 0:
            sys.exit(1)


if __name__ == "__main__":
    main()
