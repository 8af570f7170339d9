"""Holding a call to its wheel's signature, and moving rows between ranks."""

import ast
import inspect
import json
from types import SimpleNamespace

import torch
from torch import distributed

from tests.parallel.doubles.signatures import RECORD

SIGNATURES = json.loads(RECORD.read_text())
built = []
watchers = []  # each is given the name of every method that a buffer is called by


def value_of(default):
    """A default that names something of the library's stays as its text."""
    try:
        return ast.literal_eval(default)
    except ValueError:
        return default


def signature(library, name, without=()):
    parameters, kind = [], inspect.Parameter.POSITIONAL_OR_KEYWORD
    for entry in SIGNATURES[library]["signatures"][name].split():
        name, _, default = entry.partition("=")
        default = value_of(default) if default else inspect.Parameter.empty
        if name == "*":
            kind = inspect.Parameter.KEYWORD_ONLY
        elif name not in without:
            parameters.append(inspect.Parameter(name, kind, default=default))
    return inspect.Signature(parameters)


def real(method, *, without=()):
    """Bind calls to the wheel's signature. The method gets the arguments as one namespace."""
    wanted = signature(method.__module__.rpartition(".")[2], method.__qualname__, without)

    def bound(*arguments, **keywords):
        given = wanted.bind(*arguments, **keywords)
        given.apply_defaults()
        values = dict.fromkeys(without) | given.arguments
        if (owner := values.pop("self", None)) is None:
            return method(SimpleNamespace(**values))
        for watch in watchers:
            watch(method.__name__)
        return method(owner, SimpleNamespace(**values))

    bound.__signature__, bound.method = wanted, method
    return bound


def garbage(like, *shape):
    return like.new_full(shape, torch.nan if like.is_floating_point() else 0)


def parts_of(x):
    return x if isinstance(x, tuple) else (x,)


class Hidden:
    """Results that hold garbage until they are waited for."""

    def __init__(self, *tensors):
        self.hidden = [(tensor, tensor.clone()) for tensor in tensors]
        for tensor in tensors:
            tensor.copy_(garbage(tensor, *tensor.shape))

    def reveal(self):
        for tensor, values in self.hidden:
            tensor.copy_(values)


class Member:
    """One rank's end of a buffer."""

    def join(self, call, group):
        self.built, self.group, self.destroyed, self.unfinished = call, group, False, False
        self.rank, self.size = group.rank(), group.size()
        built.append(self)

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
        parts = parts_of(x)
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

    def add(self, rows, tokens, everyone):
        """Every token's sum of `rows`, over all ranks."""
        total = torch.zeros(everyone, rows.shape[1]).index_add_(0, tokens, rows.float())
        distributed.all_reduce(total, group=self.group)
        return total

    def send_to_slabs(self, call, encode):
        """Each of `encode(rows)` as slabs, their counts and the handle."""
        x, ids, capacity = call.x, call.topk_idx, call.num_max_dispatch_tokens_per_rank * self.size
        assert x.shape[1] in (2048, 2560, 3072, 4096, 5120, 6144, 7168, 8192)
        assert len(x) <= call.num_max_dispatch_tokens_per_rank and capacity % 4 == 0
        [x], ids, _, handle = self.send(x, ids, ids.float(), call.num_experts, distinct=True)
        parts = encode(x)
        handle.routes = [(ids == slot).nonzero().flip(0) for slot in range(handle.slots)]
        handle.shape = (handle.slots, capacity, x.shape[1])
        slabs = [garbage(part, handle.slots, capacity, part.shape[1]) for part in parts]
        for slot, routes in enumerate(handle.routes):
            for slab, part in zip(slabs, parts, strict=True):
                slab[slot, : len(routes)] = part[routes[:, 0]]
        return slabs, torch.tensor([len(routes) for routes in handle.routes]).int(), handle

    def sum_slabs(self, call):
        handle = call.handle
        assert (call.x.dtype, call.x.shape) == (torch.bfloat16, handle.shape)
        assert call.x.is_contiguous() and call.topk_weights.dtype == torch.float32
        [weights], _ = self.everyones(call.topk_weights)
        rows = [slab[: len(routes)] for slab, routes in zip(call.x, handle.routes, strict=True)]
        tokens, places = torch.cat(handle.routes).T
        weighted = torch.cat(rows) * weights[tokens, places, None]
        return self.add(weighted, tokens, handle.everyone)[handle.mine].bfloat16()

    def hook(self, call, *results):
        assert call.return_recv_hook and not call.async_finish
        assert not self.unfinished, "a call began before the last one's hook ran"
        hidden, self.unfinished = Hidden(*results), True

        def receive():
            assert self.unfinished
            self.unfinished = False
            hidden.reveal()

        return receive
