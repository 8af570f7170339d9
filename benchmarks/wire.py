"""Bytes on the wire for each token, counted between real processes, and a projection from them.

python -m benchmarks.wire

Eight CPU ranks exchange tokens of DeepSeek-V3's shape, routed by its rule from random logits. All
that a transport hands to a collective or writes into a peer's buffer is counted, except what
stays on its own rank. One-sided runs its kernels in Triton's interpreter.
"""

from collections.abc import Sequence
from unittest import mock

import torch
from torch import distributed

import moekit
from moekit.parallel import Channel, open_transport
from moekit.parallel.one_sided import SIGNAL_BYTES
from moekit.parallel.peers import Peers, Pending
from tests.parallel import interpreted
from tests.parallel.world import World

EXPERTS, TOP_K, HIDDEN = 256, 8, 7168
RANKS, TOKENS = 8, 32
TRANSPORTS = ("all-gather", "low-latency", "all-to-all", "one-sided")
FORMATS = (None, "fp8-group128", "mxfp8", "nvfp4")
# Assumed, in bytes a second each way: an H100's NVLink, and a 400 Gb/s port for each GPU.
NVLINK, NETWORK, RANKS_PER_NODE = 450e9, 50e9, 8
PROJECTED_TOKENS = 128


def route(tokens: int) -> moekit.Routing:
    router = moekit.Router(EXPERTS, TOP_K, scoring="sigmoid", groups=(8, 4))
    return router(torch.randn(tokens, EXPERTS))


def count(name: str, format: str | None, tokens: int, hidden: int = HIDDEN) -> tuple[int, int, int]:
    """This rank's bytes in the dispatch and the combine, and the size of one packet."""
    from moekit.kernels import exchange

    rank, ranks, sent = distributed.get_rank(), distributed.get_world_size(), []
    channel = Channel(
        group=distributed.group.WORLD,
        slots=EXPERTS // ranks,
        hidden=hidden,
        top_k=TOP_K,
        dtype=torch.bfloat16,
        device=torch.device("cpu"),
        format=format and moekit.Format(format),
        max_tokens=tokens,
        timeout=600,
    )
    transport = open_transport(interpreted.NAME if name == "one-sided" else name, channel)
    peers, push_rows, signal = transport.peers, exchange.push_rows, exchange.signal

    def all_gather(tensor: torch.Tensor) -> Pending:
        sent.append(tensor.nbytes * (ranks - 1))
        return Peers.all_gather(peers, tensor)

    def all_to_all(rows: torch.Tensor, *sizes: Sequence[int]) -> Pending:
        kept = sizes[0][rank] if sizes else len(rows) // ranks
        sent.append(rows[kept:].nbytes)
        return Peers.all_to_all(peers, rows, *sizes)

    def pushing(rows: torch.Tensor, wanted: torch.Tensor, *rest: object) -> None:
        sent.append(int(wanted.sum() - wanted[rank].sum()) * rows.shape[-1] * rows.itemsize)
        push_rows(rows, wanted, *rest)

    def signalling(*arguments: object) -> None:
        sent.append(SIGNAL_BYTES * (ranks - 1))
        signal(*arguments)

    torch.manual_seed(rank)
    routing, x = route(tokens), torch.randn(tokens, hidden).bfloat16()
    with (
        mock.patch.multiple(peers, all_gather=all_gather, all_to_all=all_to_all),
        mock.patch.multiple(exchange, push_rows=pushing, signal=signalling),
    ):
        handle = transport.dispatch(x, routing)
        outward = sum(sent)
        transport.combine(x.new_zeros(handle.wait()[0].shape), handle).wait()
    transport.check()
    return outward, sum(sent) - outward, transport.wire.width


def copies(kind: str, ranks: int) -> tuple[float, float]:
    """How many times a token of rank 0 goes to another rank: within its node, and outside it."""
    torch.manual_seed(0)
    owners = route(20_000).ids.long() // (EXPERTS // ranks)
    routes = torch.nn.functional.one_hot(owners, ranks).sum(1).float()
    each = {"every rank": torch.ones_like(routes), "once a rank": routes.sign()}.get(kind, routes)
    return float(each.mean(0)[1:RANKS_PER_NODE].sum()), float(each.mean(0)[RANKS_PER_NODE:].sum())


def main() -> None:
    world, packets = World(RANKS, patience=1200), {}
    print(f"| Transport | Out: {' | '.join(one or 'bf16' for one in FORMATS)} | Back |")
    print("|---" * 6 + "|")
    for name in TRANSPORTS:
        cells = []
        for format in FORMATS:
            outward, back, widths = zip(*world.run(count, name, format, TOKENS), strict=True)
            cells.append(sum(outward) / RANKS / TOKENS)
            packets[format] = widths[0]
        cells.append(sum(back) / RANKS / TOKENS)
        print(f"| {name} | {' | '.join(f'{cell:,.0f}' for cell in cells)} |")
    world.stop()
    print(f"| one copy | {' | '.join(f'{one:,}' for one in packets.values())} | {2 * HIDDEN:,} |")

    print(f"\nProjection: {PROJECTED_TOKENS} tokens a rank, fp8-group128 out and bf16 back\n")
    print("| A token goes to | GPUs | Copies | kB a token | Microseconds a layer |")
    print("|---" * 5 + "|")
    round_trip = packets["fp8-group128"] + 2 * HIDDEN
    for kind in ("every rank", "once a rank", "once a route"):
        for ranks in (8, 64):
            near, far = copies(kind, ranks)
            seconds = PROJECTED_TOKENS * round_trip * max(near / NVLINK, far / NETWORK)
            size = (near + far) * round_trip / 1e3
            print(f"| {kind} | {ranks} | {near + far:.1f} | {size:,.0f} | {seconds * 1e6:,.0f} |")


if __name__ == "__main__":
    main()
