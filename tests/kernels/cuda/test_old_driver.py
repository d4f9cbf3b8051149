"""The real CUDA back end over a stand-in for a driver that is older than its toolkit."""

import os
import re
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
LIBRARY = Path(os.environ.get("NYBBLE_BUILD_DIR", ROOT / "build")) / "libnybble_cuda.so"
OPENER = """
#include <iostream>
#include <string>
extern "C" void* nybble_open_backend(int index, std::string* reason);
int main() {
  std::string reason;
  nybble_open_backend(0, &reason);
  std::cout << reason;
}
"""


def test_a_driver_that_is_too_old_is_refused_with_both_versions(tmp_path):
    cache = (LIBRARY.parent / "CMakeCache.txt").read_text()
    toolkit = re.search(r"libcublasLt\.so\.(\d+)", subprocess.getoutput(f"ldd '{LIBRARY}'"))[1]
    if toolkit == "12":
        pytest.skip("the stand-in's driver runs this toolkit")
    compiler = re.search(r"^CMAKE_CXX_COMPILER:\w+=(.*)", cache, re.MULTILINE)[1]
    driver = ROOT / "tests/kernels/stand_in/driver.cpp"
    (tmp_path / "open.cpp").write_text(OPENER)
    for arguments in (
        ["-shared", "-fPIC", driver, "-o", "libcuda.so.1"],
        ["open.cpp", LIBRARY.resolve()],
    ):
        subprocess.run([compiler, *arguments], cwd=tmp_path, check=True)
    environment = os.environ | {"LD_LIBRARY_PATH": f"{tmp_path}:{os.getenv('LD_LIBRARY_PATH', '')}"}
    reason = subprocess.check_output([tmp_path / "a.out"], env=environment, text=True)
    assert f"runs CUDA 12.8 at most, and this build needs {toolkit}." in reason
