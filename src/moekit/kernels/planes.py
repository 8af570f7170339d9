"""The order of columns in which plain Triton multiplies quantized weights.

16 bits of weights hold `planes` codes: four nibbles, or two bytes. Plane j is every such word's
jth code, and so the columns j, j + planes, j + 2 planes and so on. Each plane has an MMA of its
own, so no code has to move between threads. A row of activations is stored to match:

    columns  0 1 2 3 4 5 6 7 ...   ->   0 4 8 ... | 1 5 9 ... | 2 6 10 ... | 3 7 11 ...
"""

import triton
import triton.language as tl


@triton.jit
def column_in_planes(place: tl.tensor, width: tl.constexpr, planes: tl.constexpr) -> tl.tensor:
    """The column that is stored at `place`."""
    if planes > 1:
        place = place % (width // planes) * planes + place // (width // planes)
    return place


@triton.jit
def split_planes(values: tl.tensor, planes: tl.constexpr) -> tl.tuple:
    """`[rows, columns]` to a `[rows, columns // planes]` for each plane."""
    if planes == 1:
        parts = (values,)
    elif planes == 2:
        even, odd = values.reshape(values.shape[0], values.shape[1] // 2, 2).split()
        parts = (even, odd)
    else:
        even, odd = values.reshape(values.shape[0], values.shape[1] // 4, 2, 2).split()
        first, third = even.split()
        second, fourth = odd.split()
        parts = (first, second, third, fourth)
    return parts


@triton.jit
def store_planes(
    x: tl.tensor,
    out: tl.tensor,
    block: tl.tensor,
    values: tl.tensor,
    size: tl.constexpr,
    width: tl.constexpr,
    planes: tl.constexpr,
) -> None:
    """The `block`th `size` of all `values`. Rows are contiguous, and a multiple of 32 wide."""
    run = block * (size // 32) + tl.arange(0, size // 32)[:, None]
    live = run * 32 < values
    parts = split_planes(tl.load(x + run * 32 + tl.arange(0, 32)[None, :], live), planes)
    out += run // (width // 32) * width + run % (width // 32) * (32 // planes)
    for plane in tl.static_range(planes):
        place = plane * (width // planes) + tl.arange(0, 32 // planes)[None, :]
        tl.store(out + place, parts[plane], live)
