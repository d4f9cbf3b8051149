"""Times each case of nybble.ops from Python and from C++, in alternating rounds, on an NVIDIA GPU.

    PYTHONPATH=build/python python bench/ops_overhead.py [--rounds N] [--only REGEX]

One timing of a kernel moves by several percent with the GPU's clock, which is more than the
difference that is sought. So each case's figure is the median of its rounds' ratios.
"""

import argparse
import re
from pathlib import Path
from statistics import median

import torch
from peers import KERNEL_BENCH, NO_SUCH_CASE, light_first, time_native
from peers_cases import OURS, OURS_NATIVE, Case, all_cases
from peers_contenders import contenders
from peers_worker import attempt

BOUND = 1.05


def time_round(program: Path, cases: list[Case]) -> dict[str, float]:
    """Each case's time from Python over its time from C++, if kernel_bench has that case."""
    with torch.no_grad(), torch.cuda.stream(torch.cuda.Stream()):
        records = {case.name: {"contenders": {OURS: attempt(OURS, case, True)}} for case in cases}
    time_native(program, cases, records)
    ratios = {}
    for name, record in records.items():
        results = record["contenders"]
        failures = [result["reason"] for result in results.values() if "reason" in result]
        if not failures:
            ratios[name] = results[OURS]["us"] / results[OURS_NATIVE]["us"]
        elif failures != [NO_SUCH_CASE]:
            raise SystemExit(f"{name} did not run: {failures[0]}")
    if not ratios:
        raise SystemExit(f"{program} has none of these cases; widen --only")
    return ratios


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--only", type=re.compile, default="", help='a pattern for cases, such as "nvfp4 x 8,"')
    add("--rounds", type=int, choices=range(1, 100), default=3, metavar="N")
    add("--kernel-bench", type=Path, default=KERNEL_BENCH)
    options = parser.parse_args()
    cases = [case for case in all_cases() if options.only.search(case.name)]
    cases = light_first([case for case in cases if OURS in contenders(case)])
    if not cases:
        parser.error(f"--only matches no case; they have names like '{all_cases()[0].name}'")
    if not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU")

    rounds = [time_round(options.kernel_bench, cases) for _ in range(options.rounds)]
    medians = {name: median(ratios[name] for ratios in rounds) for name in rounds[0]}
    for name, ratio in medians.items():
        each = " ".join(f"{ratios[name]:.3f}" for ratios in rounds)
        print(f"{name:40} {ratio:.3f}   of {each}")
    print(
        f"{torch.cuda.get_device_name()}: median {median(medians.values()):.3f}, "
        f"worst {max(medians.values()):.3f}, "
        f"{sum(ratio > BOUND for ratio in medians.values())} of {len(medians)} over {BOUND}"
    )


if __name__ == "__main__":
    main()
