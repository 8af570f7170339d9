"""What a backend must do with a layer. A check raises, or returns why it does not apply."""

import torch

from moekit.backends.conformance.trial import EXPERTS, TOP_K, Trial
from moekit.backends.reference import ReferenceBackend
from moekit.errors import MoEError
from moekit.formats.tensors import quantize_rows
from moekit.routing import Routing, Rule, Scores, slab_routing

# Backends tend to have a path for each: one token, a few, and more than a tile for every expert.
_SIZES = _ONE, _FEW, _MANY = 1, 7, 200


def every_size(trial: Trial) -> None:
    for tokens in _SIZES:
        trial.compare(trial.rows(tokens), trial.routing(tokens))


def one_size(trial: Trial) -> None:
    trial.compare(trial.rows(_FEW), trial.routing(_FEW))


def past_the_clamps(trial: Trial) -> None:
    """With rows that FP8 holds exactly, since a steep gate would magnify their rounding."""
    for size in (1, 8):
        trial.compare(size * trial.rows(_FEW).sign(), trial.routing(_FEW))


def holes(trial: Trial) -> None:
    """A hole's weight, and the row of a token that has only holes, may hold anything."""
    outside = torch.tensor([-1, trial.layer.global_experts, 1 << 30], device=trial.device).int()
    for tokens in (_FEW, _MANY):
        x, routing = trial.rows(tokens), trial.routing(tokens)
        hole = trial.normal(tokens, TOP_K) > 0.5
        hole[1], x[1] = True, torch.nan
        ids = torch.where(hole, outside, routing.ids)
        routing = Routing(ids, routing.weights.masked_fill(hole, torch.nan))
        trial.compare(x, routing)
        trial.compare(x, routing, "routes")
        trial.compare(x, Routing(torch.full_like(ids, -1), routing.weights))


def one_expert(trial: Trial) -> None:
    """The worst load, in which every token also repeats its id."""
    for tokens in (_FEW, _MANY):
        routing = trial.routing(tokens)
        routing.ids.fill_(EXPERTS - 1)
        trial.compare(trial.rows(tokens), routing)


def wide_ids_and_strided_inputs(trial: Trial) -> None:
    routing = trial.routing(_FEW)
    parts = (trial.rows(_FEW), routing.ids.long(), routing.weights.to(trial.dtype))
    x, ids, weights = (part.T.contiguous().T for part in parts)
    trial.compare(x, Routing(ids, weights))


def grouped_rows(trial: Trial) -> None:
    """Slabs with NaN past each count, and then the same rows packed with no gaps."""
    counts = torch.tensor([5, 0, 8, 3], dtype=torch.int32, device=trial.device)
    filled = (torch.arange(8, device=trial.device) < counts[:, None]).flatten()
    ids = torch.arange(EXPERTS, device=trial.device).int().repeat_interleave(8)
    x = trial.rows(len(ids)).masked_fill(~filled[:, None], torch.nan)
    trial.compare(x, slab_routing(counts, 8, 16))
    weights = torch.ones(16, 1, device=trial.device)
    trial.compare(x[filled], Routing(ids[filled, None], weights, counts=counts, expected_rows=16))


def from_logits(trial: Trial) -> None:
    rule = Rule(EXPERTS, TOP_K, "sigmoid", True, 2.5, None, "top2")
    for tokens in (_ONE, _FEW):
        scores = Scores(rule, trial.normal(tokens, EXPERTS), trial.normal(EXPERTS), None)
        trial.compare(trial.rows(tokens), scores, "route_and_run")


def zero_rows(trial: Trial) -> None:
    """A scale that is found from the values must not divide by zero."""
    x = trial.rows(_MANY)
    x[::2] = 0
    trial.compare(x, trial.routing(_MANY))


def quantized_rows(trial: Trial, format: str) -> str | None:
    """A backend learns the rows' format only when it is called, so it may refuse them then."""
    x, routing = quantize_rows(trial.rows(_FEW), format), trial.routing(_FEW)
    try:
        trial.backend.run(x, routing)
    except MoEError as refusal:
        return str(refusal)
    trial.compare(x, routing)
    return None


def repeats(trial: Trial) -> None:
    """A call changes neither its inputs nor an earlier call's output, and repeats bit for bit."""
    x, routing = trial.rows(_MANY), trial.routing(_MANY)
    first = trial.compare(x.clone(), Routing(routing.ids.clone(), routing.weights.clone()))
    watched = {"x": x, "ids": routing.ids, "weights": routing.weights, "an earlier output": first}
    before = {name: tensor.clone() for name, tensor in watched.items()}
    again = [trial.backend.run(x, routing).clone() for _ in range(3)]
    trial.backend.run(-x, routing)
    for name, tensor in watched.items():
        if not torch.equal(tensor, before[name]):
            raise MoEError(f"a call changed {name}")
    if not all(torch.equal(output, first) for output in again):
        raise MoEError("the same call gave different bits")


def rewritten_weights(trial: Trial) -> None:
    x, routing = trial.rows(_FEW), trial.routing(_FEW)
    trial.compare(x, routing)
    trial.roll_experts()
    trial.compare(x, routing)


def batch_invariance(trial: Trial) -> None:
    x, routing = trial.rows(_MANY), trial.routing(_MANY)
    x[1] *= 30
    outputs = [
        trial.compare(x[:tokens], Routing(routing.ids[:tokens], routing.weights[:tokens]))[0]
        for tokens in _SIZES
    ]
    if not all(torch.equal(output, outputs[0]) for output in outputs):
        raise MoEError("a token's output changed with its batch")


def graph_replay(trial: Trial) -> str | None:
    if trial.device.type != "cuda":
        return "CUDA graphs need a CUDA device"
    if isinstance(trial.backend, ReferenceBackend):
        return "the reference reads the ids on the host"
    for tokens in _SIZES:
        x, routing, other = trial.rows(tokens), trial.routing(tokens), trial.routing(tokens)
        trial.backend.run(x, routing)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(trial.device), torch.cuda.graph(graph):
            output = trial.backend.run(x, routing)
        x.copy_(trial.rows(tokens))
        routing.ids.copy_(other.ids)
        graph.replay()
        if not torch.equal(output, trial.compare(x, routing)):
            raise MoEError(f"a replay for {tokens} tokens differs from an eager call")
    return None


def workspace(trial: Trial) -> str | None:
    if trial.device.type != "cuda":
        return "only CUDA's allocator records its peak"
    x, routing = trial.rows(_MANY), trial.routing(_MANY)
    for ids in (routing.ids, torch.zeros_like(routing.ids)):
        trial.backend.run(x, Routing(ids, routing.weights))  # libraries allocate at a first call
        torch.cuda.reset_peak_memory_stats(trial.device)
        held = torch.cuda.memory_allocated(trial.device)
        output = trial.backend.run(x, Routing(ids, routing.weights)).nbytes
        used = torch.cuda.max_memory_allocated(trial.device) - held - output
        if used > (bound := trial.backend.workspace_bytes(_MANY, TOP_K)):
            raise MoEError(f"a call took {used} bytes; workspace_bytes promised {bound}")
    return None
