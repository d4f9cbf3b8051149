"""Usage: check_install.py [DEVICE]

Checks the nybble that this Python has installed, with nothing but the standard library: the
command, the server, and the offline API against transformers' figures. DEVICE is cpu by default.
"""

import json
import re
import subprocess
import sys
import sysconfig
import urllib.request
from importlib.metadata import version
from pathlib import Path
from statistics import mean

from nybble import LLM, SamplingParams

MODEL = Path(__file__).resolve().parents[1] / "fixtures/llama-nvfp4"
EXPECTED = json.loads((MODEL / "expected.json").read_text())
COMMAND = Path(sysconfig.get_path("scripts")) / "nybble"
DEVICE = sys.argv[1] if len(sys.argv) > 1 else "cpu"
SETTINGS = {"device": DEVICE, "activation_bits": 16, "kv_cache_dtype": "bfloat16"}
SETTINGS |= {"max_model_len": 256, "kv_cache_memory_bytes": "64M"}
FLAGS = [f"--{name}={value}" for name, value in SETTINGS.items()]
PROMPT = "San Francisco is a"


def offline_answer():
    llm = LLM(model=MODEL, **SETTINGS)
    (scored,) = llm.generate(EXPECTED["ids"], SamplingParams(prompt_logprobs=0, max_tokens=1))
    rows = zip(EXPECTED["ids"][1:], scored.prompt_logprobs[1:], EXPECTED["logprobs"], strict=True)
    error = mean(abs(ours[token].logprob - theirs) for token, ours, theirs in rows)
    assert error < 0.03, error
    return llm.generate(PROMPT, SamplingParams(temperature=0, max_tokens=15))[0].outputs[0].text


def served_answer():
    command = [COMMAND, "serve", MODEL, "--port", "0", *FLAGS]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(filter(None, (re.search("ready at (.*)", line) for line in server.stderr)))
            body = json.dumps({"prompt": PROMPT, "temperature": 0, "max_tokens": 15}).encode()
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            reply = json.load(direct.open(f"{url[1]}/v1/completions", body, timeout=120))
        finally:
            server.terminate()
    assert server.returncode == 0
    return reply["choices"][0]["text"]


def gpu_memory_comes_back():
    def used_mib():
        query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
        return sum(map(int, subprocess.check_output(query, text=True).split()))

    llm = LLM(MODEL, device=DEVICE, kv_cache_memory_bytes="4G")
    held = used_mib()
    del llm
    return held - used_mib() > 3900


if __name__ == "__main__":
    printed = subprocess.check_output([COMMAND, "--version"], text=True)
    assert printed == f"nybble {version('nybble')}\n", printed
    answer = offline_answer()
    assert answer == served_answer() != ""
    assert not DEVICE.startswith("cuda") or gpu_memory_comes_back()
    print(f"{printed.strip()} works on {DEVICE}")
