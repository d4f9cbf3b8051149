"""--help, and what a mistyped command gets."""

import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PROGRAM = ROOT / os.environ.get("NYBBLE_BUILD_DIR", "build") / "nybble"
COMMANDS = "serve run pull connect explain bench eval quantize tune selftest".split()


def nybble(*arguments):
    return subprocess.run([PROGRAM, *arguments], capture_output=True, text=True)


def test_the_version_and_the_shared_flags_are_printed():
    assert re.fullmatch(r"nybble \d+\.\d+\.\d+\n", nybble("--version").stdout)
    assert "--max-model-len" in nybble("serve", "--help").stdout


def test_the_commands_are_listed():
    assert re.findall(r"^  (\w+)  ", nybble("--help").stdout, re.M) == COMMANDS
    assert (nybble().returncode, nybble().stderr) == (2, nybble("--help").stdout)


@pytest.mark.parametrize("command", COMMANDS)
def test_help_is_short_and_its_examples_parse(command):
    lines = nybble(command, "--help").stdout.splitlines()
    assert len(lines) <= 55 and max(map(len, lines)) <= 100
    examples = [shlex.split(line)[1:] for line in lines[lines.index("EXAMPLES") + 1 :]]
    assert examples
    for example in examples:
        # That file is read last, so the flags before it have passed and nothing runs.
        done = nybble(*example, "--config", "/no/such.yaml")
        assert example[0] == command
        assert done.returncode == 2 and "/no/such.yaml" in done.stderr, done.stderr


@pytest.mark.parametrize(
    ("word", "advice"),
    [
        ("srve", "did you mean serve?"),
        ("--verison", "did you mean --version?"),
        ("x", "see --help"),
    ],
)
def test_a_mistyped_command_gets_a_suggestion(word, advice):
    done = nybble(word)
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.endswith(f"there is no command {word}; {advice}\n")
