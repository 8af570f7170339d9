"""The router's projection of a few tokens, as moekit's GEMV. Importing this imports vLLM."""

from collections.abc import Callable
from typing import Any

import torch
from vllm.model_executor.layers.linear import UnquantizedLinearMethod

from moekit.backends.dense import DenseProjection, FusedDense
from moekit.backends.interface import Backend
from moekit.integrations.borrowing import Loan


def take_over_projection(gate: Any, backend: Callable[[], Backend], dtype: torch.dtype) -> None:
    """Replace only the plain GEMM of vLLM's gate, so its hooks, casts and own kernels all stay."""
    method: Any = getattr(gate, "quant_method", None)
    if type(method) is not UnquantizedLinearMethod or getattr(gate, "use_skinny_gemm", False):
        return
    if backend().fuses_dense and gate.weight.dtype == dtype:
        method._gemm_impl = gemm = _Gemm(method._gemm_impl, backend)
        bias = None if gate.skip_bias_add else gate.bias
        gemm(gate, gate.weight.new_zeros(1, gate.weight.shape[1]), gate.weight, bias)  # compiles it


class _Gemm:
    def __init__(self, stock: Callable[..., torch.Tensor], backend: Callable[[], Backend]) -> None:
        self._stock, self._backend = stock, backend
        self._most_tokens = backend().fuses_dense
        self._loan = Loan[FusedDense | None]()

    def __call__(
        self, layer: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        def build() -> FusedDense | None:
            projection = DenseProjection(weight.data, None if bias is None else bias.data)
            return self._backend().fuse_dense(projection, None, weight.dtype)

        # Addresses cannot be compared in a trace.
        if not torch.compiler.is_compiling() and self._suits(x, weight):
            if (fused := self._loan.get([weight, bias], None, build)) is not None:
                logits = fused.before(x)[0]
                assert logits is not None
                return logits
        return self._stock(layer, x, weight, bias)

    def _suits(self, x: torch.Tensor, weight: torch.Tensor) -> bool:
        alike = (x.shape[1:], x.dtype, x.device) == (weight.shape[1:], weight.dtype, weight.device)
        return alike and 0 < len(x) <= self._most_tokens
