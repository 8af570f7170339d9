"""Mooncake's `Buffer`."""

import sys
from types import ModuleType

import torch

import moekit
from tests.parallel.doubles.common import Member, real

MODULE = "mooncake.mooncake_ep_buffer"


class Buffer(Member):
    gives_up_on = None  # a rank whose next dispatch comes too late for this one

    @real
    def __init__(self, call):
        self.join(call, call.group)

    @staticmethod
    @real
    def get_ep_buffer_size_hint(call):
        return call.num_max_dispatch_tokens_per_rank * call.hidden * call.num_experts

    def require_common(self, call):
        mask = call.active_ranks
        assert (mask.dtype, mask.shape) == (torch.int32, (self.size,))
        assert type(call.timeout_us) is int and 0 < call.timeout_us < 2**31

    @real
    def _dispatch_legacy(self, call):
        self.require_common(call)
        sizes = (call.num_max_dispatch_tokens_per_rank, call.x.shape[1], self.size)
        assert (
            self.get_ep_buffer_size_hint(*sizes, call.num_experts) <= self.built.num_ep_buffer_bytes
        )
        assert call.topk_idx.shape[1] <= 17 and call.use_fp8 is not None
        if self.gives_up_on is not None:
            call.active_ranks[self.gives_up_on] = 0

        def encode(x):
            rows = moekit.quantize_rows(x, "fp8-group128") if call.use_fp8 else None
            return [x] if rows is None else [rows.data, rows.scale]

        slabs, counts, handle = self.send_to_slabs(call, encode)
        received = (slabs[0], slabs[1].mT.contiguous().mT) if call.use_fp8 else tuple(slabs)
        hook = self.hook(call, *received, counts)
        return received if call.use_fp8 else received[0], counts, handle, None, hook

    @real
    def _combine_legacy(self, call):
        self.require_common(call)
        assert not call.zero_copy
        total = self.sum_slabs(call)
        return total, None, self.hook(call, total)

    dispatch, combine = _dispatch_legacy, _combine_legacy


def install():
    module = sys.modules[MODULE] = ModuleType(MODULE)
    module.Buffer = Buffer
