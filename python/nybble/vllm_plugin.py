"""Sends vLLM's ModelOpt NVFP4 linear layers to nybble.ops, if VLLM_PLUGINS names "nybble"."""

import os


def register() -> None:
    # Without that variable vLLM loads every plugin that is installed.
    if "nybble" not in os.environ.get("VLLM_PLUGINS", "").split(","):
        return
    from nybble._vllm_linear import install

    install()
