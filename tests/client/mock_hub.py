"""One model on a Hub and its CDN, at two loopback addresses."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote, urlsplit

MODEL = "owner/model"
COMMIT = "c" * 40


class Hub:
    def __init__(self, folder):
        self.folder = folder
        self.requests = []  # (method, path, headers)
        self.is_mirror = False  # A mirror's 404 has no headers.
        self.sizes = {}  # that are claimed in place of the true ones
        self._faults = []
        self._lock = threading.Lock()

    def fail(self, request, status, headers=None, times=None):
        """Answers so to requests whose "METHOD path" matches the predicate."""
        self._faults.append({"to": request, "reply": (status, headers or {}, b""), "left": times})

    def files(self):
        paths = (path for path in self.folder.rglob("*") if path.is_file())
        return {path.relative_to(self.folder).as_posix(): path for path in paths}

    def answer(self, method, path, headers):
        with self._lock:
            self.requests.append((method, path, headers))
            for fault in self._faults:
                if fault["left"] != 0 and fault["to"](f"{method} {path}"):
                    fault["left"] = fault["left"] and fault["left"] - 1
                    return fault["reply"]
        files = self.files()
        if path.startswith("/cdn/"):
            return 200, {}, files[unquote(path.removeprefix("/cdn/"))].read_bytes()
        if path.startswith(f"/api/models/{MODEL}/revision/"):
            info = {"id": MODEL, "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
            return 200, {}, json.dumps(info).encode()
        name = unquote(path.split("/", 5)[5])
        if name not in files:
            absent = {"X-Repo-Commit": COMMIT, "X-Error-Code": "EntryNotFound"}
            return 404, {} if self.is_mirror else absent, b""
        content = files[name].read_bytes()
        etag = f'"{hashlib.sha256(content).hexdigest()}"'
        if not name.endswith(".safetensors"):
            return 200, {"X-Repo-Commit": COMMIT, "ETag": etag}, content
        linked = {"X-Linked-Etag": etag, "X-Linked-Size": self.sizes.get(name, len(content))}
        location = f"{self.cdn}/cdn/{quote(name)}"
        return 302, {"X-Repo-Commit": COMMIT, "Location": location} | linked, b""


@contextlib.contextmanager
def running_hub(folder):
    hub = Hub(folder)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = hub.answer(self.command, urlsplit(self.path).path, self.headers)
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with contextlib.ExitStack() as stack:

        def start(host):
            server = stack.enter_context(ThreadingHTTPServer((host, 0), Handler))
            threading.Thread(target=server.serve_forever, args=(0.01,)).start()
            stack.callback(server.shutdown)
            return f"http://{host}:{server.server_port}"

        hub.url, hub.cdn = start("127.0.0.1"), start("127.0.0.2")
        yield hub
