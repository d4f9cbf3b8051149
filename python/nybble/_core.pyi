from collections.abc import Callable, Sequence
from typing import Any

__version__: str

def check_sampling(body: str) -> None: ...

class Model:
    def __init__(self, arguments: Sequence[str]) -> None: ...
    def generate(
        self,
        bodies: Sequence[str],
        show_progress: bool,
        on_progress: Callable[[int], object] | None,
    ) -> list[dict[str, Any]]: ...
    def default_sampling(self) -> dict[str, Any]: ...
