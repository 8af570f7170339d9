"""The router's projection and the shared expert, fused around the experts for a few tokens."""

import pytest
import torch
from torch.nn import functional

from moekit import Activation, MoE, Router
from moekit.activation import activate
from moekit.formats.weights import select_experts
from moekit.kernels import elementwise
from moekit.kernels.gemm.dense import DenseLaunches
from moekit.kernels.launcher import Launcher
from moekit.kernels.operands import as_matrix
from moekit.linear import Fp32Logits, Linear
from moekit.measuring.workloads import SHAPES, Workload, random_blocks, random_layer
from moekit.quantized_linear import QuantizedLinear
from moekit.shared import SharedExpert, declare_shared_expert
from tests.support import (
    TOLERANCE,
    WEIGHT_FORMATS,
    build,
    random_rows,
    random_weight,
    random_weights,
    relative_error,
    routing_of,
)

EXPERTS, HIDDEN, SHARED = 6, 80, 37


@pytest.fixture
def fused(monkeypatch):
    """Gives what the last call fused: "logits" and "shared"."""
    parts, before = set(), DenseLaunches.before

    def noted(launches, x):
        found = before(launches, x)
        parts.clear()
        names = zip(("logits", "shared"), found, strict=True)
        parts.update(name for name, one in names if one is not None)
        return found

    monkeypatch.setattr(DenseLaunches, "before", noted)
    return parts


def linear(rows, columns, dtype, bias=False):
    weight = (torch.randn(columns, rows) * columns**-0.5).to(dtype).T  # not contiguous
    return Linear("test", weight, torch.randn(rows).to(dtype) / 2 if bias else None)


def layers(device, dtype=torch.bfloat16, *, gated=True, bias=False, **changes):
    """The same modules around the Triton backend and around the reference."""
    gate, up = (linear(SHARED, HIDDEN, dtype, bias) for _ in range(2))
    rule = Activation("swiglu-oai" if gated else "relu2")
    modules = {
        "to_logits": linear(EXPERTS, HIDDEN, dtype, bias),
        "shared": SharedExpert(
            gate if gated else None, up, linear(HIDDEN, SHARED, dtype, bias), rule
        ),
        "shared_gate": linear(1, HIDDEN, dtype) if gated else None,
    } | changes
    weights = random_weights(EXPERTS, HIDDEN, 32, dtype=dtype)
    return [
        MoE(Router(EXPERTS, 2), build(backend, weights), **modules).to(device)
        for backend in ("triton", "reference")
    ]


def assert_same(layer, reference, device, tokens=3, dtype=torch.bfloat16):
    x = random_rows(tokens, HIDDEN, dtype=dtype, device=device)
    (found, routing), (expected, exact) = (
        one(x, return_routing=True) for one in (layer, reference)
    )
    assert torch.equal(routing.ids, exact.ids)
    assert relative_error(routing.weights, exact.weights) < TOLERANCE[dtype]
    assert relative_error(found.detach(), expected.detach()) < TOLERANCE[dtype]
    return x, routing, found


@pytest.mark.parametrize(
    ("dtype", "tokens", "arguments"),
    [
        (torch.bfloat16, 1, {}),
        (torch.float16, 4, {"gated": False, "bias": True}),
        (torch.float32, 2, {"bias": True}),
    ],
)
def test_a_fused_block_matches_its_modules(dtype, tokens, arguments, device, fused):
    layer, reference = layers(device, dtype, **arguments)
    x, routing, found = assert_same(layer, reference, device, tokens, dtype)
    assert torch.equal(layer(x, routing=routing), found)
    assert relative_error(layer(x), found) < TOLERANCE[dtype]
    assert fused == {"logits", "shared"}


def test_an_fp32_router_tells_apart_logits_that_bf16_would_tie(device, fused):
    weight = torch.zeros(EXPERTS, HIDDEN)
    weight[:, 0] = 1 + torch.arange(EXPERTS) / 4096
    x = torch.ones(1, HIDDEN, dtype=torch.bfloat16, device=device)
    for to_logits, ids in ((Fp32Logits(weight), [5, 4]), (weight.bfloat16(), [0, 1])):
        layer, _ = layers(device, to_logits=to_logits, shared=None, shared_gate=None)
        assert layer(x, return_routing=True)[1].ids.tolist() == [ids]
        assert fused == {"logits"}


@pytest.mark.parametrize(
    ("child", "left"),
    [
        ("to_logits", {"shared"}),
        ("shared", {"logits"}),
        ("shared.down_proj", {"logits"}),
        ("shared_gate", {"logits"}),
    ],
)
def test_a_hooked_module_is_called_and_the_others_stay_fused(child, left, device, fused):
    layer, reference = layers(device)
    layer.get_submodule(child).register_forward_hook(lambda module, inputs, output: -2 * output)
    assert_same(layer, reference, device, 1)
    assert fused == left


def test_new_values_and_new_tensors_are_used(device):
    layer, reference = layers(device)
    assert_same(layer, reference, device, 1)
    layer.update_weights({"to_logits.weight": -layer.to_logits.weight})
    layer.shared.up_proj = linear(SHARED, HIDDEN, torch.bfloat16).to(device)
    assert_same(layer, reference, device, 1)


class HostMlp(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_proj, self.up_proj = (torch.nn.Linear(HIDDEN, SHARED) for _ in range(2))
        self.down_proj, self.act_fn = torch.nn.Linear(SHARED, HIDDEN), torch.nn.SiLU()
        self.factor = 1

    def forward(self, x):
        return self.factor * self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


@pytest.mark.parametrize("change", [{"act_fn": torch.nn.Tanh()}, {"factor": 9}], ids=str)
def test_a_hosts_shared_expert_is_fused_until_it_changes_or_trains(change, device, fused):
    shared = HostMlp().bfloat16()
    declare_shared_expert(shared, Activation("silu"))
    layer, reference = layers(device, shared=shared)
    assert_same(layer, reference, device, 1)
    assert fused == {"logits"}
    with torch.no_grad():
        assert_same(layer, reference, device, 1)
        assert fused == {"logits", "shared"}
        for name, value in change.items():
            setattr(shared, name, value)
        assert_same(layer, reference, device, 1)
        assert fused == {"logits"}


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 4])
def test_chained_blocks_replay_with_the_bits_of_calls_made_one_at_a_time(tokens):
    """A graph leaves no gap between launches, so a value that was read early would be stale."""
    workload, device = Workload.named(SHAPES["qwen3.5-35b"], "fp8-block"), torch.device("cuda")
    blocks = random_blocks(workload, random_layer(workload, device), 6)
    x = random_rows(tokens, workload.shape.hidden, device=device)

    def chain(between):
        outputs = [x]
        for block in blocks:
            outputs.append(block(outputs[-1] if len(outputs) % 3 else x))
            between()
        return torch.stack(outputs)

    chain(torch.cuda.synchronize)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = chain(lambda: None)
    for _ in range(30):
        x.normal_()
        graph.replay()
        assert torch.equal(replayed, chain(torch.cuda.synchronize))


@pytest.mark.parametrize("format", WEIGHT_FORMATS, ids=str)
def test_a_quantized_shared_expert_is_fused_and_dequantized(format, device, fused):
    def quantized(rows, columns):
        weight = random_weight(1, rows, columns, format, device=device)
        return QuantizedLinear("test", select_experts(weight, 0), None)

    gate, up, down = quantized(SHARED, HIDDEN), quantized(SHARED, HIDDEN), quantized(HIDDEN, SHARED)
    layer, _ = layers(
        device, shared=SharedExpert(gate, up, down, Activation("silu")), shared_gate=None
    )
    x, nowhere = random_rows(1, HIDDEN, device=device), routing_of([[-1]], device=device)
    gate, up, down = (one.matrix() for one in (gate, up, down))
    hidden = functional.silu(x.float() @ gate.dequantize().T) * (x.float() @ up.dequantize().T)
    assert relative_error(layer(x, routing=nowhere), hidden @ down.dequantize().T) < 1e-2
    assert fused == {"shared"}
    found = elementwise.dequantize(Launcher(), as_matrix(select_experts(up, None)), torch.float32)
    assert relative_error(found, up.dequantize()) < 1e-6


@pytest.mark.parametrize("rule", ["swiglu-oai", "relu2"])
def test_the_activation_between_two_gemms_follows_its_specification(rule, device):
    gate, up = 4 * torch.randn(2, 31, 37, device=device)
    gate, up = None if rule == "relu2" else gate.clone(), up.clone()
    found = elementwise.activate(Launcher(), Activation(rule), gate, up)
    assert relative_error(found, activate(Activation(rule), gate, up)) < 1e-5
