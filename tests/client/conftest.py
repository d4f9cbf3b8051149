import contextlib

import pytest
from harness import TOY, running_server


def pytest_configure(config):
    # The client calls /v1/completions deprecated.
    config.addinivalue_line("filterwarnings", "ignore:deprecated:DeprecationWarning:harness")


@pytest.fixture(scope="session")
def server(sample):
    with running_server(sample, "--max-model-len", "2K", "--max-num-seqs", "8") as started:
        yield started


@pytest.fixture(scope="session")
def template_of(request, sample):
    """The chat template of "sample", or of a published model."""

    def read(name):
        if name == "sample":
            return (sample / "chat_template.jinja").read_text()
        (file,) = request.getfixturevalue("published").glob(f"*-configs/{name}/chat_template.jinja")
        return file.read_text()

    return read


@pytest.fixture(scope="session")
def toy():
    with running_server(TOY, "--max-num-seqs", "8") as started:
        yield started


@pytest.fixture
def start_server():
    with contextlib.ExitStack() as stack:
        yield lambda *arguments: stack.enter_context(running_server(*arguments))
