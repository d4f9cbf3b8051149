"""`nybble run` shows a model the images that the server would."""

import base64
from collections.abc import Iterator
from pathlib import Path

import pytest
from harness import FIXTURES, Server, failure, nybble, running_server
from PIL import Image

MODEL = FIXTURES / "qwen35-vision"
GREEDY = ["--temperature", "0", "--max-tokens", "12", "--max-model-len", "512"]


@pytest.fixture(scope="module")
def seeing() -> Iterator[Server]:
    with running_server(MODEL, "--max-model-len", "512") as started:
        yield started


@pytest.fixture
def files(tmp_path: Path) -> list[Path]:
    paths = [tmp_path / "red.png", tmp_path / "a blue.png"]
    for path, colour in zip(paths, ["red", "blue"], strict=True):
        Image.new("RGB", (32, 24), colour).save(path)
    return paths


def answer(server: Server, *files: Path) -> str:
    urls = [f"data:image/png;base64,{base64.b64encode(f.read_bytes()).decode()}" for f in files]
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    question = {"role": "user", "content": [*parts, {"type": "text", "text": "What?"}]}
    return server.chat([question]).choices[0].message.content + "\n"


def run(*flags: str | Path, stdin: str = "", **variables: str) -> str:
    done = nybble("run", MODEL, *GREEDY, *flags, stdin=stdin.encode(), status=0, **variables)
    return done.stdout.decode()


def test_the_flag_sends_each_image_in_order(seeing: Server, files: list[Path]) -> None:
    both = answer(seeing, *files)
    assert both not in (answer(seeing), answer(seeing, files[1]), answer(seeing, *files[::-1]))
    assert run("-p", "What?", "--image", files[0], "--image", files[1]) == both


def test_the_command_sends_them_with_the_next_message(seeing: Server, files: list[Path]) -> None:
    lines = ["/image ~/red.png", f"/image '{files[1]}' ", "What?"]
    lines += ["/clear", f"/image {files[0]}", "/clear", "What?"]
    printed = run(stdin="\n".join(lines), HOME=str(files[0].parent))
    assert printed == answer(seeing, *files) + answer(seeing)


def test_raw_text_takes_no_image(files: list[Path]) -> None:
    log = failure("run", MODEL, "--raw", "-p", "What?", "--image", files[0])
    assert "--image needs a chat template" in log
