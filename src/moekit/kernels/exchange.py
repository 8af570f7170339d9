"""Writing rows straight into peers' memory, signalling with flags, and summing what returns.

`addresses` is an int64 tensor of each rank's buffer, as this process maps it; offsets are bytes.
A flag is `epoch << COUNT_BITS | count`, and the next 8 bytes are its sender's stamp. Epochs are
counted on the device, so that a graph can replay them, and only grow, so that no flag is ever
reset. `lost` is 0, or 1 + the rank that was given up on: from then on this rank writes no rows,
waits for nobody and signals only `GAVE_UP`.
"""

import torch
import triton
import triton.language as tl

COUNT_BITS = tl.constexpr(24)
LARGEST_COUNT = tl.constexpr((1 << 24) - 1)
GAVE_UP = tl.constexpr((1 << 63) - 1)
BLOCK = 1024


@triton.jit
def _nanoseconds() -> tl.tensor:
    return tl.extra.cuda.globaltimer()


@triton.jit
def _publish(address: tl.tensor, flag: tl.tensor, stamp: tl.tensor) -> None:
    """Store the stamp, and then release the flag. PCIe usually lacks atomics on peers' memory."""
    tl.inline_asm_elementwise(
        "st.global.b64 [$1 + 8], $3; st.release.sys.global.b64 [$1], $2; mov.b32 $0, 0;",
        "=r,l,l,l",
        [address, flag, stamp],
        tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit(do_not_specialize=["wanted_stride"])
def _push_rows(
    rows: tl.tensor,
    wanted: tl.tensor,
    addresses: tl.tensor,
    lost: tl.tensor,
    offset: tl.int64,  # to Triton, `int` would mean 32 bits
    rank_stride: int,
    wanted_stride: int,
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    row, peer = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    if (tl.load(wanted + peer * wanted_stride + row) != 0) & (tl.load(lost) == 0):
        base = (tl.load(addresses + peer) + offset).to(tl.pointer_type(rows.dtype.element_ty))
        target = tl.multiple_of(base, 16) + row * width
        source = rows + (peer * rank_stride + row) * width
        for start in range(0, width, block):
            columns = start + tl.arange(0, block)
            inside = columns < width
            tl.store(target + columns, tl.load(source + columns, inside), inside)


@triton.jit(do_not_specialize=["offset", "count"])
def _signal(
    addresses: tl.tensor,
    epochs: tl.tensor,
    lost: tl.tensor,
    stamp: tl.tensor,
    offset: int,
    count: int,
) -> None:
    peer = tl.program_id(0)
    epoch = tl.atomic_add(epochs + peer, 1) + 1
    value = tl.where(tl.load(lost) == 0, epoch << COUNT_BITS | count, GAVE_UP)
    # The rows were written by an earlier kernel of this stream, which the release also covers.
    _publish(tl.load(addresses + peer) + offset, value, tl.load(stamp))


@triton.jit(do_not_specialize=["patience"])
def _wait(
    flags: tl.tensor, epochs: tl.tensor, lost: tl.tensor, counts: tl.tensor, patience: tl.int64
) -> None:
    peer = tl.program_id(0)
    wanted = tl.load(epochs + peer) << COUNT_BITS
    sound = tl.load(lost) == 0
    deadline = _nanoseconds() + patience
    flag = tl.atomic_add(flags + 2 * peer, 0, sem="acquire", scope="sys")
    while (flag < wanted) & sound & (_nanoseconds() < deadline):
        flag = tl.atomic_add(flags + 2 * peer, 0, sem="acquire", scope="sys")
    arrived = (flag >= wanted) & (flag != GAVE_UP)
    tl.store(lost, peer + 1, sound & (arrived == 0))
    tl.store(counts + peer, tl.where(arrived, flag & LARGEST_COUNT, 0))


@triton.jit
def _sum_rows(
    rows: tl.tensor,
    places: tl.tensor,
    weights: tl.tensor | None,
    output: tl.tensor,
    width: tl.constexpr,
    top_k: tl.constexpr,
    block: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * block + tl.arange(0, block)
    inside = columns < width
    total = tl.zeros([block], tl.float32)
    for slot in tl.static_range(top_k):
        place = tl.load(places + token * top_k + slot)
        term = tl.load(rows + place * width + columns, inside & (place >= 0), 0.0).to(tl.float32)
        if weights is not None:
            term *= tl.load(weights + token * top_k + slot, place >= 0, 0.0)
        total += term
    tl.store(output + token * width + columns, total.to(output.dtype.element_ty), inside)


def push_rows(
    rows: torch.Tensor,
    wanted: torch.Tensor,
    addresses: torch.Tensor,
    lost: torch.Tensor,
    offset: int,
) -> None:
    """Copy row t to row t at `offset` in peer p's buffer, wherever `wanted[p, t]`.

    `rows` is `[tokens, width]`, the same for every peer, or `[ranks, tokens, width]`. `offset` is
    a multiple of 16.
    """
    ranks, tokens = wanted.shape
    if tokens:
        rank_stride = tokens if rows.dim() == 3 else 0
        with torch.cuda.device_of(rows):
            _push_rows[tokens, ranks](
                *(rows.contiguous(), wanted.contiguous().view(torch.uint8), addresses, lost),
                *(offset, rank_stride, tokens, rows.shape[-1], BLOCK),
            )


def signal(
    addresses: torch.Tensor,
    epochs: torch.Tensor,
    lost: torch.Tensor,
    stamp: torch.Tensor,
    offset: int,
    count: int,
) -> None:
    """Begin the next epoch, and raise the flag at `offset` in every peer's buffer."""
    count, stamp = min(count, LARGEST_COUNT.value), stamp.view(torch.int64)
    with torch.cuda.device_of(lost):
        _signal[(len(addresses),)](addresses, epochs, lost, stamp, offset, count, num_warps=1)


def wait(
    flags: torch.Tensor, epochs: torch.Tensor, lost: torch.Tensor, timeout: float
) -> torch.Tensor:
    """Hold the stream until `[ranks, 2]` flags reach this epoch, and give their counts."""
    counts, patience = flags.new_empty(len(flags)), int(min(timeout, 1e9) * 1e9)
    with torch.cuda.device_of(lost):
        _wait[(len(flags),)](flags, epochs, lost, counts, patience, num_warps=1)
    return counts


def sum_rows(
    rows: torch.Tensor, places: torch.Tensor, weights: torch.Tensor | None = None
) -> torch.Tensor:
    """The kernel of `moekit.parallel.sums.sum_rows`: int64 places and fp32 weights."""
    (tokens, top_k), width = places.shape, rows.shape[1]
    output = rows.new_empty(tokens, width)
    weights = None if weights is None else weights.contiguous()
    with torch.cuda.device_of(rows):
        _sum_rows[tokens, triton.cdiv(width, BLOCK)](
            rows.contiguous(), places.contiguous(), weights, output, width, top_k, BLOCK
        )
    return output
