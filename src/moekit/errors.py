"""The library's errors, and the checks that many arguments share."""

import difflib
import math
from collections.abc import Collection

import torch

FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
ID_DTYPES = (torch.int32, torch.int64)


class MoEError(ValueError):
    """A refusal. It names the argument or tensor, what was found and what was expected."""


class PeerLostError(MoEError):
    """Another rank died or did not answer in time. The group cannot go on: close its layers."""


def require_choice(name: str, found: object, choices: Collection[str]) -> None:
    if isinstance(found, str) and found in choices:
        return
    close = difflib.get_close_matches(str(found), list(choices), n=1)
    hint = f" (did you mean {close[0]!r}?)" if close else ""
    raise MoEError(f"{name} is {found!r}{hint}; expected one of {', '.join(choices)}")


def require_integer(name: str, found: object, *, least: int = 1) -> None:
    if isinstance(found, bool) or not isinstance(found, int) or found < least:
        raise MoEError(f"{name} is {found!r}; expected an integer of at least {least}")


def require_number(name: str, found: object, *, positive: bool = False) -> None:
    if isinstance(found, bool) or not isinstance(found, int | float) or not math.isfinite(found):
        raise MoEError(f"{name} is {found!r}; expected a finite number")
    if positive and found <= 0:
        raise MoEError(f"{name} is {found!r}; expected a positive number")


def require_instance(name: str, found: object, expected: type) -> None:
    if not isinstance(found, expected):
        raise MoEError(f"{name} is a {type(found).__name__}; expected a {expected.__name__}")


def require_tensor(
    name: str,
    found: object,
    dtypes: Collection[torch.dtype],
    shape: tuple[int | str, ...] | None = None,
    device: torch.device | None = None,
) -> None:
    """A string in `shape` names a dimension that may have any size."""
    if not isinstance(found, torch.Tensor):
        raise MoEError(f"{name} is a {type(found).__name__}; expected a tensor")
    if found.dtype not in dtypes:
        expected = " or ".join(map(dtype_name, dtypes))
        raise MoEError(f"{name} has dtype {dtype_name(found.dtype)}; expected {expected}")
    if shape is not None:
        require_shape(name, found.shape, shape)
    if device is not None and found.device != device:
        raise MoEError(f"{name} is on {found.device}; expected it on {device}")


def require_shape(name: str, found: tuple[int, ...], shape: tuple[int | str, ...]) -> None:
    fits = len(found) == len(shape)
    for axis, wanted in enumerate(shape):
        fits = fits and (type(wanted) is str or found[axis] == wanted)
    if not fits:
        raise MoEError(f"{name} has shape {list(found)}; expected [{', '.join(map(str, shape))}]")


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
