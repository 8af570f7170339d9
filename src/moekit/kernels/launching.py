"""Starting kernels without Triton's look-up, which takes longer than many of them run."""

from collections.abc import Callable
from typing import Any, TypeVar

_Kept = TypeVar("_Kept")


class Launcher:
    """Serves one kind of call, where only addresses and unspecialised counts change.

    A kernel's first start compiles or finds its variant, and later ones trust that choice.
    """

    def __init__(self) -> None:
        self._compiled: dict[int, Any] = {}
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
        if (compiled := self._compiled.get(id(kernel))) is not None:
            compiled[sizes](*arguments)
        else:
            self._compiled[id(kernel)] = kernel[sizes](*arguments, **options)

    def keep(self, make: Callable[[], _Kept]) -> _Kept:
        """The arguments that are the same for every call, made once."""
        if self._kept is None:
            self._kept = make()
        return self._kept
