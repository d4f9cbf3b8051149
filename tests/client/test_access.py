"""Who gets in: hosts, web pages and keys."""

import socket

import pytest
from harness import CHAT, PATIENCE, TEXT, TOY, failure, running_server

BODY = {"prompt": [1], "max_tokens": 1}
ALLOW = "Access-Control-Allow-Origin"


def status_of(server, path="/v1/models", **headers):
    return server.request(path, headers={n.replace("_", "-"): v for n, v in headers.items()})[0]


def preflight(server, origin, names="authorization, content-type"):
    headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
    headers["Access-Control-Request-Headers"] = names
    return server.request(TEXT, headers=headers, method="OPTIONS")


@pytest.mark.parametrize(
    "host",
    "localhost LocalHost:1 localhost.:8000 app.localhost 127.0.0.1 192.0.2.7:80 [::1] "
    "[2001:db8::1]:8000 host.docker.internal:8000 A.Internal.".split(),
)
def test_names_that_no_page_can_own_pass(toy, host):
    assert status_of(toy, Host=host) == 200


def test_the_machines_name_passes(toy):
    assert status_of(toy, Host=f"{socket.gethostname().upper()}:8000") == 200
    assert status_of(toy, Host=f"{socket.gethostname()}.a.example") == 403


@pytest.mark.parametrize(
    "host",
    "a.example a.example:8000 localhost.a.example notlocalhost 127.0.0.1.a.example internal "
    "a.internal.example ainternal localhost@a.example a.example/.internal a.example#.localhost "
    "localhost:80.a.example localhost.. [::1].a.example [a.example] ::1 *".split(),
)
def test_other_hosts_get_403_even_from_their_own_origin(toy, host):
    for path in ("/v1/models", "/health", "/metrics", "/nowhere"):
        assert status_of(toy, path, Host=host) == 403
    status, reply, headers = toy.request(TEXT, BODY, {"Host": host, "Origin": f"http://{host}"})
    assert (status, ALLOW in headers) == (403, False)
    assert "--allowed-hosts" in reply["error"]["message"]


@pytest.mark.parametrize(
    "origin",
    "http://localhost https://localhost:3000 http://127.0.0.1:5173 http://[::1]:3000 "
    "http://0.0.0.0:8080 http://tauri.localhost tauri://localhost app://obsidian.md app://. "
    "file:// vscode-webview://1a2b3c vscode-file://vscode-app HTTP://LOCALHOST.".split(),
)
def test_this_machines_pages_and_apps_may_call(toy, origin):
    status, _, headers = preflight(toy, origin)
    assert (status, headers[ALLOW]) == (200, origin)
    assert headers["Access-Control-Allow-Methods"] == "POST"
    assert headers["Access-Control-Allow-Headers"] == "authorization, content-type"
    status, _, headers = toy.request(TEXT, {**BODY, "stream": True}, {"Origin": origin})
    assert (status, headers[ALLOW], headers["Vary"]) == (200, origin, "Origin")


@pytest.mark.parametrize(
    "origin",
    "https://a.example null http://localhost.a.example http://notlocalhost http://192.0.2.7 "
    "http://127.0.0.1.a.example http://localhost:80@a.example http://a.example/.localhost "
    "http://a.internal http://[2001:db8::1] chrome-extension://abc xapp://a https://app://a "
    "localhost http:// *".split(),
)
def test_other_pages_can_neither_use_nor_read_the_server(toy, origin):
    before = toy.metric("vllm:prompt_tokens_total")
    simple = {"Origin": origin, "Content-Type": "text/plain"}  # This needs no preflight.
    replies = [toy.request(TEXT, BODY, simple), preflight(toy, origin)]
    replies += [toy.request(path, headers=simple) for path in ("/v1/models", "/metrics", "/health")]
    for status, reply, headers in replies:
        assert (status, ALLOW in headers) == (403, False)
        assert "--allowed-origins" in reply["error"]["message"]
    assert toy.metric("vllm:prompt_tokens_total") == before


def test_the_servers_own_origin_has_its_host_and_port(toy):
    assert status_of(toy, Host="gpu.internal:8000", Origin="http://GPU.internal:8000") == 200
    assert status_of(toy, Host="gpu.internal:443", Origin="https://gpu.internal") == 200
    assert status_of(toy, Host="gpu.internal:8000", Origin="http://gpu.internal:8001") == 403
    assert status_of(toy, Host="gpu.internal:8000", Origin="http://gpu.internal") == 403


def test_a_refusal_has_each_apis_form_and_is_logged(start_server):
    fresh = start_server(TOY)
    reply = fresh.request("/v1/messages", {}, {"Origin": "https://a.example"})[1]
    assert reply["error"]["type"] == "permission_error"
    assert '"https://a.example" may not use this server' in fresh.log()
    assert "need no API key" in fresh.log()


def test_a_page_cannot_embed_a_reply_but_a_link_can_be_followed(toy):
    assert status_of(toy, Sec_Fetch_Site="cross-site", Sec_Fetch_Mode="no-cors") == 403
    assert status_of(toy, Sec_Fetch_Site="cross-site", Sec_Fetch_Mode="navigate") == 200
    assert status_of(toy, Sec_Fetch_Mode="cors") == 200  # Node's fetch


@pytest.mark.parametrize("name", ["Host: ", "Origin: http://"])
def test_a_second_header_cannot_hide_behind_the_first(toy, name):
    with socket.create_connection(("127.0.0.1", toy.port), PATIENCE) as connection:
        head = f"GET /health HTTP/1.1\r\n{name}localhost\r\n{name}a.example\r\n\r\n"
        connection.sendall(head.encode())
        assert connection.makefile("rb").readline().startswith(b"HTTP/1.1 403")


def test_flags_let_more_in(start_server, tmp_path):
    ours = "https://a.example"
    config = tmp_path / "serve.yaml"
    config.write_text(
        f"api-key: key\nallowed-origins:\n  - {ours}\n  - chrome-extension://*\n"
        "allowed-headers: [Authorization]\nallow-credentials: true\n"
    )
    wider = start_server(TOY, "--config", config, "--allowed-hosts", "llm.example,*.lan.example")
    for origin in (ours, "chrome-extension://abc", "http://localhost:3000"):
        assert preflight(wider, origin)[0] == 200  # A browser sends no key with it.
    for origin in (f"{ours}.b.example", f"{ours}:8443", "http://a.example", "null"):
        assert preflight(wider, origin)[0] == 403
    assert preflight(wider, ours, "x-other")[0] == 400
    status, _, headers = wider.request("/v1/models", headers={"Origin": ours})
    assert (status, headers[ALLOW]) == (401, ours)
    assert headers["Access-Control-Allow-Credentials"] == "true"
    for host, status in [("LLM.example:443", 200), ("a.lan.example", 200), ("a.llm.example", 403)]:
        assert status_of(wider, "/health", Host=host, Origin=f"https://{host}") == status


def test_a_star_lets_any_page_in_but_no_other_host(start_server):
    wide = start_server(TOY, "--allowed-origins", '["*"]')
    status, _, headers = wide.request(TEXT, BODY, {"Origin": "https://a.example"})
    assert (status, headers[ALLOW]) == (200, "*")
    assert status_of(wide, Host="a.example") == 403


def test_beyond_loopback_any_host_passes_but_gives_no_page_its_origin(start_server):
    public = start_server(TOY, "--host", "0.0.0.0")
    assert status_of(public, Host="llm.example") == 200
    assert status_of(public, Host="llm.example", Origin="http://llm.example") == 403
    assert status_of(public, Host="192.0.2.7:8000", Origin="http://192.0.2.7:8000") == 200
    assert "whoever can reach 0.0.0.0" in public.log()
    named = start_server(TOY, "--host", "0.0.0.0", "--allowed-hosts", "llm.example")
    assert [status_of(named, Host=host) for host in ("llm.example", "a.example")] == [200, 403]


def failed_start(folder, *flags, **variables):
    """The folder holds no model, so a start that gets past its flags fails too."""
    return failure("serve", folder, "--port", "0", *flags, **variables)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "#Xk29fj",
        "!Xk29fj",
        "&Xk29fj",
        "[]",
        "null",
        "~",
        '" "',
        "[a, null]",
        "\n  - a\n  -",
        "|\n",
    ],
)
@pytest.mark.parametrize("name", ["api-key", "api_key"])
def test_an_empty_key_in_a_config_stops_the_start(tmp_path, name, text):
    (tmp_path / "serve.yaml").write_text(f"{name}: {text}\n")
    said = failed_start(tmp_path, "--config", tmp_path / "serve.yaml", VLLM_API_KEY="other")
    assert "line 1: --api-key must not be empty" in said


def test_an_empty_key_anywhere_else_stops_it_too(tmp_path):
    for key in ("", " \r\n"):
        assert "VLLM_API_KEY must not be empty" in failed_start(tmp_path, VLLM_API_KEY=key)
    for flags in (["--api-key", ""], ["--api-key="], ["--api-key", "a", ""]):
        assert "--api-key must not be empty" in failed_start(tmp_path, *flags)
    assert "--api-key" in failed_start(tmp_path, "--api-key", "[]")
    assert "--api-key needs a value" in failed_start(tmp_path, "--api-key", "--max_num_seqs=1")
    said = failed_start(tmp_path, VLLM_API_KEY="first\nsecond")
    assert "must be one line" in said and "first" not in said
    (tmp_path / "serve.yaml").write_text("apikey:\n")
    assert "did you mean --api-key?" in failed_start(tmp_path, "--config", tmp_path / "serve.yaml")


def test_blanks_around_a_key_are_no_part_of_it(start_server, tmp_path):
    (tmp_path / "serve.yaml").write_text("api-key: |\n  Xk29fj\n")
    from_file = start_server(TOY, "--config", tmp_path / "serve.yaml")
    with running_server(TOY, VLLM_API_KEY="Xk29fj\r\n") as from_variable:
        for locked in (from_file, from_variable):
            assert (status_of(locked), status_of(locked, X_Api_Key="Xk29fj")) == (401, 200)
            assert "need an API key" in locked.log() and "Xk29fj" not in locked.log()


@pytest.mark.parametrize("model", ["llama-nvfp4", "qwen35-moe-modelopt"])
def test_different_keys_share_no_cached_prefix(start_server, model):
    shared = start_server(TOY.with_name(model), "--max-model-len", "1K", "--api-key", "ann", "bob")
    ann = [{"Authorization": "Bearer ann"}, {"X-Api-Key": "ann"}]
    ann.append({"Authorization": "Bearer wrong", "X-Api-Key": "ann"})
    bob = {"X-Api-Key": "bob"}

    def cached(path, body, headers):
        before = shared.metric("vllm:prefix_cache_hits_total")
        assert shared.request(path, body, headers)[0] == 200
        return shared.metric("vllm:prefix_cache_hits_total") - before

    text = "my number is 1234 5678. " * 6
    messages = [{"role": "user", "content": text}]
    routes = {
        TEXT: {"prompt": text, "max_tokens": 1, "n": 1},
        CHAT: {"messages": messages, "max_tokens": 1},
        "/v1/messages": {"messages": messages, "max_tokens": 1},
        "/v1/responses": {"input": messages, "max_output_tokens": 1},
    }
    for path, body in routes.items():
        body["cache_salt"] = path.ljust(1024)  # the longest
        assert cached(path, body, ann[0]) == 0
        assert all(cached(path, body, headers) > 64 for headers in ann)
        assert cached(path, body, bob) == 0
    plain = {"prompt": text, "max_tokens": 1}
    assert cached(TEXT, plain, ann[0]) == 0
    for salt in ("", "ann", "0", "0:", "1:"):
        assert cached(TEXT, {**plain, "cache_salt": salt}, bob) == 0
