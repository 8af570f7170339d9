"""DeepEP's contract over gloo, behind the signatures of a real wheel.

It is as unkind as the contract allows: results hold garbage until they are waited for, padding
rows hold NaN and valid-looking ids, a wrong dtype or width is an error, and `destroy` waits for
every rank.
"""

import ast
import inspect
import json
import sys
from types import ModuleType, SimpleNamespace

import torch
from torch import distributed

import moekit
from moekit.formats.scales import encode_ue8m0, pack_ue8m0, swizzle
from tests.parallel.deepep_signatures import RECORD

SIGNATURES = json.loads(RECORD.read_text())["signatures"]


def real(method, *, without=()):
    """Bind calls to the wheel's signature. The method gets the arguments as one namespace."""
    parameters = []
    for entry in SIGNATURES[method.__qualname__].split():
        name, _, default = entry.partition("=")
        default = ast.literal_eval(default) if default else inspect.Parameter.empty
        if name not in without:
            kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
            parameters.append(inspect.Parameter(name, kind, default=default))
    signature = inspect.Signature(parameters)

    def bound(*arguments, **keywords):
        given = signature.bind(*arguments, **keywords)
        given.apply_defaults()
        values = SimpleNamespace(**dict.fromkeys(without) | given.arguments)
        return method(values.self, values) if "self" in given.arguments else method(values)

    bound.__signature__, bound.method = signature, method
    return bound


def install(*, newest=True):
    """Older builds lack `use_nvfp4`, `use_fabric` and `ElasticBuffer`."""

    class OldBuffer(Buffer):
        __init__ = real(Buffer.__init__.method, without=("use_fabric",))
        low_latency_dispatch = real(
            Buffer.low_latency_dispatch.method, without=("use_nvfp4", "x_global_scale")
        )

    module = sys.modules["deep_ep"] = ModuleType("deep_ep")
    module.Buffer, module.built = Buffer if newest else OldBuffer, []
    if newest:
        module.ElasticBuffer = ElasticBuffer
    return module


class EventOverlap:
    """Hides `tensors` until it is waited for."""

    def __init__(self, *tensors):
        self.hidden = [(tensor, tensor.clone()) for tensor in tensors]
        for tensor in tensors:
            tensor.fill_(torch.nan if tensor.is_floating_point() else 0)

    @real
    def current_stream_wait(self, _):
        for tensor, values in self.hidden:
            tensor.copy_(values)


def _parts(x):
    return x if isinstance(x, tuple) else (x,)


def _whole(parts):
    return tuple(parts) if len(parts) > 1 else parts[0]


def _garbage(like, *shape):
    return like.new_full(shape, torch.nan if like.is_floating_point() else 0)


class _Group:
    def join(self, call):
        self.built, self.group, self.destroyed = call, call.group, False
        self.rank, self.size = call.group.rank(), call.group.size()
        sys.modules["deep_ep"].built.append(self)

    def leave(self):
        assert self.built.explicitly_destroy
        distributed.barrier(self.group)
        self.destroyed = True

    def everyones(self, *tensors):
        """Each tensor of every rank, concatenated; and where this rank's rows are in that."""
        assert not self.destroyed
        packed = [(one.dtype, one.contiguous().view(torch.uint8).numpy()) for one in tensors]
        everyone = [None] * self.size
        distributed.all_gather_object(everyone, packed, self.group)
        joined = [
            torch.cat([torch.from_numpy(data) for _, data in column]).view(column[0][0])
            for column in zip(*everyone, strict=True)
        ]
        start = sum(len(theirs[0][1]) for theirs in everyone[: self.rank])
        return joined, slice(start, start + len(tensors[0]))

    def send(self, x, ids, weights, experts, *, distinct):
        """Every rank's tokens, with ids local to this rank or -1."""
        parts = _parts(x)
        assert parts[0].dtype == (torch.float8_e4m3fn if parts[1:] else torch.bfloat16)
        assert parts[0].shape[1] * parts[0].itemsize % 512 == 0
        assert (ids.dtype, weights.dtype) == (torch.int64, torch.float32)
        assert all(one.is_contiguous() for one in (*parts, ids, weights))
        assert experts % self.size == 0 and ((ids >= -1) & (ids < experts)).all()
        for row in ids if distinct else ():
            assert len(row[row >= 0].unique()) == (row >= 0).sum()
        (*parts, ids, weights), mine = self.everyones(*parts, ids, weights)
        slots = experts // self.size
        ids = torch.where(ids // slots == self.rank, ids % slots, -1)
        return parts, ids, weights, SimpleNamespace(mine=mine, everyone=len(ids), slots=slots)

    def add(self, rows, tokens, handle):
        """Each token's unweighted sum of `rows`, over all ranks."""
        assert rows.dtype == torch.bfloat16 and rows.shape[1] % 256 == 0
        total = torch.zeros(handle.everyone, rows.shape[1]).index_add_(0, tokens, rows.float())
        distributed.all_reduce(total, group=self.group)
        return total[handle.mine].bfloat16()


class Buffer(_Group):
    @real
    def __init__(self, call):
        assert call.num_rdma_bytes if call.low_latency_mode else call.num_nvl_bytes
        self.join(call)
        self.unfinished = False

    @real
    def destroy(self, _):
        self.leave()

    @staticmethod
    @real
    def get_dispatch_config(_):
        return SimpleNamespace(
            get_nvl_buffer_size_hint=lambda row, ranks: row * ranks,
            get_rdma_buffer_size_hint=lambda row, ranks: 0,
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
        for scale in _parts(call.x)[1:]:
            assert (scale.dtype, scale.shape[1] * 128) == (torch.float32, call.x[0].shape[1])
        experts = len(call.num_tokens_per_expert)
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
        total = self.add(call.x, call.handle.tokens, call.handle)
        return total, None, EventOverlap(*(total,) * call.async_finish)

    def hook(self, call, *results):
        assert self.built.low_latency_mode and call.return_recv_hook and not call.async_finish
        assert not self.unfinished, "a call began before the last one's hook ran"
        event, self.unfinished = EventOverlap(*results), True

        def receive():
            assert self.unfinished
            self.unfinished = False
            event.current_stream_wait()

        return receive

    @real
    def low_latency_dispatch(self, call):
        x, ids, capacity = call.x, call.topk_idx, call.num_max_dispatch_tokens_per_rank * self.size
        assert x.shape[1] in (2048, 2560, 3072, 4096, 5120, 6144, 7168, 8192) and ids.shape[1] <= 11
        assert len(x) <= call.num_max_dispatch_tokens_per_rank and capacity % 4 == 0
        assert self.built.num_qps_per_rank == call.num_experts // self.size
        [x], ids, _, handle = self.send(x, ids, ids.float(), call.num_experts, distinct=True)
        parts, self.last_dispatch = [x], call
        if call.use_fp8:
            format = moekit.Format("fp8-group128", scale_type="ue8m0" if call.round_scale else None)
            rows = moekit.quantize_rows(x, format)
            parts = [
                rows.data,
                pack_ue8m0(encode_ue8m0(rows.scale)) if call.use_ue8m0 else rows.scale,
            ]
        elif call.use_nvfp4:
            rows = moekit.quantize_rows(x, "nvfp4", scale=1 / call.x_global_scale)
            parts = [rows.data, rows.scale.view(torch.uint8)]
        handle.routes = [(ids == slot).nonzero().flip(0) for slot in range(handle.slots)]
        slabs = [_garbage(part, handle.slots, capacity, part.shape[1]) for part in parts]
        for slot, routes in enumerate(handle.routes):
            for slab, part in zip(slabs, parts, strict=True):
                slab[slot, : len(routes)] = part[routes[:, 0]]
        if call.use_fp8:
            slabs[1] = slabs[1].mT.contiguous().mT
        elif call.use_nvfp4:
            tiles = swizzle(slabs[1]).view(handle.slots, capacity // 128, -1, 32, 4, 4)
            slabs = [slabs[0].mT, tiles.permute(3, 4, 1, 5, 2, 0)]
        counts = torch.tensor([len(routes) for routes in handle.routes], dtype=torch.int32)
        return _whole(slabs), counts, handle, EventOverlap(), self.hook(call, *slabs, counts)

    @real
    def low_latency_combine(self, call):
        handle = call.handle
        assert call.x.dtype == torch.bfloat16 and call.x.is_contiguous()
        [weights], _ = self.everyones(call.topk_weights)
        total = torch.zeros(handle.everyone, call.x.shape[2])
        for slab, routes in zip(call.x, handle.routes, strict=True):
            total[routes[:, 0]] += slab[: len(routes)] * weights[routes[:, 0], routes[:, 1], None]
        distributed.all_reduce(total, group=self.group)
        total = total[handle.mine].bfloat16()
        return total, EventOverlap(), self.hook(call, total)


class ElasticBuffer(_Group):
    @real
    def __init__(self, call):
        self.join(call)

    @real
    def destroy(self, _):
        self.leave()

    @real
    def dispatch(self, call):
        built, rows = self.built, _parts(call.x)[0]
        assert call.do_cpu_sync is False and call.expert_alignment == 1
        assert len(rows) <= call.num_max_tokens_per_rank == built.num_max_tokens_per_rank
        assert (rows.shape[1], call.topk_idx.shape[1]) == (built.hidden, built.num_topk)
        assert isinstance(call.x, tuple) == built.use_fp8_dispatch
        assert all(scale.itemsize == 4 for scale in _parts(call.x)[1:])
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
        results = [torch.cat([one, _garbage(one, unused, *one.shape[1:])]) for one in results]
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
        total = self.add(call.x[: len(tokens)], tokens, call.handle)
        return total, None, EventOverlap(*(total,) * call.async_with_compute_stream)


# What stands in for DeepEP's kernels.
CALLS = [
    *((Buffer, name) for name in ("low_latency_dispatch", "low_latency_combine")),
    *((ElasticBuffer, name) for name in ("dispatch", "combine")),
]
