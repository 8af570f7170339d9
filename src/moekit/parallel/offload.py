"""Some experts on the GPU and the rest on the CPU, running at the same time."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch

from moekit.attachments import has_hooks
from moekit.backends.cpu import side_jobs
from moekit.errors import MoEError, require_integer
from moekit.experts import Experts, backend_of, per_expert_buffers, run_experts, standard_layout
from moekit.inference import is_capturing
from moekit.parallel.load import LoadCounter
from moekit.parallel.moves import keep_slots
from moekit.parallel.placement import Placement, as_placement
from moekit.parallel.share import Share, cut_experts, cut_update
from moekit.parallel.spread import Spread, Steps
from moekit.routing import Routing

CPU = torch.device("cpu")


class HostExperts(Experts):
    """Experts that stay on the CPU when their model moves."""

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        return super()._apply(lambda tensor: tensor.to(fn(tensor.new_empty(0)).dtype), recurse)


def offload(
    experts: Experts, gpu_experts: int | Sequence[int], device: torch.device
) -> tuple[Experts, "Offload | None"]:
    """The CPU's experts and the module that holds the others; or all, if all fit on `device`."""
    total = experts.num_experts
    if isinstance(gpu_experts, Sequence):
        for expert in gpu_experts:
            require_integer("an id in gpu_experts", expert, least=0)
        kept = tuple(gpu_experts)
    else:
        require_integer("gpu_experts", gpu_experts, least=0)
        kept = tuple(range(min(gpu_experts, total + 1)))
    if len(set(kept)) != len(kept) or max(kept, default=0) >= total:
        raise MoEError(
            f"gpu_experts is {gpu_experts}; expected at most {total}, or distinct ids below it"
        )
    if len(kept) == total:
        return experts.to(device), None

    def part(
        ids: tuple[int, ...], where: torch.device, kind: type[Experts], **changes: Any
    ) -> Experts:
        expert_map = _expert_map(ids, total).to(where)
        return cut_experts(
            experts, _share(experts, ids), where, kind, expert_map=expert_map, **changes
        )

    options = experts.options
    if options.backend not in ("cpu", "reference"):
        options = dataclasses.replace(options, backend="auto")
    others = tuple(expert for expert in range(total) if expert not in kept)
    host = part(others, CPU, HostExperts, options=options)
    return host, Offload(total, part(kept, device, Experts) if kept else None, device)


class _HostLoadCounter(LoadCounter):
    """Counts the ids that came to the CPU, which saves the GPU several launches a call."""

    _device = CPU

    def add_copy(self, ids: torch.Tensor, origin: torch.device) -> None:
        self.add(ids)
        self._device = origin

    def read(self) -> torch.Tensor:
        return super().read().to(self._device)


class Offload(Spread):
    """Holds the GPU's experts. The layer's own are the CPU's. Both take logical ids."""

    _here: torch.Tensor
    load: _HostLoadCounter

    def __init__(self, num_experts: int, gpu: Experts | None, device: torch.device) -> None:
        super().__init__(num_experts)
        self.gpu, self.load = gpu, _HostLoadCounter(num_experts)
        # It follows the model between devices, even where no expert does.
        self.register_buffer("_here", torch.empty(0, device=device), persistent=False)

    def steps(
        self, experts: Experts, rows: torch.Tensor, routing: Routing, *, routes: bool, lane: int
    ) -> Steps:
        device = self.device(experts)
        if is_capturing(device):
            raise MoEError("gpu_experts runs experts on the CPU, which a graph cannot capture")

        # The last copy waits for all three, and nothing else is queued on the GPU yet.
        x, ids = (one.to(CPU, non_blocking=one.is_cuda) for one in (rows, routing.ids))
        weights = routing.weights.to(CPU)
        yield
        on_gpu: list[torch.Tensor] = []

        def launch() -> None:
            if self.gpu is not None:
                chosen = Routing(routing.ids, routing.weights)
                on_gpu.append(run_experts(self.gpu, rows, chosen, routes=routes))

        # At decode, launching the GPU's experts takes about as long as the CPU's experts do.
        with side_jobs.alongside(launch, lambda: self.load.add_copy(ids, device)):
            if has_hooks(experts):  # both halves call them, and they may not expect nested calls
                side_jobs.run_all()
            on_cpu = run_experts(experts, x, Routing(ids, weights), routes=routes)
        return sum(on_gpu, on_cpu.to(device, non_blocking=True))

    def device(self, experts: Experts) -> torch.device:
        return self._here.device

    def placement(self, experts: Experts) -> Placement:
        return () if self.gpu is None else _held(self.gpu), _held(experts)

    def rebalance(
        self, experts: Experts, placement: Sequence[Sequence[int]] | None, groups: int | None
    ) -> None:
        old = self.placement(experts)
        if placement is None:
            load = self.load.read().tolist()
            # The sort is stable, so a tie moves nothing.
            order = sorted(old[0] + old[1], key=lambda expert: -load[expert])
            placement = (order[: len(old[0])], order[len(old[0]) :])
        new = keep_slots(old, as_placement(placement, old, self.num_experts))
        self.load.clear()
        if self.gpu is None:
            return
        # Each expert that comes to the GPU trades slots with one that leaves.
        on_cpu = list(old[1])
        # Inference mode is the only one that can write a layer built in it.
        with standard_layout(self.gpu, experts), torch.inference_mode():
            gpu_buffers, cpu_buffers = per_expert_buffers(self.gpu), per_expert_buffers(experts)
            for slot, (leaving, arriving) in enumerate(zip(old[0], new[0], strict=True)):
                if leaving != arriving:
                    other = on_cpu.index(arriving)
                    on_cpu[other] = leaving
                    for name, buffer in gpu_buffers.items():
                        saved = buffer[slot].to(CPU, copy=True)
                        buffer[slot].copy_(cpu_buffers[name][other])
                        cpu_buffers[name][other].copy_(saved)
            for part, ids in ((self.gpu, new[0]), (experts, tuple(on_cpu))):
                part.get_buffer("expert_map").copy_(_expert_map(ids, self.num_experts))

    def cut(self, experts: Experts, buffer: str, whole: torch.Tensor) -> dict[str, torch.Tensor]:
        on_cpu = cut_update(experts, _share(experts, _held(experts)), buffer, whole)
        state = {f"experts.{buffer}": on_cpu}
        # A tensor that was already the CPU's share says nothing about the GPU's.
        if self.gpu is not None and (on_cpu is not whole or buffer.endswith("input_scale")):
            share = _share(self.gpu, _held(self.gpu))
            state[f"spread.gpu.{buffer}"] = cut_update(self.gpu, share, buffer, whole)
        return state

    def warmup_sizes(self, experts: Experts, max_tokens: int, top_k: int) -> list[int]:
        return backend_of(self.gpu or experts).warmup_sizes(max_tokens, top_k)

    def workspace_bytes(self, experts: Experts, tokens: int, top_k: int, *, routes: bool) -> int:
        """The GPU's side, which is the scarce one."""
        outputs = 3 * 4 * tokens * (top_k if routes else 1) * experts.hidden_size
        return outputs + (self.gpu.workspace_bytes(tokens, top_k) if self.gpu else 0)

    def describe(self, experts: Experts) -> list[str]:
        on_gpu, on_cpu = map(len, self.placement(experts))
        return [f"offload: these {on_cpu} stay on the CPU; {on_gpu} are on {self._here.device}"]


def _share(experts: Experts, ids: tuple[int, ...]) -> Share:
    return Share(
        experts=ids,
        intermediate=slice(0, experts.intermediate_size),
        whole_experts=experts.num_experts,
        whole_intermediate=experts.intermediate_size,
    )


def _expert_map(ids: tuple[int, ...], total: int) -> torch.Tensor:
    slots = {expert: slot for slot, expert in enumerate(ids)}
    return torch.tensor([slots.get(expert, -1) for expert in range(total)], dtype=torch.int32)


def _held(experts: Experts) -> tuple[int, ...]:
    slots = experts.get_buffer("expert_map").tolist()
    return tuple(
        sorted((one for one, slot in enumerate(slots) if slot >= 0), key=slots.__getitem__)
    )
