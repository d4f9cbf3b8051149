"""`nybble run` on a pseudo-terminal."""

import contextlib
import fcntl
import os
import pty
import re
import select
import signal
import struct
import subprocess
import termios
from collections.abc import Iterator
from pathlib import Path

import pytest
from harness import EXACT, PATIENCE, PROGRAM, environment
from scripted_model import ScriptedModel

UP, LEFT, HOME, DELETE = "\x1b[A", "\x1b[D", "\x01", "\x1b[3~"
ASKS_FOR_MARKED_PASTES = "\x1b[?2004h"
FIGURES = r"\[(\d+) prompt tokens \((\d+) cached\), (\d+) output tokens?, first token in (.*?)\]"
# It refuses a message that starts with "say", and its error quotes that message.
QUOTING = (
    "{% set text = messages[-1].content %}{% if text.startswith('say') %}"
    "{{ raise_exception('got ' ~ text[:200] | tojson ~ '.') }}{% endif %}"
    "{% for m in messages %}{{ m.content }}{% endfor %}"
)


class Terminal:
    def __init__(self, fd: int, process: subprocess.Popen[bytes]) -> None:
        self.fd, self.process, self.unread = fd, process, b""

    def _read(self) -> None:
        self.unread += os.read(self.fd, 1 << 16)

    def wait_for(self, pattern: str) -> list[str]:
        while not (found := re.search(pattern.encode(), self.unread, re.DOTALL)):
            assert select.select([self.fd], [], [], PATIENCE)[0], self.unread
            self._read()
        self.unread = self.unread[found.end() :]
        return [group.decode() for group in found.groups()]

    def wait_for_prompt(self) -> None:
        self.wait_for(re.escape(ASKS_FOR_MARKED_PASTES) + ".*?> ")

    def press(self, keys: str) -> None:
        data = keys.encode()
        while data:
            readable, writable, _ = select.select([self.fd], [self.fd], [], PATIENCE)
            if readable:
                self._read()
            else:
                assert writable, self.unread
                data = data[os.write(self.fd, data[:1024]) :]

    def enter(self, keys: str) -> None:
        self.wait_for_prompt()
        self.press(keys + "\r")

    def received(self, keys: str) -> str:
        """What the model's template gets, as JSON."""
        self.enter(keys)
        return self.wait_for(r'got ("[^\r]*")\.')[0]

    def is_as_it_was(self) -> bool:
        wanted = termios.ICANON | termios.ECHO | termios.ISIG
        return termios.tcgetattr(self.fd)[3] & wanted == wanted


def pasted(text: str) -> str:
    return f"\x1b[200~{text}\x1b[201~"


@contextlib.contextmanager
def chat(model: Path, *flags: str) -> Iterator[Terminal]:
    ours, theirs = pty.openpty()
    fcntl.ioctl(ours, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    command = ["setsid", "--ctty", PROGRAM, "run", model, *EXACT, "--temperature", "0", *flags]
    variables = environment({"TERM": "xterm", "LC_ALL": "C"})
    process = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=variables)
    try:
        yield Terminal(ours, process)
    finally:
        process.kill()
        process.wait()
        os.close(ours)
        os.close(theirs)


@pytest.fixture(scope="module")
def model(tmp_path_factory: pytest.TempPathFactory) -> ScriptedModel:
    """Its prompts have a token for each byte."""
    return ScriptedModel(tmp_path_factory.mktemp("model"), [["One", " two", "."]], QUOTING)


@pytest.fixture
def terminal(model: ScriptedModel) -> Iterator[Terminal]:
    with chat(model.folder, "--max-model-len", "512") as started:
        yield started


def test_a_line_can_be_edited_and_recalled(terminal: Terminal) -> None:
    assert terminal.received(f"xsay 日c{LEFT}{LEFT}é{HOME}{DELETE}") == '"say é日c"'
    assert terminal.received("say a\x1b\rb") == r'"say a\nb"'
    assert terminal.received(f"{UP}{UP}!") == '"say é日c!"'


def test_a_paste_is_one_message(terminal: Terminal) -> None:
    keys = "say " + pasted("a\rb\r\n\tc\n/exit\r\x03\x04\x1b[D") + "d"
    assert terminal.received(keys) == r'"say a\nb\n\tc\n/exit\n[Dd"'


def test_a_long_paste_arrives_whole(terminal: Terminal) -> None:
    text = "x" * 5000 + "\r" + "a line of code\r" * 3000
    terminal.enter(pasted(text))
    assert terminal.wait_for(r"the prompt has (\d+) tokens") == [str(len(text))]


def test_an_answer_has_its_speed_and_commands_do_not_reach_the_model(
    terminal: Terminal, model: ScriptedModel
) -> None:
    def ask() -> list[int | str]:
        terminal.enter("0123456789" + model.cue(["One", " two", "."]))
        *counts, times = terminal.wait_for(rf"\n([^\n]*)\r\n{FIGURES}")[1:]
        return [*map(int, counts), times]

    prompt, cached, output, times = ask()
    assert (prompt, cached, output) == (11, 0, 4)
    assert re.fullmatch(r"[\d.]+ s, [\d.]+ tokens/s", times)
    terminal.enter("/help")
    terminal.wait_for("/clear .*Alt.Enter")
    assert ask()[0] == 11 + len("One two.") + 11
    terminal.enter("/clear")
    assert ask()[:2] == [11, 10]


@pytest.mark.parametrize(
    ("keys", "status"), [("\x04", 0), ("/exit\r", 0), ("\x03", 128 + signal.SIGINT)]
)
def test_leaving_restores_the_terminal(terminal: Terminal, keys: str, status: int) -> None:
    terminal.wait_for_prompt()
    terminal.press(keys)
    terminal.wait_for(re.escape("\x1b[?2004l"))
    assert terminal.process.wait(PATIENCE) == status
    assert terminal.is_as_it_was()


def test_ctrl_c_drops_what_was_typed(terminal: Terminal) -> None:
    terminal.wait_for_prompt()
    terminal.press("say no")
    terminal.wait_for("say no")
    terminal.press("\x03")
    assert terminal.received("say yes") == '"say yes"'


def test_ctrl_c_stops_an_answer_and_the_chat_goes_on(sample: Path) -> None:
    with chat(sample, "--max-model-len", "32K") as terminal:
        terminal.enter("Why?")
        terminal.wait_for(re.escape("\x1b[?2004l") + ".{20}")
        terminal.press("\x03")
        assert int(terminal.wait_for(FIGURES)[2]) < 32000
        terminal.enter("/exit")
        assert terminal.process.wait(PATIENCE) == 0
