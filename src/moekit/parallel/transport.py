"""What a transport is given and what it provides. Provisional: it may change between releases."""

import abc
import warnings
from collections.abc import Generator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import torch
from torch import distributed

from moekit.backends.interface import Rows
from moekit.errors import FLOAT_DTYPES, MoEError, require_instance, require_integer, require_tensor
from moekit.formats.format import Format
from moekit.inference import is_capturing
from moekit.parallel.peers import Peers
from moekit.parallel.stamps import STAMP_SIZE, StampCheck, blank_stamps, stamps_differ
from moekit.parallel.wire import Wire, wire_format
from moekit.routing import Routing, find_holes, repeats


@dataclass(frozen=True, kw_only=True)
class Channel:
    """What travels, and between whom. Layers with equal channels share one transport.

    Attributes:
        slots: experts a rank. Id `rank * slots + slot` names one.
        format: how rows are rounded to travel out. They come back in `dtype`.
        weight_on_input: the experts need each route's weight before they run.
    """

    group: distributed.ProcessGroup
    slots: int
    hidden: int
    top_k: int
    dtype: torch.dtype
    device: torch.device
    format: Format | None = None
    max_tokens: int = 256
    timeout: float = 60.0
    weight_on_input: bool = False
    options: Mapping[str, Any] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        require_instance("group", self.group, distributed.ProcessGroup)
        for name in ("slots", "hidden", "top_k", "max_tokens"):
            require_integer(name, getattr(self, name))
        if self.format is not None:
            object.__setattr__(self, "format", wire_format(self.format))
        object.__setattr__(self, "device", torch.empty(0, device=self.device).device)

    @property
    def wire(self) -> Wire:
        return Wire(self.hidden, self.top_k, self.dtype, self.format)


class Batch(NamedTuple):
    """One rank's tokens, checked. A batch over capacity arrives empty, but for `tokens`."""

    rows: torch.Tensor  # [tokens, hidden]
    routing: Routing  # ids are `rank * slots + slot`, or -1
    static_scale: torch.Tensor | None  # NVFP4's global scale, if the layer has one
    tokens: int
    stamp: torch.Tensor  # int32 [2]: which layer is calling. See `Transport.note_stamps`


Exchange = Generator[tuple[Rows, Routing] | None, Any, torch.Tensor]


class Transport(abc.ABC):
    """Carries tokens to their experts and the outputs back, one exchange at a time.

    handle = transport.dispatch(x, routing)
    rows, local_routing = handle.wait()
    y = transport.combine(experts(rows, local_routing), handle).wait()
    """

    name: ClassVar[str]
    fixed_capacity: ClassVar[bool] = False  # it holds at most `max_tokens` rows a rank
    waits_for_counts: ClassVar[bool] = False  # on the host, so a graph cannot capture it
    option_names: ClassVar[tuple[str, ...]] = ()

    def __init__(self, channel: Channel, peers: Peers) -> None:
        self.channel = channel
        self.peers = peers
        self.wire = channel.wire
        self._busy = False
        self._spoiled: torch.Tensor | None = None
        self._stamp_check = StampCheck(peers.size, channel.device)
        self._no_stamp = blank_stamps(channel.device)
        self._unsent_stamp: torch.Tensor | None = None
        with torch.inference_mode(False):
            self._most_tokens = torch.zeros(peers.size, dtype=torch.int64, device=channel.device)

    @classmethod
    def why_unavailable(cls, device: torch.device) -> str | None:
        """Why this transport can serve no channel on `device`, such as a missing library."""
        return None

    @classmethod
    def declines(cls, channel: Channel) -> str | None:
        """Why this transport cannot serve `channel`, or None if it can."""
        return cls.why_unavailable(channel.device)

    @classmethod
    def refusal(cls, reason: str) -> MoEError:
        return MoEError(f"dispatch {cls.name!r} cannot carry these tokens: {reason}")

    @classmethod
    def carries(cls, format: Format) -> bool:
        """Whether rows can travel in `format`. `Wire` packs every one."""
        return True

    @classmethod
    def most_rows(cls, channel: Channel, tokens: int) -> tuple[int, int]:
        """Bounds on the received routing's shape, when no rank passes more than `tokens`."""
        each = channel.max_tokens if cls.fixed_capacity else max(tokens, 1)
        return channel.group.size() * each, channel.top_k

    @abc.abstractmethod
    def exchange(self, batch: Batch) -> Exchange:
        """A generator in four steps.

        1. Start sending, and yield.
        2. Wait, and yield the received `(rows, routing)`: ids are local slots, or holes.
        3. That yield gives `[rows, hidden]` outputs, weighted by that routing and summed for each
           row. Start returning them, and yield.
        4. Wait, and return each token's sum over ranks.
        """

    def dispatch(
        self,
        x: torch.Tensor,
        routing: Routing,
        *,
        static_scale: torch.Tensor | None = None,
        stamp: torch.Tensor | None = None,
    ) -> "Handle":
        """Start sending `[tokens, hidden]` rows to the slots that `routing` names."""
        channel = self.channel
        require_tensor("x", x, (channel.dtype,), ("tokens", channel.hidden), channel.device)
        require_instance("routing", routing, Routing)
        shape = (len(x), channel.top_k)
        require_tensor("routing weights", routing.weights, FLOAT_DTYPES, shape, channel.device)
        if self.waits_for_counts and is_capturing(x.device):
            raise MoEError(
                f"{self.name} waits for counts on the host, so a graph cannot capture it; "
                "expected low-latency or one-sided"
            )
        if self._busy:
            self.peers.require_alive()  # a lost peer is the better explanation
            raise MoEError(
                f"the previous {self.name} exchange was not finished, so this rank is out of "
                "step with its peers; expected each dispatch to be combined and waited for"
            )
        tokens = len(x)
        holes = find_holes(routing.ids, channel.slots * self.peers.size)
        ids, weights = routing.ids.masked_fill(holes, -1), routing.weights.detach()
        if self.fixed_capacity and tokens > channel.max_tokens:
            # Raising here would leave the peers waiting, so the rank takes part with no tokens.
            x, ids, weights = x[:0], ids[:0], weights[:0]
            self._most_tokens[self.peers.rank].clamp_(min=tokens)
            if not x.is_cpu:
                warnings.warn(self._over_capacity(self.peers.rank, tokens), stacklevel=2)
        self._busy, self._spoiled, self._unsent_stamp = True, None, stamp
        stamp = self._no_stamp if stamp is None else stamp
        steps = self.exchange(Batch(x.detach(), Routing(ids, weights), static_scale, tokens, stamp))
        next(steps)
        return Handle(steps, tokens)

    def combine(self, outputs: torch.Tensor, handle: "Handle") -> "Returning":
        """Start returning the outputs of the rows that `handle` delivered. It consumes `handle`."""
        if handle.combined:
            raise MoEError("handle was already combined; expected one combine for each dispatch")
        shape = tuple(handle.wait()[0].shape)
        require_tensor("outputs", outputs, (self.channel.dtype,), shape, self.channel.device)
        handle.combined = True
        handle.steps.send(outputs.detach())
        return Returning(self, handle)

    def check(self) -> None:
        """Raise a fault that only the device saw. It syncs."""
        self.peers.settle(self.channel.device)
        self._raise_flagged()

    def close(self) -> None:  # noqa: B027
        """Release buffers. The peers may be dead, so only `self.peers` may wait for them."""

    @classmethod
    def require_options(cls, options: Mapping[str, Any]) -> None:
        for name in options:
            if name not in cls.option_names:
                raise MoEError(
                    f"transport_options has {name!r}; "
                    f"{cls.name} takes {', '.join(cls.option_names) or 'none'}"
                )

    def owners(self, routing: Routing) -> torch.Tensor:
        """`[tokens, top_k]`: each route's rank, or -1 for a hole or a rank already named."""
        ranks = routing.ids.long() // self.channel.slots
        return ranks.masked_fill(repeats(ranks), -1)

    def needs(self, owners: torch.Tensor) -> torch.Tensor:
        """`[ranks, tokens]`: whether each rank needs each token."""
        return (owners == torch.arange(self.peers.size, device=owners.device)[:, None, None]).any(2)

    def unpack(self, packets: torch.Tensor, expected_rows: int) -> tuple[Rows, Routing]:
        """Received packets as the local experts take them. Other ranks' routes become holes."""
        slots = self.local_slots(self.wire.field(packets, "ids"))
        weights = self.wire.field(packets, "weights").contiguous()
        return self.wire.rows(packets), Routing(slots, weights, expected_rows=expected_rows)

    def local_slots(self, ids: torch.Tensor) -> torch.Tensor:
        slots = ids - self.peers.rank * self.channel.slots
        return slots.masked_fill(find_holes(slots, self.channel.slots), -1)

    def likely_routes(self, batch: Batch) -> int:
        """Without counts, the best guess is that a rank receives as many routes as it sends."""
        return max(batch.routing.ids.numel(), 1)

    def note_tokens(self, counts: torch.Tensor) -> None:
        """Record the `[ranks]` token counts. If one is over capacity, the output will be NaN."""
        torch.maximum(self._most_tokens, counts, out=self._most_tokens)
        self.spoil((counts > self.channel.max_tokens).any())

    def note_stamps(self, stamps: torch.Tensor) -> None:
        """Record the `[ranks, 2]` stamps. If they differ, the output will be NaN.

        An exchange that does not call this costs a further collective, which gathers them.
        """
        self._unsent_stamp = None
        self.spoil(self._stamp_check.note(stamps))

    def spoil(self, fault: torch.Tensor) -> None:
        """Make this exchange's output NaN if `fault`, a boolean on the device, is set."""
        self._spoiled = fault if self._spoiled is None else self._spoiled | fault

    def read_counts(self, batch: Batch, counts: torch.Tensor) -> torch.Tensor | None:
        """Every rank's `counts`, on the host; or None if the ranks are out of step."""
        headers = self.peers.gather_headers(batch.stamp, counts)
        self.note_stamps(headers[:, :STAMP_SIZE])
        headers = self.peers.read(headers)
        return None if stamps_differ(headers[:, :STAMP_SIZE]) else headers[:, STAMP_SIZE:]

    def exchange_nothing(self, batch: Batch) -> Exchange:
        """For ranks that know that they are out of step, and so may differ in their rows' size."""
        yield None
        yield self.unpack(self.wire.blank(0, self.channel.device), 0)
        yield None
        return batch.rows[:0]

    def _gather_stamps(self, stamp: torch.Tensor) -> None:
        """After the exchange, when the ranks have just met and no outside kernel is waiting."""
        if self.peers.syncs_for(stamp.device):
            warnings.warn(
                f"{self.name} cannot notice ranks that are out of step without a host sync, as "
                "its process group has only gloo; give the group NCCL",
                stacklevel=2,
            )
        else:
            self.note_stamps(self.peers.all_gather(stamp)())

    def _raise_flagged(self) -> None:
        """It clears every flag, whichever it raises."""
        fault = self._stamp_check.fault()
        if self.fixed_capacity:
            counts = self._most_tokens.tolist()
            self._most_tokens.zero_()
            if (most := max(counts)) > self.channel.max_tokens:
                fault = fault or MoEError(self._over_capacity(counts.index(most), most))
        if fault is not None:
            raise fault

    def _over_capacity(self, rank: int, tokens: int) -> str:
        return (
            f"rank {rank} passed {tokens} rows to {self.name}, whose capacity is "
            f"{self.channel.max_tokens}; raise max_tokens, or send this batch by all-to-all"
        )

    def _finish(self, handle: "Handle") -> torch.Tensor:
        try:
            next(handle.steps)
        except StopIteration as stop:
            output: torch.Tensor = stop.value
        else:
            raise MoEError(f"{self.name}'s exchange yields more than three times")
        if self._unsent_stamp is not None:
            self._gather_stamps(self._unsent_stamp)
        self._busy = False
        if len(output) != handle.tokens:
            return output.new_full((handle.tokens, self.channel.hidden), torch.nan)
        return output if self._spoiled is None else output.masked_fill(self._spoiled, torch.nan)


@dataclass(eq=False)
class Handle:
    """A dispatch that has started."""

    steps: Exchange
    tokens: int
    combined: bool = False
    _received: tuple[Rows, Routing] | None = None

    def wait(self) -> tuple[Rows, Routing]:
        """The rows that this rank's experts must run, and their routing. Valid until `combine`."""
        if self._received is None:
            self._received = next(self.steps)
        assert self._received is not None
        return self._received


@dataclass(eq=False)
class Returning:
    """A combine that has started."""

    _transport: Transport
    _handle: Handle
    _output: torch.Tensor | None = None

    def wait(self) -> torch.Tensor:
        """`[tokens, hidden]`: the complete outputs of the tokens that this rank dispatched."""
        if self._output is None:
            self._output = self._transport._finish(self._handle)
        return self._output


def padded_places(owners: torch.Tensor, rows_per_rank: int) -> torch.Tensor:
    """Where each token's outputs lie in `[ranks * rows_per_rank, hidden]`, or -1."""
    tokens = torch.arange(len(owners), device=owners.device)[:, None]
    return (owners * rows_per_rank + tokens).masked_fill(owners < 0, -1)
