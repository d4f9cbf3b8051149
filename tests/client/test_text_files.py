"""Text is UTF-8, with or without a byte-order mark. Any other encoding is refused by name."""

import json
import math

import pytest
from harness import FIXTURES, nybble
from shards import copy_fixture, edit_json, update_json

MODEL = "llama-tied-fp16"
TEMPLATE = "Réponds. {% for message in messages %}{{ message.content }}{% endfor %}\n"
ENCODINGS = ["utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]


def run(model, *flags, stdin=b"Why?\n"):
    return nybble("run", model, "--max-model-len", "256", "--max-tokens", "8", *flags, stdin=stdin)


def json_file(name):
    def write(folder):
        content = json.loads((folder / name).read_text()) | {"comment": "déjà vu"}
        return folder / name, json.dumps(content, ensure_ascii=False, indent=1), []

    return write


def flag_file(flag, name, text):
    return lambda folder: (folder / name, text, [flag, folder / name])


FILES = {
    "config": json_file("config.json"),
    "generation": json_file("generation_config.json"),
    "tokenizer": json_file("tokenizer_config.json"),
    "template": flag_file("--chat-template", "own.jinja", TEMPLATE),
    "yaml": flag_file("--config", "flags.yaml", "# Modèle\nseed: 3\n"),
}


@pytest.mark.parametrize("kind", FILES)
def test_files_are_utf_8(tmp_path, kind):
    folder = copy_fixture(MODEL, tmp_path)
    file, text, flags = FILES[kind](folder)

    def saved_as(encoding):
        file.write_text(text, encoding)
        return run(folder, *flags)

    plain = saved_as("utf-8")
    assert plain.returncode == 0 and saved_as("utf-8-sig").stdout == plain.stdout
    for encoding in ENCODINGS:
        result = saved_as(encoding)
        assert (result.returncode, result.stdout) == (2 if flags else 1, b"")
        assert f"{file.name} is not UTF-8".encode() in result.stderr
        assert b"save it as UTF-8" in result.stderr


def test_what_run_reads_is_utf_8():
    model = FIXTURES / MODEL
    assert run(model, stdin="Why?\r\n".encode("utf-8-sig")).stdout == run(model).stdout != b""
    for encoding in ENCODINGS:
        result = run(model, stdin="Où?\n".encode(encoding))
        assert (result.returncode, result.stdout) == (1, b"")
        assert b"standard input is not UTF-8 text: line 1" in result.stderr
    assert b"line 3 has the byte 0xF9" in run(model, stdin="a\n\nOù?\n".encode("cp1252")).stderr
    for flag in ("--prompt", "--system"):
        result = run(model, flag, "Où?".encode("cp1252"))
        assert result.returncode != 0 and b"not UTF-8" in result.stderr


def test_run_says_when_it_has_no_template(tmp_path):
    folder = copy_fixture(MODEL, tmp_path)
    edit_json(folder / "tokenizer_config.json", lambda config: config.pop("chat_template"))
    unasked, asked = run(folder), run(folder, "--raw")
    assert unasked.stdout == asked.stdout != b""
    assert b"no chat template" in unasked.stderr and b"no chat template" not in asked.stderr


def test_json_may_hold_the_infinities_and_nan_that_python_writes(tmp_path):
    folder = copy_fixture(MODEL, tmp_path)
    extra = {"limits": [-math.inf, math.inf], "loss": math.nan, "note": 'a "NaN": Infinity'}
    for name in ("config.json", "generation_config.json", "tokenizer_config.json"):
        update_json(folder / name, extra)
    assert run(folder).stdout == run(FIXTURES / MODEL).stdout != b""

    assert nybble("quantize", folder, tmp_path / "out").returncode == 0
    written = json.loads((tmp_path / "out/config.json").read_text())
    assert written["limits"] == [{"__float__": "-Infinity"}, {"__float__": "Infinity"}]
    assert written["note"] == extra["note"]

    for key, value in [("rms_norm_eps", math.nan), ("max_position_embeddings", math.inf)]:
        config = json.loads((FIXTURES / MODEL / "config.json").read_text()) | {key: value}
        (folder / "config.json").write_text(json.dumps(config))
        assert f"{key} is {json.dumps(value)}, but must be".encode() in run(folder).stderr
