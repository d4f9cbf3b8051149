"""What new grammars cost the server."""

import concurrent.futures
import signal
from pathlib import Path

import pytest
from harness import PATIENCE, TOY, eventually
from random_schemas import as_format


def complete(server, **fields):
    return server.request("/v1/completions", {"prompt": [5], "max_tokens": 1, **fields})[:2]


def test_memory_stops_growing_once_the_cache_of_grammars_is_full(start_server):
    server = start_server(TOY)
    sizes = []
    for count in range(1, 541):
        names = [f"field_{count}_{index}" for index in range(40)]
        schema = {"type": "object", "properties": dict.fromkeys(names, {"type": "string"})}
        fields = {"response_format": as_format(schema)}
        if count % 2:
            fields = {"structured_outputs": {"choice": names}}
        assert complete(server, **fields)[0] == 200
        if count % 270 == 0:
            sizes.append(server.memory("VmRSS"))
    print(sizes)
    assert sizes[1] - sizes[0] < 4 << 20


@pytest.mark.parametrize("in_trial", [True, False])
def test_a_signal_ends_a_compile_with_a_503(start_server, in_trial):
    server = start_server(TOY)
    # Each pattern's automaton doubles with every character that it must remember.
    slow = {
        "anyOf": [{"pattern": f"^{index}.*a[ab]{{15}}$"} for index in range(400 if in_trial else 2)]
    }
    with concurrent.futures.ThreadPoolExecutor() as pool:
        reply = pool.submit(complete, server, response_format=as_format(slow))
        tasks = Path(f"/proc/{server.process.pid}/task")
        children = [path / "children" for path in tasks.iterdir()]
        eventually(lambda: any(path.read_text() for path in children))
        eventually(lambda: in_trial or not any(path.read_text() for path in children))
        server.process.send_signal(signal.SIGINT)
        status, body = reply.result()
    assert (status, "not compiled" in body["error"]["message"]) == (503, True)
    assert server.process.wait(PATIENCE) == 0
