from collections.abc import Callable, Sequence
from typing import Any

__version__: str

def check_sampling(fields: dict[str, Any]) -> None: ...

class Model:
    def __init__(self, flags: dict[str, Any]) -> None: ...
    def generate(
        self,
        requests: Sequence[dict[str, Any]],
        show_progress: bool,
        on_progress: Callable[[int], object] | None,
    ) -> list[dict[str, Any]]: ...
    def default_sampling(self) -> dict[str, Any]: ...

_Place = tuple[int, object, object]  # a stream, its state and a workspace

# For nybble.ops. An `object` is a DLPack capsule, or None for an array that may be left out.

class Launch:
    @property
    def kernel(self) -> str: ...
    @property
    def workspace_bytes(self) -> int: ...
    def linear(
        self, place: _Place, layer: Layer, x: object, out: object, output: int, /
    ) -> None: ...
    def delta_rule(
        self, place: _Place, starts: object, sequences: int, /, *rest: object
    ) -> None: ...
    def solve_tril(
        self, place: _Place, starts: object, sequences: int, a: object, out: object, /
    ) -> None: ...

class Kernels:
    def for_size(self, num_tokens: int, sequences: int, ragged: bool, /) -> Launch: ...

class Layer:
    @property
    def format(self) -> str: ...
    def for_tokens(self, num_tokens: int, output: int, /) -> Launch: ...

class OpsDevice:
    def __init__(self, name: str, cpu_threads: int, /) -> None: ...
    @property
    def stream_state_bytes(self) -> int: ...
    def capture_id(self, stream: int, /) -> int: ...
    def layer(
        self,
        tensors: list[list[tuple[str, str, list[int], object]]],
        part_sizes: list[int],
        size_k: int,
        gated: bool,
        activation_bits: int | None,
        gptq_version: int,
        allocate: object,
        /,
    ) -> Layer: ...
    def delta_rule(self, key_heads: int, value_heads: int, recurrent: bool, /) -> Kernels: ...
    def solve_tril(self, size: int, f32: bool, /) -> Kernels: ...
