"""The offline API reads the checkpoint's generation config as the server does."""

import json
import shutil
from pathlib import Path

from nybble import LLM, SamplingParams

TOY = Path(__file__).resolve().parents[1] / "fixtures/llama-nvfp4"


def test_a_call_without_params_follows_the_checkpoint(tmp_path):
    copy = shutil.copytree(TOY, tmp_path / "copy")
    config = {"presence_penalty": 2, "frequency_penalty": 1, "skip_special_tokens": False}
    config["temperature"] = 0
    (copy / "generation_config.json").write_text(json.dumps(config | {"max_new_tokens": 8}))
    llm = LLM(copy, max_model_len=64, device="cpu", threads=1)
    assert llm.get_default_sampling_params() == SamplingParams(max_tokens=8, **config)
    assert len(llm.generate("Hello")[0].outputs[0].token_ids) == 8
