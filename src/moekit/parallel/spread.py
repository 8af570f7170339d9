"""What a layer hands its routed tokens to, when its experts are not all in one place."""

import abc
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple

import torch

from moekit.errors import FLOAT_DTYPES, ID_DTYPES, MoEError, require_instance, require_tensor
from moekit.experts import Experts, backend_of
from moekit.inference import without_backward
from moekit.parallel.load import LoadCounter
from moekit.parallel.placement import Placement
from moekit.routing import Routing, require_usual_ids

# Work that yields whenever it has started something that other work can overlap.
Steps = Generator[None, None, torch.Tensor]


class MicroBatch(NamedTuple):
    rows: torch.Tensor  # [tokens, hidden]
    inputs: torch.Tensor  # the routed experts', which are the rows unless there is a latent space
    routing: Routing


class SharedExpertCall(NamedTuple):
    run: Callable[[torch.Tensor], torch.Tensor | None]  # None if there is no shared expert
    is_sharded: bool  # it gives this rank's part of a sum over the tensor-parallel group
    adds_directly: bool  # nothing transforms the routed output before the two are added


class Surroundings(NamedTuple):
    """What else in the layer decides its result."""

    router: Any
    to_logits: object
    parts: dict[str, bool]  # whether it has each optional one


class Spread(torch.nn.Module, abc.ABC):
    """The layer owns the local `Experts`, which it may swap, so methods are handed them."""

    def __init__(self, num_experts: int) -> None:
        super().__init__()
        self.num_experts = num_experts
        self.load = LoadCounter(num_experts)

    def run(
        self,
        experts: Experts,
        batches: Sequence[MicroBatch],
        *,
        routes: bool,
        around: Surroundings,
        shared: SharedExpertCall | None = None,
        warming_up: bool = False,
    ) -> list[tuple[torch.Tensor, torch.Tensor | None]]:
        """Each batch's routed output and its shared expert's, unless that is already added.

        The batches take turns, so that one's experts run while another's tokens travel.
        """
        for batch in batches:  # before anything is sent
            self.require_call(experts, batch.inputs, batch.routing)
        if batches:
            self.require_agreement(experts, around, batches, warming_up=warming_up)
        results = finish(
            [self._run(experts, batch, routes, shared, lane) for lane, batch in enumerate(batches)]
        )
        if batches and batches[0].inputs.is_cpu:  # where reading the flags costs nothing
            self.check(experts)
        return results

    def _run(
        self,
        experts: Experts,
        batch: MicroBatch,
        routes: bool,
        shared: SharedExpertCall | None,
        lane: int,
    ) -> Generator[None, None, tuple[torch.Tensor, torch.Tensor | None]]:
        rows, inputs, routing = batch
        detached = Routing(routing.ids, routing.weights.detach())
        steps = self.steps(experts, inputs.detach(), detached, routes=routes, lane=lane)
        next(steps)
        beside = None if shared is None else shared.run(rows)  # while the tokens travel
        yield
        partial = yield from steps
        if shared is not None and beside is not None and shared.is_sharded:
            if shared.adds_directly:  # one all-reduce serves both
                partial, beside = partial + beside.detach(), None
            else:
                beside = self.total(experts, beside.detach())
        total = self.total(experts, partial)
        return without_backward(lambda: total, inputs, routing.weights), beside

    @abc.abstractmethod
    def steps(
        self, experts: Experts, rows: torch.Tensor, routing: Routing, *, routes: bool, lane: int
    ) -> Steps:
        """`experts(rows, routing)` or `experts.routes(...)`, for logical ids, before `total`.

        It yields at least once.
        """

    def require_agreement(
        self,
        experts: Experts,
        around: Surroundings,
        batches: Sequence[MicroBatch],
        *,
        warming_up: bool,
    ) -> None:
        """Refuse a layer, or a call, that differs between ranks."""

    def total(self, experts: Experts, partial: torch.Tensor) -> torch.Tensor:
        """The sum over the ranks that hold slices of the same experts."""
        return partial

    @abc.abstractmethod
    def device(self, experts: Experts) -> torch.device:
        """Where calls' tensors are."""

    @abc.abstractmethod
    def placement(self, experts: Experts) -> Placement:
        """The logical ids in each place."""

    @abc.abstractmethod
    def rebalance(
        self, experts: Experts, placement: Sequence[Sequence[int]] | None, groups: int | None
    ) -> None:
        """Move experts in place: to `placement`, or as the counted load suggests."""

    def require_own_state(self, state: dict[str, Any], prefix: str) -> None:
        """Refuse a state dict, of the layer at `prefix`, that another rank saved."""

    def localize(self, experts: Experts, state: dict[str, Any]) -> dict[str, Any]:
        """Entries of a whole layer's state dict, as entries of this layer's."""
        if any(name.startswith("spread.") for name in state):  # they are this layer's already
            self.require_own_state(state, "")
            state = dict(state)
            order = state.pop("spread._extra_state", None)
            if order is not None and order.tolist() != self.get_extra_state().tolist():
                raise MoEError("these tensors have another placement; use load_state_dict")
            return state
        local: dict[str, Any] = {}
        for name, tensor in state.items():
            owner, _, buffer = name.partition(".")
            local |= self.cut(experts, buffer, tensor) if owner == "experts" else {name: tensor}
        return local

    @abc.abstractmethod
    def cut(self, experts: Experts, buffer: str, whole: torch.Tensor) -> dict[str, torch.Tensor]:
        """One whole buffer of `Experts`, as entries of the layer's state dict."""

    @abc.abstractmethod
    def warmup_sizes(self, experts: Experts, max_tokens: int, top_k: int) -> list[int]:
        """The token counts of the calls that warm it up."""

    def warm_up_experts(
        self, experts: Experts, max_tokens: int, top_k: int, dtype: torch.dtype, *, routes: bool
    ) -> None:
        """Compile the experts' kernels that those calls do not reach."""

    @abc.abstractmethod
    def workspace_bytes(self, experts: Experts, tokens: int, top_k: int, *, routes: bool) -> int:
        """An upper bound, whatever the routing."""

    @abc.abstractmethod
    def describe(self, experts: Experts) -> list[str]:
        """Lines for `explain`."""

    def check(self, experts: Experts) -> None:
        """Raise a fault that only the device saw."""

    def close(self) -> None:
        """Release all but weights."""

    def require_call(self, experts: Experts, rows: torch.Tensor, routing: Routing) -> None:
        """The experts' own checks, made before anything is sent."""
        require_instance("routing", routing, Routing)
        layer, device = backend_of(experts).description, self.device(experts)
        dtypes = [one.dtype for one in (layer.up, layer.down) if isinstance(one, torch.Tensor)]
        require_tensor("x", rows, dtypes[:1] or FLOAT_DTYPES, ("tokens", layer.hidden_size), device)
        require_tensor("routing ids", routing.ids, ID_DTYPES, (len(rows), "top_k"), device)
        if experts.options.check_ids:
            require_usual_ids(routing, self.num_experts)


def finish(steps: Sequence[Generator[None, None, Any]]) -> list[Any]:
    """Advance each in turn until all have returned, and give their results."""
    results: dict[int, Any] = {}
    while len(results) < len(steps):
        for index, one in enumerate(steps):
            if index not in results:
                try:
                    next(one)
                except StopIteration as stop:
                    results[index] = stop.value
    return [results[index] for index in range(len(steps))]
