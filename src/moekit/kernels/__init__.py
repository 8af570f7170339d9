"""Device code, with no policy and no validation. Importing a GPU kernel needs Triton."""

from typing import Self


class BuildError(RuntimeError):
    """A kernel did not compile, or does not fit the GPU. It has launched nothing."""

    @classmethod
    def of(cls, error: BaseException) -> Self:
        while error.__cause__ is not None:  # Triton wraps it once for each jitted caller
            error = error.__cause__
        last_line = str(error).strip().rpartition("\n")[2]
        return cls(f"{type(error).__name__}: {last_line}")
