"""Runs a real coding agent against a scripted model, and prints its requests as JSON.

    unshare --map-root-user --net python agent_session.py claude|codex TEMPLATE FOLDER

The agent reads a PNG, searches for a tool, calls it and ends. It is then resumed for one more call.
It is set up by `nybble connect`, with an empty environment and FOLDER for its home.
"""

import functools
import http.client
import http.server
import importlib.util
import json
import re
import struct
import sys
import threading
import zlib
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "client"))

from connected import KEY, connect, run_client, use_only_loopback
from harness import PATIENCE, ROOT, running_server
from scripted_model import ScriptedModel
from tool_use import qwen_call

CONTEXT = 120000  # no client's default


def png():
    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 8, 8, 8, 0, 0, 0, 0))
    pixels = chunk(b"IDAT", zlib.compress(bytes(72)))
    return b"\x89PNG\r\n\x1a\n" + header + pixels + chunk(b"IEND", b"")


def program(package, path):
    return Path(importlib.util.find_spec(package).origin).parent / path


class Claude:
    name = "qwen"

    def __init__(self, home):
        self.first = [
            qwen_call("Read", {"file_path": str(home / "work/a.png")}),
            qwen_call("ToolSearch", {"query": "select:CronList", "max_results": 1}),
            qwen_call("CronList", {}),
        ]
        self.second = [qwen_call("Read", {"file_path": str(home / "work/a.txt")})]

    def set_up(self, url):
        return connect("claude", url) + "export CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1\n"

    def believed_context(self, run):
        return run(self.command("/context", resume=False))

    def command(self, prompt, resume):
        claude = program("claude_agent_sdk", "_bundled/claude")
        return [claude, *["--continue"] * resume, "--print", prompt]


class Codex:
    name = "gpt-5.5"  # Codex offers its tool search only to the models that it knows.

    def __init__(self, home):
        self.home = home
        self.first = [
            qwen_call("view_image", {"path": str(home / "work/a.png")}),
            qwen_call("tool_search", {"query": "resume agent", "limit": 1}),
            qwen_call("multi_agent_v1__resume_agent", {"id": "none"}),
        ]
        self.second = [qwen_call("exec_command", {"cmd": "cat a.txt"})]

    def set_up(self, url):
        (self.home / ".codex").mkdir()
        (self.home / ".codex/config.toml").write_text(connect("codex", url))
        return ""

    def believed_context(self, run):
        (session,) = self.home.glob(".codex/sessions/**/*.jsonl")
        return re.search(r'"model_context_window":\d+', session.read_text())[0]

    def command(self, prompt, resume):
        codex = program("codex_cli_bin", "bin/codex")
        return [codex, "exec", "--skip-git-repo-check", *["resume", "--last"] * resume, prompt]


def start_recorder(port, exchanges):
    """A proxy that keeps each POST and its reply. Returns its URL."""

    class Recorder(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            connection = http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)
            connection.request(self.command, self.path, body, dict(self.headers))
            reply = connection.getresponse()
            data = reply.read()
            if body:
                exchange = {"path": self.path, "request": json.loads(body), "status": reply.status}
                exchanges.append(exchange | {"reply": data.decode()})
            self.send_response(reply.status)
            self.send_header("Content-Type", reply.headers["Content-Type"])
            self.end_headers()
            self.wfile.write(data)

        do_GET = do_POST

    proxy = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Recorder)
    threading.Thread(target=proxy.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{proxy.server_port}"


def main(kind, template, home):
    use_only_loopback()
    agent = {"claude": Claude, "codex": Codex}[kind](home)
    work = home / "work"
    work.mkdir()
    (work / "a.png").write_bytes(png())
    (work / "a.txt").write_text("A line of text.\n")

    # Only its reasoning cues the model's next step, so a loop that loses it goes no further.
    replies = [*agent.first, "Done.", *agent.second, "Done again."]
    scripts = []
    for step, text in enumerate(replies):
        cue = "" if text.startswith("Done") else f" [script {step + 1}]"
        scripts.append(f"Step {step}.{cue}\n</think>\n\n{text}")
    corpus = "".join(page.read_text() for page in sorted(ROOT.glob("docs/*.md")))
    model = ScriptedModel(home / "model", scripts, template.read_text(), corpus=corpus)
    flags = ["--served-model-name", agent.name, "--max-model-len", str(CONTEXT)]
    exchanges, outputs = [], []
    with running_server(model.folder, *flags, **KEY) as server:
        setup = agent.set_up(start_recorder(server.port, exchanges))
        run = functools.partial(run_client, setup, home)
        for resume, script in [(False, scripts[0]), (True, scripts[len(agent.first) + 1])]:
            outputs.append(run(agent.command(f"Go on. {model.cue(script)}", resume)))
        session = {"exchanges": list(exchanges), "outputs": outputs, "log": server.log()}
        json.dump(session | {"context": agent.believed_context(run)}, sys.stdout)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
