"""Running the Triton backend with a chosen config, against the reference."""

import pytest
import torch

from moekit.backends.triton.availability import triton_release
from moekit.backends.triton.backend import TritonBackend
from moekit.backends.triton.variants import KERNELS
from moekit.backends.triton.variants.block_scaled import FIRST_TRITON
from moekit.experts import description_of
from moekit.formats.tensors import QuantizedRows
from moekit.tuning.records import KernelConfig
from tests.support import build, relative_error

NEEDS_DOT_SCALED = pytest.mark.skipif(triton_release() < FIRST_TRITON, reason="Triton is too old")


def config(kernel, block_m, up, down=None):
    tile = KERNELS[kernel].tile_type
    return KernelConfig(kernel, block_m, tile(*up), tile(*(down or up)))


def run_with(chosen, experts, x, choice):
    """`choice` is a Routing or Scores."""
    backend = TritonBackend(description_of(experts))
    top_k = choice.rule.top_k if hasattr(choice, "rule") else choice.ids.shape[1]
    problem = backend.schedule(
        top_k, x.dtype, x.format if isinstance(x, QuantizedRows) else None
    ).problem
    assert KERNELS[chosen.kernel].serves(problem, chosen)
    assert KERNELS[chosen.kernel].config_fault(problem, chosen) is None
    return backend.pipeline(top_k).run(x, choice, chosen, summed=True)


def error_of(weights, x, routing, chosen=None, **arguments):
    experts = build("triton", weights, **arguments)
    found = run_with(chosen, experts, x, routing) if chosen else experts(x, routing)
    return relative_error(found, build("reference", weights, **arguments)(x, routing))


def tokens_of(count, hidden, device, dtype=torch.bfloat16):
    """Rows and runs of columns differ in size, so that a wrong scale index shows."""
    sizes = 2 ** (2 * torch.rand(count, -(-hidden // 16)) - 1).repeat_interleave(16, 1)[:, :hidden]
    return (torch.randn(count, hidden) * sizes * 2 ** torch.randn(count, 1).clamp(-1, 1)).to(
        device, dtype
    )
