"""Starting kernels without Triton's look-up, which takes longer than many of them run.

For the same reason callers round up with `-(-a // b)`: `triton.cdiv` is slow on the host.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from triton.runtime.errors import OutOfResources

from moekit.kernels import BuildError
from moekit.kernels.triton_compat import Grid, Launch, direct_launch

_Kept = TypeVar("_Kept")


class Launcher:
    """Serves one kind of call, where only addresses and unspecialised counts change.

    A kernel's first start compiles it or finds it in the cache, and later ones trust that choice.
    With `compile_only` nothing is launched, so the tensors may be on the meta device.
    """

    def __init__(self, *, compile_only: bool = False) -> None:
        self._compile_only = compile_only
        self._launches: dict[int, Launch] = {}
        self._steps: dict[str, Launcher] = {}
        self._kept: Any = None

    def step(self, name: str) -> "Launcher":
        """For a part of the call that may start the same kernel as another."""
        if name not in self._steps:
            self._steps[name] = Launcher(compile_only=self._compile_only)
        return self._steps[name]

    def start(
        self, kernel: Any, grid: int | tuple[int, int], *arguments: Any, **options: Any
    ) -> None:
        sizes = (grid, 1, 1) if isinstance(grid, int) else (*grid, 1)
        if (launch := self._launches.get(id(kernel))) is not None:
            launch(sizes, arguments)
        else:
            self._first_start(kernel, sizes, arguments, options)

    def _first_start(
        self, kernel: Any, grid: Grid, arguments: tuple[Any, ...], options: dict[str, Any]
    ) -> None:
        # The kernels were tuned with it, and Triton's default differs between releases.
        options = {"enable_fp_fusion": True, **options}

        def plain(grid: Grid, arguments: tuple[Any, ...]) -> None:
            kernel[grid](*arguments, **options)

        # Compiling apart from launching tells their failures apart, whatever types they have.
        try:
            compiled = kernel.warmup(*arguments, grid=grid, **options)
            if hasattr(type(compiled), "result"):  # a future, from `triton.AsyncCompileMode`
                compiled = None if self._compile_only else compiled.result()
            if self._compile_only and compiled is not None:
                compiled[grid]  # builds the host's launcher, and raises if it does not fit
        except Exception as error:
            raise BuildError.of(error) from error
        if self._compile_only:
            return
        try:
            plain(grid, arguments)
        except OutOfResources as error:
            raise BuildError.of(error) from error
        if compiled is not None:  # or it was interpreted
            self._launches[id(kernel)] = direct_launch(compiled, plain)

    def keep(self, make: Callable[[], _Kept]) -> _Kept:
        """The arguments that are the same for every call, made once."""
        if self._kept is None:
            self._kept = make()
        return self._kept
