"""Lends PyTorch's memory and current stream to the native back ends."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch.utils.dlpack import to_dlpack

from nybble import _core

ALIGNMENT = 256

_devices: dict[torch.device, "Device"] = {}
_opening = threading.Lock()
_thread = threading.local()


def last_kernel() -> str | None:
    """The kernel that this thread's last call chose, as `nybble selftest` names it."""
    return getattr(_thread, "kernel", None)


def capsule(tensor: torch.Tensor | None) -> object:
    return None if tensor is None else to_dlpack(tensor)


class Device:
    def __init__(self, device: torch.device) -> None:
        if device.type not in ("cpu", "cuda") or (device.type == "cuda" and torch.version.hip):
            raise ValueError(f"nybble.ops runs on the CPU and on NVIDIA GPUs, and not on {device}")
        self.torch_device = device
        self._lock = threading.Lock()
        self._kernels: dict[tuple[object, ...], _core.Kernels] = {}
        # By stream, and by whether it is recording a graph: that graph's id, and the state.
        self._states: dict[tuple[int, bool], tuple[int, torch.Tensor]] = {}
        with self.held():
            self.expect_no_capture()
            self.native = _core.OpsDevice(str(device), torch.get_num_threads())

    @contextmanager
    def held(self) -> Iterator[None]:
        """The methods below need this. It also restores the thread's current GPU."""
        on_gpu = self.torch_device.type == "cuda"
        with self._lock, torch.cuda.device(self.torch_device) if on_gpu else nullcontext():
            yield

    def expect_no_capture(self) -> None:
        if self.torch_device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "a kernel checks itself on first use, which a CUDA graph cannot record; "
                "make this call once before the capture"
            )

    def kernels(self, select: Callable[..., _core.Kernels], *problem: int) -> _core.Kernels:
        key = (select, *problem)
        if key not in self._kernels:
            self.expect_no_capture()
            self._kernels[key] = select(self.native, *problem)
        return self._kernels[key]

    def allocate(self, size: int) -> torch.Tensor:
        memory = torch.empty(size + ALIGNMENT, dtype=torch.uint8, device=self.torch_device)
        start = -memory.data_ptr() % ALIGNMENT
        return memory[start : start + size]

    def place(self, launch: _core.Launch, with_state: bool = False) -> tuple[int, object, object]:
        _thread.kernel = launch.kernel
        workspace = self.allocate(launch.workspace_bytes) if launch.workspace_bytes else None
        if self.torch_device.type == "cpu":
            return 0, None, capsule(workspace)
        stream = torch.cuda.current_stream().cuda_stream
        return stream, capsule(self._state(stream) if with_state else None), capsule(workspace)

    def _state(self, stream: int) -> torch.Tensor:
        """Graphs that one stream recorded may be replayed at once, so each zeroes its own."""
        graph = self.native.capture_id(stream)
        key = (stream, graph != 0)
        if key not in self._states or self._states[key][0] != graph:
            size = self.native.stream_state_bytes
            self._states[key] = (
                graph,
                torch.zeros(size, dtype=torch.uint8, device=self.torch_device),
            )
        return self._states[key][1]


def open_device(device: torch.device) -> Device:
    """`device` is a tensor's, so a GPU has its index."""
    with _opening:
        if device not in _devices:
            _devices[device] = Device(device)
        return _devices[device]
