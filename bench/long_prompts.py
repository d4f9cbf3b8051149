"""Times one prompt of each length through a server, and shows what device memory it took.

    python bench/long_prompts.py CONFIGS [FLAG...]

CONFIGS is a Qwen3.5 or 3.6 model's folder. The weights are dummies, and other flags go to
`nybble serve`. The program is $NYBBLE_BUILD_DIR/nybble.
"""

import random
import subprocess
import sys
import time
from pathlib import Path

from random_checkpoint import read_json

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests/oracle"))
from oracle_server import serve  # noqa: E402

LENGTHS = (8192, 32768, 131072)


def used_mib() -> int:
    query = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return int(subprocess.check_output(query))


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    configs = Path(sys.argv[1])
    vocab = read_json(configs / "config.json")["text_config"]["vocab_size"]
    flags = ("--load-format", "dummy", "--max-model-len", str(max(LENGTHS) + 64), *sys.argv[2:])
    with serve(configs, "cuda", *flags) as client:
        at_ready = used_mib()
        for length in LENGTHS:
            prompt = random.Random(length).choices(range(vocab), k=length)
            start = time.perf_counter()
            client.generate([prompt], 1, temperature=0)
            seconds = time.perf_counter() - start
            print(
                f"{length} tokens: {seconds:.2f} s, {length / seconds:.0f} tokens/s, "
                f"{used_mib() - at_ready} MiB more than at ready",
                flush=True,
            )


if __name__ == "__main__":
    main()
