"""Chooses between the native kernels and PyTorch's operators, and bounds the workspace."""

import torch

from moekit.backends.chunks import in_chunks, tokens_per_chunk
from moekit.backends.cpu import threads
from moekit.backends.cpu.fallback import TorchExperts
from moekit.backends.interface import Backend, Description, Rows
from moekit.routing import Routing

threads.survive_forks()


class CpuBackend(Backend):
    name = "cpu"

    def __init__(self, description: Description) -> None:
        # Imported late, since loading LLVM would slow `import moekit` for users of a GPU.
        from moekit.backends.cpu.native import NativeExperts, obstacle

        super().__init__(description)
        self._obstacle = obstacle(description)
        self._experts = TorchExperts(description) if self._obstacle else NativeExperts(description)

    @classmethod
    def declines(cls, description: Description, device: torch.device) -> str | None:
        if device.type != "cpu":
            return f"the weights are on {device}"
        if description.options.batch_invariant:
            from moekit.backends.cpu.native import obstacle

            if reason := obstacle(description):
                return f"only its native kernels are batch invariant, and {reason}"
        return None

    def run(self, x: Rows, routing: Routing) -> torch.Tensor:
        return in_chunks(self._experts.run, x, routing, self._chunk(routing.ids.shape[1]))

    def routes(self, x: Rows, routing: Routing) -> torch.Tensor:
        return in_chunks(self._experts.routes, x, routing, self._chunk(routing.ids.shape[1]))

    def workspace_bytes(self, tokens: int, top_k: int) -> int:
        tokens = min(tokens, self._chunk(top_k))
        return tokens * self._experts.bytes_per_token(top_k) + self._experts.fixed_bytes()

    def describe(self, top_k: int) -> list[str]:
        kernels = self._experts.describe()
        because = f", since {self._obstacle}" if self._obstacle else ""
        return [f"kernels: {kernels}{because}", *super().describe(top_k)]

    def _chunk(self, top_k: int) -> int:
        return tokens_per_chunk(self._experts.bytes_per_token(top_k))
