"""DeepEP's `Buffer` and `ElasticBuffer`."""

import sys
from types import ModuleType, SimpleNamespace

import torch
from torch import distributed

import moekit
from moekit.formats.scales import encode_ue8m0, pack_ue8m0, swizzle
from tests.parallel.doubles.common import Hidden, Member, built, garbage, parts_of, real


def install(*, newest=True, ranks_per_node=8):
    """Older builds lack `use_nvfp4`, `use_fabric` and `ElasticBuffer`."""

    class OldBuffer(Buffer):
        __init__ = real(Buffer.__init__.method, without=("use_fabric",))
        low_latency_dispatch = real(
            Buffer.low_latency_dispatch.method, without=("use_nvfp4", "x_global_scale")
        )

    module = sys.modules["deep_ep"] = ModuleType("deep_ep")
    module.Buffer, Buffer.ranks_per_node = Buffer if newest else OldBuffer, ranks_per_node
    if newest:
        module.ElasticBuffer = ElasticBuffer


class EventOverlap(Hidden):
    @real
    def current_stream_wait(self, _):
        self.reveal()


def _whole(parts):
    return tuple(parts) if len(parts) > 1 else parts[0]


class _Group(Member):
    def leave(self):
        assert self.built.explicitly_destroy
        distributed.barrier(self.group)
        self.destroyed = True

    def sum_rows(self, rows, tokens, handle):
        assert rows.dtype == torch.bfloat16 and rows.shape[1] % 256 == 0
        return self.add(rows, tokens, handle.everyone)[handle.mine].bfloat16()


class Buffer(_Group):
    num_sms = 20

    @real
    def __init__(self, call):
        assert call.num_rdma_bytes if call.low_latency_mode else call.num_nvl_bytes
        self.spans_nodes = call.group.size() > self.ranks_per_node
        if self.spans_nodes:
            assert not any(isinstance(one, Buffer) for one in built), "NVSHMEM started twice"
        self.join(call, call.group)
        self.clean_for, self.prefills = "any sizes", 0

    @real
    def destroy(self, _):
        self.leave()

    @staticmethod
    @real
    def get_dispatch_config(call):
        assert call.num_ranks in (2, 4, 8), f"Unsupported number of EP ranks: {call.num_ranks}"
        return SimpleNamespace(
            get_nvl_buffer_size_hint=lambda row, ranks: row * ranks,
            get_rdma_buffer_size_hint=lambda row, ranks: row * (ranks > Buffer.ranks_per_node),
        )

    @staticmethod
    @real
    def get_combine_config(call):
        return Buffer.get_dispatch_config(call.num_ranks)

    @staticmethod
    @real
    def get_low_latency_rdma_size_hint(call):
        return call.num_max_dispatch_tokens_per_rank * call.hidden * call.num_experts

    @real
    def get_dispatch_layout(self, call):
        owners = call.topk_idx // (call.num_experts // self.size)
        in_rank = (owners[:, :, None] == torch.arange(self.size)).any(1)
        per_expert = call.topk_idx[call.topk_idx >= 0].bincount(minlength=call.num_experts)
        return in_rank.sum(0).int(), None, per_expert.int(), in_rank, EventOverlap()

    @real
    def dispatch(self, call):
        assert torch.equal(call.is_token_in_rank.sum(0).int(), call.num_tokens_per_rank)
        for scale in parts_of(call.x)[1:]:
            assert (scale.dtype, scale.shape[1] * 128) == (torch.float32, call.x[0].shape[1])
        experts, given = len(call.num_tokens_per_expert), self.built
        assert given.num_nvl_bytes >= 2 * parts_of(call.x)[0].shape[1] * self.size
        if self.spans_nodes:
            assert given.num_rdma_bytes and given.num_qps_per_rank >= self.num_sms
        else:
            assert experts // self.size <= 128
        self.clean_for, self.prefills = None, self.prefills + 1
        parts, ids, weights, handle = self.send(
            call.x, call.topk_idx, call.topk_weights, experts, distinct=False
        )
        handle.tokens = (ids >= 0).any(1).nonzero()[:, 0]
        counts = ids[ids >= 0].bincount(minlength=handle.slots).tolist()
        *parts, ids, weights = (one[handle.tokens] for one in (*parts, ids, weights))
        event = EventOverlap(*(*parts, ids, weights) * call.async_finish)
        return _whole(parts), ids, weights, counts, handle, event

    @real
    def combine(self, call):
        self.prefills -= 1
        total = self.sum_rows(call.x, call.handle.tokens, call.handle)
        return total, None, EventOverlap(*(total,) * call.async_finish)

    @real
    def clean_low_latency_buffer(self, call):
        assert self.built.low_latency_mode and not self.prefills
        self.clean_for = (call.num_max_dispatch_tokens_per_rank, call.hidden, call.num_experts)

    @real
    def low_latency_dispatch(self, call):
        sizes = (call.num_max_dispatch_tokens_per_rank, call.x.shape[1], call.num_experts)
        needed = self.get_low_latency_rdma_size_hint(*sizes[:2], self.size, sizes[2])
        assert self.built.low_latency_mode and self.built.num_rdma_bytes >= needed
        assert self.built.num_qps_per_rank >= call.num_experts // self.size
        assert self.clean_for in ("any sizes", sizes), "the buffer is dirty"
        assert call.topk_idx.shape[1] <= 11
        self.clean_for, self.last_dispatch = sizes, call

        def encode(x):
            if call.use_fp8:
                scale_type = "ue8m0" if call.round_scale else None
                rows = moekit.quantize_rows(x, moekit.Format("fp8-group128", scale_type=scale_type))
                scale = pack_ue8m0(encode_ue8m0(rows.scale)) if call.use_ue8m0 else rows.scale
                return [rows.data, scale]
            if call.use_nvfp4:
                rows = moekit.quantize_rows(x, "nvfp4", scale=1 / call.x_global_scale)
                return [rows.data, rows.scale.view(torch.uint8)]
            return [x]

        slabs, counts, handle = self.send_to_slabs(call, encode)
        if call.use_fp8:
            slabs[1] = slabs[1].mT.contiguous().mT
        elif call.use_nvfp4:
            tiles = swizzle(slabs[1]).view(handle.slots, handle.shape[1] // 128, -1, 32, 4, 4)
            slabs = [slabs[0].mT, tiles.permute(3, 4, 1, 5, 2, 0)]
        return _whole(slabs), counts, handle, EventOverlap(), self.hook(call, *slabs, counts)

    @real
    def low_latency_combine(self, call):
        total = self.sum_slabs(call)
        return total, EventOverlap(), self.hook(call, total)


class ElasticBuffer(_Group):
    @real
    def __init__(self, call):
        self.join(call, call.group)

    @real
    def destroy(self, _):
        self.leave()

    @real
    def dispatch(self, call):
        given, rows = self.built, parts_of(call.x)[0]
        assert call.do_cpu_sync is False and call.expert_alignment == 1
        assert len(rows) <= call.num_max_tokens_per_rank == given.num_max_tokens_per_rank
        assert (rows.shape[1], call.topk_idx.shape[1]) == (given.hidden, given.num_topk)
        assert isinstance(call.x, tuple) == given.use_fp8_dispatch
        assert all(scale.itemsize == 4 for scale in parts_of(call.x)[1:])
        parts, ids, weights, handle = self.send(
            call.x, call.topk_idx, call.topk_weights, call.num_experts, distinct=True
        )
        handle.tokens, worst = (ids >= 0).any(1).nonzero()[:, 0], call.num_max_tokens_per_rank
        handle.psum_num_recv_tokens_per_scaleup_rank = torch.tensor([0, len(handle.tokens)]).int()
        counts = ids[ids >= 0].bincount(minlength=handle.slots)
        handle.psum_num_recv_tokens_per_expert = counts.cumsum(0).int()
        if call.do_expand:
            routes = torch.cat([(ids == slot).nonzero() for slot in range(handle.slots)])
            handle.tokens, worst = routes[:, 0], worst * min(ids.shape[1], handle.slots)
            results = [*(part[handle.tokens] for part in parts), weights[tuple(routes.T)]]
        else:
            results = [one[handle.tokens] for one in (*parts, weights, ids)]
        unused = worst * self.size - len(handle.tokens)
        results = [torch.cat([one, garbage(one, unused, *one.shape[1:])]) for one in results]
        sums = (
            handle.psum_num_recv_tokens_per_scaleup_rank,
            handle.psum_num_recv_tokens_per_expert,
        )
        event = EventOverlap(*(*results, *sums) * call.async_with_compute_stream)
        ids = None if call.do_expand else results.pop()
        return _whole(results[:-1]), ids, results[-1], handle, event

    @real
    def combine(self, call):
        tokens = call.handle.tokens
        total = self.sum_rows(call.x[: len(tokens)], tokens, call.handle)
        return total, None, EventOverlap(*(total,) * call.async_with_compute_stream)
