import json
import os
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / os.environ.get("NYBBLE_BUILD_DIR", "build") / "python"))


@pytest.fixture(scope="session")
def published():
    """The folder of published configs and chat templates."""
    if not os.environ.get("NYBBLE_TEST_DATA"):
        pytest.skip("NYBBLE_TEST_DATA is not set")
    return Path(os.environ["NYBBLE_TEST_DATA"])


@pytest.fixture(scope="session")
def sample():
    return ROOT / "tests/fixtures/sample"


@pytest.fixture(scope="session")
def expected(sample):
    return json.loads((sample / "expected.json").read_text())


@pytest.fixture(scope="session")
def tokenizer(sample):
    import tokenizers  # The kernels' tests run without it.

    return tokenizers.Tokenizer.from_file(str(sample / "tokenizer.json"))
