"""What `nybble connect` prints. tests/ecosystem/agents gives it to the real clients."""

import json
import socket
import subprocess
from collections.abc import Iterator
from pathlib import Path

import pytest
from harness import TOY, Server, failure, nybble, running_server

NAME = """it's "$(touch x)" `a` \\é"""
KEY = {"VLLM_API_KEY": "a secret"}


@pytest.fixture(scope="module")
def url() -> Iterator[str]:
    flags = ["--served-model-name", NAME, "other", "--max-model-len", "200"]
    with running_server(TOY, *flags, **KEY) as server:
        yield f"http://127.0.0.1:{server.port}"


@pytest.fixture
def closed_url() -> Iterator[str]:
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{unused.getsockname()[1]}"


def setup_of(*arguments: str, **variables: str) -> str:
    printed = nybble("connect", *arguments, status=0, **KEY, **variables).stdout
    assert "secret" not in printed
    return printed


def exported(script: str, folder: Path) -> dict[str, str]:
    variables = KEY | {"TMPDIR": str(folder), "PATH": "/usr/bin:/bin"}
    lines = subprocess.check_output(["sh", "-ec", f"{script}env"], env=variables, cwd=folder)
    return dict(line.split("=", 1) for line in lines.decode().splitlines())


def test_claude_gets_the_name_the_context_and_the_key(url: str, tmp_path: Path) -> None:
    variables = exported(setup_of("claude", "--url", url), tmp_path)
    assert [value for name, value in variables.items() if name.endswith("_MODEL")] == [NAME] * 4
    assert variables["ANTHROPIC_BASE_URL"] == url
    assert variables["ANTHROPIC_AUTH_TOKEN"] == "a secret"
    assert variables["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] == "200"
    assert list(tmp_path.iterdir()) == []


def test_aider_gets_them_too(url: str, tmp_path: Path) -> None:
    variables = exported(setup_of("aider", "--url", f"{url}/v1/"), tmp_path)
    assert (variables["OPENAI_API_BASE"], variables["OPENAI_API_KEY"]) == (f"{url}/v1", "a secret")
    metadata = json.loads(Path(variables["AIDER_MODEL_METADATA_FILE"]).read_text())
    assert variables["AIDER_MODEL"] == f"openai/{NAME}"
    assert metadata[f"openai/{NAME}"]["max_input_tokens"] == 200


def test_codex_gets_a_config(url: str) -> None:
    tomllib = pytest.importorskip("tomllib")
    config = tomllib.loads(setup_of("codex", "--url", url.removeprefix("http://")))
    assert (config["model"], config["model_context_window"]) == (NAME, 200)
    provider = config["model_providers"][config["model_provider"]]
    assert (provider["base_url"], provider["env_key"]) == (f"{url}/v1", "VLLM_API_KEY")
    assert tomllib.loads(setup_of("codex", "--url", url, "--model", "other"))["model"] == "other"


def test_an_open_server_needs_no_key_and_a_short_context_gets_a_warning(server: Server) -> None:
    done = nybble("connect", "codex", "--url", f"127.0.0.1:{server.port}", status=0)
    assert "env_key" not in done.stdout
    assert "a context of 2048 tokens is little" in done.stderr


def test_no_proxy_is_asked_for_this_machine(url: str, closed_url: str) -> None:
    assert url in setup_of("claude", "--url", url, http_proxy=closed_url, no_proxy="a.example")


def test_mistakes_get_their_remedy(url: str, closed_url: str) -> None:
    def refusal(*arguments: str, **variables: str) -> str:
        return failure("connect", "--url", url, *arguments, **variables)

    assert "name a client" in refusal()
    assert "must be claude, codex or aider, not 'vim'" in refusal("vim")
    assert "must be an address such as" in refusal("aider", "--url", "ftp://127.0.0.1")
    assert "start `nybble serve MODEL`" in refusal("aider", "--url", closed_url)
    assert "needs an API key; export VLLM_API_KEY" in refusal("aider")
    assert "refuses the key" in refusal("aider", VLLM_API_KEY="wrong")
    assert "has a control character" in refusal("aider", VLLM_API_KEY="a\r\nb")
    assert "lists no models (status 404)" in refusal("aider", "--url", f"{url}/x", **KEY)
    assert '"other"]' in refusal("aider", "--model", "none", **KEY)


def test_a_name_that_would_command_the_terminal_is_refused() -> None:
    with running_server(TOY, "--served-model-name", "a\x1b[2J") as server:
        log = failure("connect", "claude", "--url", f"127.0.0.1:{server.port}")
    assert "change --served-model-name" in log and "\x1b" not in log
