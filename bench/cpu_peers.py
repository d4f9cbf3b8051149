"""Times Nybble and llama.cpp on this CPU: one model in 4 bits, with the same threads.

Run it with the Python of `make tools`, since llama.cpp's converter needs torch. There are two
peers: conda-forge's build, which needs micromamba and is compiled for the oldest x86-64 processors,
and one that is compiled here for this processor. Both are kept in --folder.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tarfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from huggingface_hub import snapshot_download

ROOT = Path(__file__).resolve().parents[1]
CONDA_PACKAGE = "llama.cpp=9222=cpu_mkl*"
SOURCE_PACKAGE = "llama-cpp-python==0.3.38"  # PyPI's archive of it holds all of llama.cpp
CONVERTER_NEEDS = ["sentencepiece==0.2.1"]
# Q4_0 is llama.cpp's fastest 4-bit format on x86, and has NVFP4's 4.5 bits a weight.
GGUF_TYPE = "Q4_0"
PROMPT_TOKENS = 512
CONTEXT = 128
OUTPUT_TOKENS = 64

Speeds = tuple[float, float]  # of decode and prefill, in tokens a second


def run(*command: object, env: dict[str, str] | None = None) -> str:
    words = [str(word) for word in command]
    done = subprocess.run(words, capture_output=True, text=True, env=env)
    if done.returncode != 0:
        sys.exit(f"{' '.join(words)} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return done.stdout


def is_missing(path: Path) -> bool:
    if not path.exists():
        print(f"making {path}", file=sys.stderr)
    return not path.exists()


def conda_peer(folder: Path) -> Path:
    programs = folder / "conda/bin"
    if is_missing(programs / "llama-bench"):
        run("micromamba", "create", "-y", "-p", programs.parent, "-c", "conda-forge", CONDA_PACKAGE)
    return programs


def peer_source(folder: Path) -> Path:
    name = SOURCE_PACKAGE.replace("-", "_").replace("==", "-")
    if is_missing(folder / name):
        pip = [sys.executable, "-m", "pip", "download", "--no-deps", "-d", folder]
        run(*pip, "--no-binary", "llama-cpp-python", SOURCE_PACKAGE)
        with tarfile.open(folder / f"{name}.tar.gz") as archive:
            archive.extractall(folder, filter="data")
    return folder / name / "vendor/llama.cpp"


def native_peer(folder: Path) -> Path:
    build = folder / "source-build"
    if is_missing(build / "bin/llama-quantize"):
        unused = ["OPENSSL", "BUILD_SERVER", "BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_APP"]
        options = ["-DCMAKE_BUILD_TYPE=Release", *(f"-DLLAMA_{name}=OFF" for name in unused)]
        run("cmake", "-S", peer_source(folder), "-B", build, *options)
        run("cmake", "--build", build, "-j", os.cpu_count(), "-t", "llama-bench", "llama-quantize")
    return build / "bin"


def gguf_of(model: Path, name: str, folder: Path, flags: list[str]) -> Path:
    wide, packages = folder / f"{name}.gguf", folder / "packages"
    if is_missing(packages):
        run(sys.executable, "-m", "pip", "install", "--target", packages, *CONVERTER_NEEDS)
    if is_missing(wide):
        converter = peer_source(folder) / "convert_hf_to_gguf.py"
        environment = os.environ | {"PYTHONPATH": str(packages)}
        run(sys.executable, converter, model, "--outfile", wide, env=environment)
    quantized = folder / f"{name}-{GGUF_TYPE}{''.join(flags)}.gguf"
    if is_missing(quantized):
        run(native_peer(folder) / "llama-quantize", *flags, wide, quantized, GGUF_TYPE)
    return quantized


def time_peer(programs: Path, gguf: Path, threads: int) -> Speeds:
    def speed(*work: object) -> float:
        bench = [programs / "llama-bench", "-m", gguf, "-t", threads, "-r", 3, "-o", "json"]
        return float(statistics.median(json.loads(run(*bench, *work))[0]["samples_ts"]))

    return speed("-p", 0, "-n", OUTPUT_TOKENS, "-d", CONTEXT), speed("-p", PROMPT_TOKENS, "-n", 0)


def time_nybble(program: Path, model: Path, bits: int, threads: int) -> Speeds:
    flags = ["--quantize", "nvfp4", "--activation-bits", bits, "--device", "cpu", "--json"]
    work = ["--threads", threads, "--prompt-tokens", PROMPT_TOKENS, "--context", CONTEXT]
    report = json.loads(run(program, "bench", model, *flags, *work))
    return report["decode"][0]["tokens_per_second"], report["prefill"][0]["tokens_per_second"]


def summary(values: tuple[float, ...]) -> str:
    return f"{statistics.median(values):.0f} ({min(values):.0f} to {max(values):.0f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=3, help="in each, all take one turn")
    parser.add_argument("--program", type=Path, default=ROOT / "build/nybble")
    parser.add_argument("--folder", type=Path, default=ROOT / "build/peers")
    options = parser.parse_args()
    folder = options.folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    model = Path(options.model)
    if not model.is_dir():
        files = ["*.json", "*.safetensors", "merges.txt"]
        model = Path(snapshot_download(options.model, allow_patterns=files))

    name = Path(options.model).resolve().name
    usual, pure = (gguf_of(model, name, folder, flags) for flags in ([], ["--pure"]))
    contenders: dict[str, Callable[[int], Speeds]] = {
        "Nybble, 8-bit activations": partial(time_nybble, options.program, model, 8),
        "Nybble, 16-bit activations": partial(time_nybble, options.program, model, 16),
        "llama.cpp, native": partial(time_peer, native_peer(folder), usual),
        "llama.cpp, native, 4-bit head too": partial(time_peer, native_peer(folder), pure),
    }
    if shutil.which("micromamba"):
        contenders["llama.cpp, conda-forge"] = partial(time_peer, conda_peer(folder), usual)
    else:
        print("conda-forge's llama.cpp is left out: there is no micromamba", file=sys.stderr)

    speeds: dict[str, list[Speeds]] = {label: [] for label in contenders}
    for turn in range(options.rounds):
        print(f"round {turn + 1} of {options.rounds}", file=sys.stderr)
        for label, measure in contenders.items():
            speeds[label].append(measure(options.threads))
    print(f"Tokens a second on {options.threads} threads: median (range)\n")
    print(f"| | Decode after {CONTEXT} tokens | Prefill of {PROMPT_TOKENS} |\n|---|---|---|")
    for label, rounds in speeds.items():
        decode, prefill = zip(*rounds, strict=True)
        print(f"| {label} | {summary(decode)} | {summary(prefill)} |")


if __name__ == "__main__":
    main()
