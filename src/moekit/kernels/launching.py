"""Starting kernels without Triton's look-up, which takes longer than many of them run.

For the same reason callers round up with `-(-a // b)`: `triton.cdiv` is slow on the host.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from triton import knobs
from triton.runtime import driver

_Kept = TypeVar("_Kept")


class Launcher:
    """Serves one kind of call, where only addresses and unspecialised counts change.

    A kernel's first start compiles or finds its variant, and later ones trust that choice.
    """

    def __init__(self) -> None:
        self._starts: dict[int, Callable[..., None]] = {}
        self._steps: dict[str, Launcher] = {}
        self._kept: Any = None

    def step(self, name: str) -> "Launcher":
        """For a part of the call that may start the same kernel as another."""
        if name not in self._steps:
            self._steps[name] = Launcher()
        return self._steps[name]

    def start(
        self, kernel: Any, grid: int | tuple[int, int], *arguments: Any, **options: Any
    ) -> None:
        sizes = (grid, 1, 1) if isinstance(grid, int) else (*grid, 1)
        if (start := self._starts.get(id(kernel))) is not None:
            start(sizes, arguments)
        elif (compiled := kernel[sizes](*arguments, **options)) is not None:  # or interpreted
            self._starts[id(kernel)] = _starter(compiled)

    def keep(self, make: Callable[[], _Kept]) -> _Kept:
        """The arguments that are the same for every call, made once."""
        if self._kept is None:
            self._kept = make()
        return self._kept


def _starter(compiled: Any) -> Callable[..., None]:
    """For a kernel that has just run, on the device that it was loaded for."""
    run, function, metadata = compiled.run, compiled.function, compiled.packed_metadata
    device, stream_of = driver.active.get_current_device(), driver.active.get_current_stream
    settings = knobs.runtime

    def start(sizes: tuple[int, int, int], arguments: tuple[Any, ...]) -> None:
        enter, leave = settings.launch_enter_hook, settings.launch_exit_hook
        # Triton describes every launch for its profiler's hooks, even if their lists are empty.
        if getattr(enter, "calls", enter) or getattr(leave, "calls", leave):
            compiled[sizes](*arguments)
        else:
            run(*sizes, stream_of(device), function, metadata, None, None, None, *arguments)

    return start
