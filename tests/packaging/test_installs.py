"""Each way to install, into a fresh place, from a copy of the checkout that is then deleted."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / os.environ.get("NYBBLE_BUILD_DIR", "build")
CHECK = Path(__file__).with_name("check_install.py")
MODEL = ROOT / "tests/fixtures/llama-nvfp4"
ANSWER = [MODEL, "--raw", "-p", "The ferry", "--max-tokens", "8", "--temperature", "0"]
ENVIRONMENT = {
    name: value
    for name, value in os.environ.items()
    if name not in ("PYTHONPATH", "LD_LIBRARY_PATH")
}


def run(*command, cwd="/", status=0, **variables):
    words = [str(word) for word in command]
    environment = ENVIRONMENT | {name: str(value) for name, value in variables.items()}
    done = subprocess.run(words, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == status, done.stdout[-4000:] + done.stderr[-4000:]
    return done


def cached(name):
    return re.search(f"^{name}:.*?=(.*)", (BUILD / "CMakeCache.txt").read_text(), re.M)[1]


def assert_stands_alone(folder):
    """No program or library in it loads one from the checkout, or looks there."""
    files = [path for path in folder.rglob("*") if ".so" in path.suffixes or path.match("bin/*")]
    assert len(files) > 2
    assert (folder / "lib/nybble/licences/fmt/LICENSE").is_file()
    for file in files:
        for report in (run("ldd", file).stdout, run("readelf", "-d", file).stdout):
            assert not re.search(rf"not found|\.deps|{re.escape(str(BUILD))}", report), file


@pytest.fixture
def source(tmp_path):
    """A git repository of the working tree as it is."""
    copy = tmp_path / "source"
    listed = run("git", "ls-files", "-z", "-co", "--exclude-standard", cwd=ROOT).stdout
    for name in filter(lambda name: (ROOT / name).is_file(), listed.split("\0")):
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, copy / name)
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], [*identity, "commit", "--no-gpg-sign", "-m", "Copy"]):
        run("git", *command, cwd=copy)
    return copy


@pytest.fixture
def pip(tmp_path):
    """Of a fresh environment. It compiles as the build folder did, for ccache."""
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    settings = {
        "TMPDIR": tmp_path,
        "CCACHE_BASEDIR": tmp_path,
        "CXX": cached("CMAKE_CXX_COMPILER"),
        "CMAKE_ARGS": f"-DNYBBLE_WERROR={cached('NYBBLE_WERROR')}",
    }
    return lambda *arguments: run(tmp_path / "venv/bin/pip", *arguments, **settings)


def test_pip_builds_a_typed_wheel_from_a_git_url(tmp_path, source, pip):
    pip("wheel", "--no-cache-dir", "--wheel-dir", tmp_path, f"git+{source.as_uri()}")
    shutil.rmtree(source)
    pip("install", "--no-index", *tmp_path.glob("nybble-*.whl"))
    run(tmp_path / "venv/bin/python", CHECK)
    (package,) = tmp_path.glob("venv/lib/*/site-packages/nybble")
    assert_stands_alone(package)

    (tmp_path / "use.py").write_text(
        "from nybble import LLM, SamplingParams\n"
        "count: int = LLM('m').generate('a', SamplingParams(n=2))[0].outputs[0].text\n"
    )
    mypy = [sys.executable, "-m", "mypy", "--python-executable", tmp_path / "venv/bin/python"]
    report = run(*mypy, "use.py", cwd=tmp_path, status=1).stdout
    assert 'expression has type "str", variable has type "int"' in report
    assert "Found 1 error" in report


@pytest.fixture
def prefix(tmp_path):
    run("cmake", "--install", BUILD, "--prefix", tmp_path / "first")
    return (tmp_path / "first").rename(tmp_path / "moved here")


def test_cmake_installs_the_program(prefix):
    assert_stands_alone(prefix)
    answer = run(prefix / "bin/nybble", "run", *ANSWER).stdout
    assert answer == run(BUILD / "nybble", "run", *ANSWER).stdout != "\n"


def test_the_example_builds_against_the_installed_package(tmp_path, prefix):
    build = tmp_path / "example"
    run("cmake", "-S", ROOT / "examples/cpp", "-B", build, f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", build)
    question, flags = "The ferry", ["--chat-template", "{{ messages[0].content }} leaves"]
    answer = run(build / "ask", MODEL, question, *flags).stdout
    greedy = ["-p", question, "--temperature", "0", "--max-tokens", "64"]
    assert answer == run(BUILD / "nybble", "run", MODEL, *greedy, *flags).stdout != "\n"
    refusal = run(build / "ask", MODEL, question, "--sed", "1", status=1).stderr
    assert "did you mean --seed?" in refusal


@pytest.fixture
def cuda_prefix(prefix):
    if not (prefix / "lib/libnybble_cuda.so").exists():
        if not (BUILD / "all-targets/libnybble_cuda.so").exists():
            pytest.skip("there is no CUDA back end; `make all-cuda-targets` builds one")
        run("cmake", "--install", BUILD / "all-targets", "--component", "gpu", "--prefix", prefix)
    return prefix


def test_a_copy_with_the_cuda_back_end_runs_without_a_gpu(cuda_prefix):
    assert_stands_alone(cuda_prefix)
    done = run(cuda_prefix / "bin/nybble", "run", *ANSWER, CUDA_VISIBLE_DEVICES="")
    assert re.search(r"; cuda: (?!cannot load)", done.stderr)
    assert done.stdout == run(BUILD / "nybble", "run", *ANSWER, "--device", "cpu").stdout


def test_a_missing_cublas_is_named(cuda_prefix):
    library = cuda_prefix / "lib/libnybble_cuda.so"
    library.write_bytes(re.sub(rb"(libcublasLt\.so\.)\d\d", rb"\g<1>99", library.read_bytes()))
    for flags, status in (([], 0), (["--device", "cuda"], 1)):
        log = run(cuda_prefix / "bin/nybble", "run", *ANSWER, *flags, status=status).stderr
        assert re.search("libcublasLt.so.99: cannot open.*pip install nvidia-cublas", log)
