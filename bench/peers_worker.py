"""A process that runs one contender's share of the cases, so that its failure is its own."""

import math
import multiprocessing
import os
import signal
import statistics
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import torch
from peers_cases import OURS, Case
from peers_contenders import MAX_TURNS, ROTATED_BYTES, Call, contenders
from triton.runtime.autotuner import Autotuner

RUN_SECONDS = 8e-3
LAPS = 5
REST_SECONDS = 0.02  # Sustained work lowers the clock by 10 to 20%.
CASE_SECONDS = 30


def seconds_of(run: Any) -> float:
    """By the device's clock, from an idle device: the launch counts, and Python's wait does not."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    start.record()
    run()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3


def tensors_of(result: Any) -> tuple[torch.Tensor, ...]:
    return () if result is None else result if isinstance(result, tuple) else (result,)


def microseconds(call: Call) -> float:
    """As kernel_bench does: the median replay of a graph of calls in a row."""
    size = sum(tensor.nbytes for tensor in tensors_of(call(0)))
    turns = min(math.ceil(RUN_SECONDS / seconds_of(lambda: call(0))), MAX_TURNS)
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    try:
        # Results are kept for a while, so that their memory goes round too.
        results = deque(map(call, range(turns)), ROTATED_BYTES // max(size, 1) + 1)
    finally:
        graph.capture_end()
    graph.replay()
    torch.cuda.synchronize()
    time.sleep(REST_SECONDS)
    laps = [seconds_of(graph.replay) for _ in range(LAPS)]
    if not all(tensor.flatten()[-4096:].isfinite().all() for tensor in tensors_of(results[-1])):
        raise ArithmeticError("its result is not finite")
    return 1e6 * statistics.median(laps) / turns


def attempt(name: str, case: Case, timed: bool) -> dict[str, Any]:
    try:
        made = contenders(case)[name](case)
        calls = made if isinstance(made, Iterator) else [made]
        if not timed:
            for call in calls:
                call(0)
            torch.cuda.synchronize()
            return {}
        result: dict[str, Any] = {"us": round(min(map(microseconds, calls)), 2)}
        if name == OURS:
            from nybble.ops import last_kernel

            result["kernel"] = last_kernel()
        return result
    except Exception as error:  # Whatever a peer raises is its reason.
        return {"reason": f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"}
    finally:
        with suppress(RuntimeError):
            torch.cuda.empty_cache()


def tune_only(part: int, parts: int) -> None:
    """Makes Triton's autotuner try, and so compile, only one part of each kernel's candidates."""
    whole = Autotuner.prune_configs

    def prune(tuner: Autotuner, arguments: Any) -> Any:
        configs = whole(tuner, arguments)
        return configs[part::parts] or configs[:1]

    Autotuner.prune_configs = prune


def serve(name: str, part: tuple[int, int], pipe: Connection) -> None:
    os.setsid()  # So that its compilers can be stopped with it.
    tune_only(*part)
    with torch.no_grad(), torch.cuda.stream(torch.cuda.Stream()), suppress(EOFError):
        while True:
            cases, timed = pipe.recv()
            results = [attempt(name, case, timed) for case in cases]
            pipe.send(results[0] if timed else {})


def kill_session(leader: int) -> None:
    """Ninja gives each compiler a process group of its own. Left running, they spoil the times."""
    for pid in (int(entry) for entry in os.listdir("/proc") if entry.isdigit()):
        with suppress(ProcessLookupError):
            if os.getsid(pid) == leader:
                os.killpg(os.getpgid(pid), signal.SIGKILL)


class Worker:
    def __init__(self, name: str, part: tuple[int, int] = (0, 1)) -> None:
        # A fork would be quicker, but some libraries open the GPU as they are imported.
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=serve, args=(name, part, theirs))
        self._process.start()
        theirs.close()
        self._failure = ""

    def _answer(self, seconds: float, lateness: str) -> dict[str, Any]:
        try:
            if self._pipe.poll(max(seconds, 0)):
                return dict(self._pipe.recv())
            self._failure = lateness
        except (EOFError, OSError):
            self._process.join(5)
            self._failure = f"its process ended with status {self._process.exitcode}"
        self.stop()
        return {"reason": self._failure}

    def start_warming(self, cases: list[Case]) -> None:
        with suppress(OSError):
            self._pipe.send((cases, False))

    def await_warm(self, deadline: float) -> None:
        self._answer(deadline - time.monotonic(), "it was still compiling after --warm-seconds")

    def time(self, case: Case) -> dict[str, Any]:
        if self._failure:
            return {"reason": self._failure}
        with suppress(OSError):
            self._pipe.send(([case], True))
        return self._answer(CASE_SECONDS, f"it took over {CASE_SECONDS} s for {case.name}")

    def stop(self) -> None:
        if self._process.is_alive() and self._process.pid is not None:
            kill_session(self._process.pid)
            self._process.kill()
        self._process.join()
