"""A process group's collectives, with every wait bounded and every failure a `MoEError`."""

import datetime
import pickle
import time
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import distributed
from torch.nn import functional

from moekit.errors import MoEError, PeerLostError
from moekit.parallel.stamps import SETTING_UP, STAMP_SIZE, out_of_step

# Waits for a collective that has started, and gives its result.
Pending = Callable[[], torch.Tensor]
# By the name that an error gives each. A dictionary's name is the first words of its entries'.
Settings = dict[str, object]


def first_difference(everyone: Sequence[Settings]) -> str | None:
    """Words for the first setting that a rank does not have in common with rank 0."""
    first, *others = map(_flattened, everyone)
    for rank, theirs in enumerate(others, 1):
        for name in first | theirs:
            if first.get(name) != theirs.get(name):
                return (
                    f"{name} is {first.get(name)} on rank 0 and {theirs.get(name)} on rank {rank}; "
                    "expected the same on every rank of the group"
                )
    return None


def _flattened(settings: Settings) -> Settings:
    flat: Settings = {}
    for name, value in settings.items():
        if isinstance(value, dict):
            flat |= {f"{name} {key}": one for key, one in value.items()}
        else:
            flat[name] = value
    return flat


class Peers:
    """Over NCCL a wait only orders streams, so the bound applies where the host reads a result."""

    def __init__(self, group: distributed.ProcessGroup, timeout: float) -> None:
        self.group = group
        self.rank: int = group.rank()
        self.size: int = group.size()
        self.timeout = timeout
        backends = distributed.get_backend_config(group)
        self._has_cpu = "cpu:" in backends
        self._has_nccl = "nccl" in backends
        self._stages_gpu_tensors = "cuda:gloo" in backends
        self._failure: str | None = None

    def syncs_for(self, device: torch.device) -> bool:
        """Whether a collective copies this device's tensors through the host."""
        return device.type == "cuda" and self._stages_gpu_tensors

    def all_to_all(
        self, rows: torch.Tensor, sending: Sequence[int] = (), receiving: Sequence[int] = ()
    ) -> Pending:
        """Send each rank its run of `[rows, width]`. Without sizes, the runs are equal."""
        result = rows.new_empty(sum(receiving) if receiving else len(rows), rows.shape[1])
        target, source = result.view(torch.uint8), rows.contiguous().view(torch.uint8)
        sizes = (list(receiving), list(sending))
        options = torch._C._distributed_c10d.AllToAllOptions()
        return self._start(result, self.group.alltoall_base, (target, source, *sizes), options)

    def all_gather(self, tensor: torch.Tensor) -> Pending:
        """Every rank's `tensor`, stacked."""
        result = tensor.new_empty(self.size, *tensor.shape)
        target, source = (one.contiguous().view(-1).view(torch.uint8) for one in (result, tensor))
        options = torch._C._distributed_c10d.AllgatherOptions()
        return self._start(result, self.group._allgather_base, (target, source), options)

    def all_reduce(self, tensor: torch.Tensor) -> Pending:
        """The sum over ranks, in place."""
        options = torch._C._distributed_c10d.AllreduceOptions()
        return self._start(tensor, self.group.allreduce, ([tensor],), options)

    def gather_headers(self, stamp: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
        """Every rank's stamp, and then its counts, of which it may have two for each rank.

        All that sends data of a varying size starts with this one collective, so that ranks that
        are out of step still meet in it.
        """
        padding = (0, 2 * self.size - len(counts))
        return self.all_gather(functional.pad(torch.cat([stamp, counts.int()]), padding))()

    def gather_objects(self, value: object, device: torch.device) -> list[Any]:
        """Every rank's `value`. torch's own version waits as long as the group allows."""
        device = torch.device("cpu") if self._has_cpu else device
        data = bytearray(pickle.dumps(value))
        mine = torch.tensor([SETTING_UP, 0, len(data)], dtype=torch.int32, device=device)
        headers = self.read(self.gather_headers(mine[:STAMP_SIZE], mine[STAMP_SIZE:]))
        if (fault := out_of_step(headers[:, :STAMP_SIZE].tolist())) is not None:
            raise fault
        sizes = headers[:, STAMP_SIZE].tolist()
        padded = torch.frombuffer(data.ljust(max(sizes)), dtype=torch.uint8).to(device)
        return [pickle.loads(row.numpy().tobytes()) for row in self.read(self.all_gather(padded)())]

    def agree(self, settings: Settings, device: torch.device) -> None:
        """Refuse on every rank what would otherwise crash a collective or mix up its rows."""
        if fault := first_difference(self.gather_objects(settings, device)):
            raise MoEError(fault)

    def read(self, tensor: torch.Tensor) -> torch.Tensor:
        """`tensor` on the host."""
        self.settle(tensor.device)
        return tensor.cpu()

    def settle(self, device: torch.device) -> None:
        """Wait for the current stream. If NCCL is stuck on a peer, abort the group and raise."""
        self.require_alive()
        if device.type != "cuda" or not self._has_nccl:
            return
        done = torch.cuda.current_stream(device).record_event()
        deadline = time.monotonic() + self.timeout
        while not done.query():
            if time.monotonic() > deadline:
                self.group.abort()
                self._lose_peer(TimeoutError("a collective did not finish"))

    def require_alive(self) -> None:
        if self._failure is not None:
            raise PeerLostError(self._failure)

    def give_up(self, message: str, cause: Exception | None) -> NoReturn:
        """Raise, now and in every later call: the ranks no longer agree on what comes next."""
        self._failure = message
        raise PeerLostError(message) from cause

    def _start(
        self,
        result: torch.Tensor,
        collective: Callable[..., distributed.Work],
        arguments: tuple[object, ...],
        options: Any,
    ) -> Pending:
        self.require_alive()
        if result.is_cpu and not self._has_cpu:
            raise MoEError("the tensors are on the CPU; expected a process group with gloo")
        # The collective's own limit frees gloo's worker thread; the wait's only frees this one.
        options.timeout = limit = datetime.timedelta(seconds=self.timeout)
        try:
            work = collective(*arguments, options)
        except RuntimeError as error:
            self._lose_peer(error)

        def wait() -> torch.Tensor:
            try:
                work.wait() if result.is_cuda and self._has_nccl else work.wait(limit)
            except RuntimeError as error:
                self._lose_peer(error)
            return result

        return wait

    def _lose_peer(self, error: Exception) -> NoReturn:
        self.give_up(
            f"rank {self.rank} of {self.size} lost a peer, which died or did not answer within "
            f"the timeout of {self.timeout:g} s: {str(error).splitlines()[0]}",
            error,
        )
