"""Prefixes that come back from host memory and from disk, through a server."""

import contextlib
import random
import signal
import stat
from collections.abc import Iterator
from pathlib import Path

from harness import PATIENCE, TEXT, TOY, Server, eventually, nybble, running_server

SMALL = ["--max-model-len", "256", "--kv-cache-memory-bytes", "512K"]


def ask(server: Server, seed: int, key: str = "key") -> tuple[int, object]:
    """The cached tokens and the answer, with its log-probabilities."""
    prompt = random.Random(seed).choices(range(1, 200), k=200)
    body = {"prompt": prompt, "max_tokens": 4, "temperature": 0, "logprobs": 2}
    reply = server.request(TEXT, body, {"Authorization": f"Bearer {key}"})[1]
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"], reply["choices"]


def flood(server: Server) -> None:
    for seed in range(100, 108):
        ask(server, seed)


@contextlib.contextmanager
def on_disk(folder: Path, *flags: str) -> Iterator[Server]:
    with running_server(TOY, *SMALL, "--kv-offloading-dir", folder, *flags) as server:
        yield server


def test_an_evicted_prefix_returns_from_host_memory_and_nothing_is_written(tmp_path: Path) -> None:
    homes = {name: str(tmp_path) for name in ("HOME", "TMPDIR", "XDG_CACHE_HOME")}
    for size, expected in (("0", 0), ("0.01", 199)):
        with running_server(TOY, *SMALL, "--kv-offloading-size", size, **homes) as server:
            answer = ask(server, 1)[1]
            flood(server)
            assert ask(server, 1) == (expected, answer)
            assert server.metric("nybble:kv_offload_restored_tokens_total") == expected
            flood(server)
            server.request("/reset_prefix_cache", method="POST")
            assert ask(server, 1) == (0, answer)
    assert list(tmp_path.iterdir()) == []


def test_sigterm_saves_the_resident_prefixes_for_this_user_alone(tmp_path: Path) -> None:
    with on_disk(tmp_path) as server:
        answer = ask(server, 1)[1]
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")} == {0o700, 0o600}
    with on_disk(tmp_path) as server:
        assert ask(server, 1) == (199, answer)
        assert server.metric("nybble:kv_offload_from_disk_bytes_total") > 0


def test_what_was_evicted_survives_a_kill(tmp_path: Path) -> None:
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(on_disk(tmp_path))
        answer = ask(server, 1)[1]
        flood(server)
        eventually(lambda: len(list(tmp_path.rglob("*.kv"))) > 8)
        server.process.kill()
        assert server.process.wait(PATIENCE) == -signal.SIGKILL
        with contextlib.suppress(AssertionError):  # The harness expects a clean exit.
            stack.close()
    with on_disk(tmp_path) as server:
        assert ask(server, 1) == (199, answer)


def test_keys_and_resets_hold_across_a_restart(tmp_path: Path) -> None:
    with on_disk(tmp_path, "--api-key", "first", "second") as server:
        ask(server, 1, "first")
        ask(server, 2, "second")
        server.request("/reset_prefix_cache", None, {"Authorization": "Bearer second"}, "POST")
        ask(server, 3, "second")
    with on_disk(tmp_path, "--api-key", "second", "first") as server:
        assert ask(server, 1, "second")[0] == ask(server, 2, "second")[0] == 0
        assert ask(server, 1, "first")[0] == ask(server, 3, "second")[0] == 199


def test_bad_values_are_refused_by_name(tmp_path: Path) -> None:
    (tmp_path / "file").touch()
    for flag, value in (
        ("--kv-offloading-size", "-1"),
        ("--kv-offloading-size", "1000000"),
        ("--kv-offloading-backend", "lmcache"),
        ("--kv-offloading-dir", str(tmp_path / "file")),
    ):
        result = nybble("serve", TOY, "--port", "0", f"{flag}={value}")
        assert result.returncode != 0 and flag in result.stderr
