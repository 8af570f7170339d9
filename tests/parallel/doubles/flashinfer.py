"""FlashInfer's `NVLinkOneSidedAlltoAll`."""

import inspect
import sys
from types import ModuleType

import torch

from tests.parallel.doubles.common import Member, garbage, real, signature

MODULE = "flashinfer.moe_ep"
_WORKSPACES = {}


class BootstrapConfig:
    @real
    def __init__(self, call):
        vars(self).update(vars(call))


class MoEEpCommParams:
    @real
    def __init__(self, call):
        assert call.top_k <= call.num_experts and call.invalid_expert_id == -1
        vars(self).update(vars(call))


class NVLinkOneSidedConfig:
    @real
    def __init__(self, call):
        assert call.sync_protocol in ("auto", "fence", "sentinel")
        vars(self).update(vars(call))


class MoEEpDispatchResult:
    @real
    def __init__(self, call):
        vars(self).update(vars(call))


class NVLinkOneSidedAlltoAll(Member):
    has_nvlink = True

    @classmethod
    @real
    def is_platform_supported(call):
        return call.cls.has_nvlink

    @real
    def __init__(self, call):
        self.join(call, call.bootstrap.process_group)
        params, config = call.params, call.config
        self.params = params
        assert (call.bootstrap.rank, call.bootstrap.world_size) == (self.rank, self.size)
        assert params.top_k in (1, 2, 3, 4, 6, 8, 10, 12, 14, 16, 18, 22)
        assert type(config.timeout_sec) is int and 0 < config.timeout_sec <= 86400
        assert params.dispatch_format is None and config.extra_payload_bytes_per_token >= 0
        self.row_bytes = 2 * params.hidden_size + config.extra_payload_bytes_per_token
        self.use_comm_backend(config.comm_backend)
        key = (self.rank, self.size, params.max_tokens_per_rank, params.top_k, self.row_bytes)
        self.key, self.workspace = key, _WORKSPACES.setdefault(key, {"round": None})

    def use_comm_backend(self, backend):
        for name in ("Get_rank", "Get_size", "allgather", "bcast", "barrier", "Split"):
            found = inspect.signature(getattr(type(backend), name)).parameters
            assert list(found) == list(signature("flashinfer", f"CommBackend.{name}").parameters)
        comm = backend.Split(0, self.rank)
        assert (comm.Get_rank(), comm.Get_size()) == (self.rank, self.size)
        assert comm.allgather(self.rank) == tuple(range(self.size))
        assert comm.bcast(self.rank, root=self.size - 1) == self.size - 1
        comm.barrier()

    @real
    def dispatch(self, call):
        params, rows, ids, weights = (
            self.params,
            call.hidden_states,
            call.topk_ids,
            call.topk_weights,
        )
        assert self.workspace["round"] is None, "the workspace has a dispatch awaiting its combine"
        each = call.runtime_max_tokens_per_rank or params.max_tokens_per_rank
        assert len(rows) <= each <= params.max_tokens_per_rank
        assert rows.shape[1] * rows.itemsize <= self.row_bytes
        assert rows.dtype == params.dtype or self.built.config.sync_protocol == "fence"
        assert ids.shape == weights.shape == (len(rows), params.top_k)
        assert all(one.is_contiguous() and not one.data_ptr() % 16 for one in (rows, ids, weights))
        senders = torch.full((len(rows), 1), self.rank)
        (*sent, senders), mine = self.everyones(rows, ids.int(), weights, senders)
        is_here = (sent[1] // (params.num_experts // self.size) == self.rank).any(1)
        # Which row of its sender's section a token lands in is not defined.
        tokens = is_here.nonzero()[:, 0]
        places = (senders[tokens, 0] + 1) * each - 1
        places -= torch.arange(len(tokens)) - torch.searchsorted(places, places)
        received = [garbage(one, self.size * each, one.shape[1]) for one in sent]
        received[1].fill_(params.invalid_expert_id)
        for target, source in zip(received, sent, strict=True):
            target[places] = source[tokens]
        self.workspace["round"] = (received, tokens, places, len(senders), mine)
        return MoEEpDispatchResult(
            hidden_states=received[0],
            topk_ids=received[1],
            topk_weights=received[2],
            tokens_per_rank=each,
        )

    @real
    def combine(self, call):
        received, tokens, places, everyone, mine = self.workspace["round"]
        outputs, params = call.expert_output, self.params
        assert outputs.shape == (len(received[0]), params.hidden_size) and outputs.is_contiguous()
        assert outputs.dtype == params.dtype
        total = self.add(outputs[places], tokens, everyone)[mine].to(outputs.dtype)
        for view in received:  # of the workspace, and valid only until now
            view.copy_(garbage(view, *view.shape))
        self.workspace["round"] = None
        return total

    @real
    def destroy(self, _):
        del _WORKSPACES[self.key]
        self.destroyed = True


def install():
    module = sys.modules[MODULE] = ModuleType(MODULE)
    for kind in (BootstrapConfig, MoEEpCommParams, NVLinkOneSidedConfig, NVLinkOneSidedAlltoAll):
        setattr(module, kind.__name__, kind)
