"""The FlashInfer backend, on a CPU double of its kernels."""

import dataclasses
import sys
import weakref
from pathlib import Path

import pytest
import torch

from benchmarks import flashinfer_kernels
from moekit import Activation, MoE, MoEError, Router, Routing, explain, quantize, quantize_rows
from moekit.backends import check_backend
from moekit.backends.flashinfer import FlashInferBackend, backend
from moekit.backends.tolerances import QUANTIZED
from moekit.experts import description_of
from moekit.routing import slab_routing
from tests.backends.doubles import flashinfer as double
from tests.backends.flashinfer_layers import KINDS, STATIC, Kind, pretend, register
from tests.support import build, random_routing, random_rows, random_weights, relative_error

# After a failed first use, another backend would run.
pytestmark = pytest.mark.filterwarnings("error:the flashinfer backend")
NVFP4, BLOCK, BF16 = Kind(100, "nvfp4"), Kind(100, "fp8-block"), Kind(90, None)
COLONELS = Kind(90, "fp8-block")


@pytest.fixture
def layers(monkeypatch):
    """Makes the same experts on the double and on the reference."""
    double.install(monkeypatch)

    def layers(kind, *sizes, **changes):
        pretend(monkeypatch, kind.architecture)
        weights = kind.weights(*sizes)
        both = [kind.build(name, weights, **changes) for name in ("flashinfer", "reference")]
        double.calls.clear()
        return both

    return layers


@pytest.mark.parametrize("architecture", [90, 100])
def test_it_conforms(layers, monkeypatch, architecture):
    pretend(monkeypatch, architecture)
    outcomes = check_backend(FlashInferBackend)
    passed = {name for name, outcome in outcomes.items() if outcome == "passed"}
    assert passed >= {name for name in outcomes if name.startswith("routing/")}
    assert passed >= {"format/fp8-block", "activation/relu2-no-gate", "layer/expert-map"}
    assert passed >= {"layer/rewritten-weights", "layer/halves"}
    own = {"format/bfloat16"} if architecture == 90 else {"format/fp8-tensor", "format/nvfp4"}
    assert passed >= own


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_each_kernel_takes_padded_sizes_holes_and_repeats(layers, kind):
    """Nemotron-3-Nano's 1856 channels. Like its 2688, the hidden size is no multiple of 256."""
    experts, reference = layers(kind, 3, 80 if kind.gated else 384, 1856)
    x, routing = random_rows(9, experts.hidden_size), random_routing(9, 3, 3, holes=0.2)
    routing.ids[0], routing.weights[0] = 1, torch.tensor([0.2, 0.5, 1])
    assert relative_error(experts(x, routing), reference(x, routing)) < kind.tolerance
    assert relative_error(experts.routes(x, routing), reference.routes(x, routing)) < kind.tolerance
    on_hopper = "colonels" if kind.format else "cute-dsl"
    assert double.calls == [kind.format if kind.architecture == 100 else on_hopper] * 2


@pytest.mark.parametrize(("size", "width"), [(128, 128), (768, 256), (1024, 512)])
def test_colonels_gets_slices_of_at_most_two_tiles(layers, size, width):
    """The double refuses a call in which three additions would meet."""
    experts, reference = layers(COLONELS, 2, 256, size)
    assert f"slices of {width} channels" in explain(experts)
    for tokens in (1, 20, 300):
        x, routing = random_rows(tokens, 256), random_routing(tokens, 2, 2)
        assert relative_error(experts(x, routing), reference(x, routing)) < COLONELS.tolerance


def test_colonels_is_within_its_bounds_at_the_widest_hidden_sizes(layers):
    x, routing = random_rows(40, 7168), random_routing(40, 2, 2)
    experts, reference = layers(COLONELS, 2, 4096, 128)
    found, expected = (one(x[:, :4096], routing) for one in (experts, reference))
    assert relative_error(found, expected) < COLONELS.tolerance
    experts, reference = layers(COLONELS, 2, 7168, 128, input_format="auto")
    assert relative_error(experts(x, routing), reference(x, routing)) < QUANTIZED["e4m3"]
    experts, _ = layers(COLONELS, 2, 7168, 128)
    with pytest.raises(
        MoEError, match="past a hidden size of 4096 it needs an input_format of auto"
    ):
        experts(x, routing)


def test_it_declines_more_slices_than_the_sort_takes(layers):
    weights = COLONELS.weights(2, 256, 128)
    layer = description_of(COLONELS.build("reference", weights))
    layers(COLONELS)
    for experts, reason in ((682, None), (683, "takes at most 682 experts of this size")):
        up = quantize(torch.empty(experts, 384, 256, device="meta"), "fp8-block")
        outline = dataclasses.replace(layer, gate=up, up=up, owns_weights=True)
        found = FlashInferBackend.declines(outline, torch.device("cpu"))
        assert found is None if reason is None else reason in found


def test_a_layer_with_deepseeks_routing(layers):
    kind = Kind(100, "fp8-tensor", gated=False)
    bias, projection, x = torch.randn(8), torch.randn(8, 128).bfloat16() / 8, random_rows(12)
    router = Router(8, 3, scoring="sigmoid", scale=2.5, groups=(4, 2), selection_bias=bias)
    found, expected = (MoE(router, one, to_logits=projection)(x) for one in layers(kind, 8))
    assert relative_error(found, expected) < kind.tolerance
    assert double.calls == ["fp8-tensor"]


def test_more_routes_than_experts_or_than_the_sort_takes(layers):
    experts, reference = layers(BLOCK, 4)
    for top_k in (4, 33):
        x, routing = random_rows(3), Routing(torch.randint(4, (3, top_k)), torch.rand(3, top_k))
        assert relative_error(experts(x, routing), reference(x, routing)) < BLOCK.tolerance


def test_a_large_batch_runs_in_chunks(layers, monkeypatch):
    experts, reference = layers(BF16)
    monkeypatch.setattr(backend, "MOST_TOKENS", 4)
    x, routing = random_rows(9), random_routing(9, 4, 2)
    assert relative_error(experts(x, routing), reference(x, routing)) < BF16.tolerance
    assert relative_error(experts.routes(x, routing), reference.routes(x, routing)) < BF16.tolerance
    assert len(double.calls) == 3 + 5


@pytest.mark.parametrize("gated", [True, False])
def test_slabs_take_the_masked_kernel(layers, gated):
    experts, reference = layers(Kind(100, "nvfp4", gated), 3, 384, 80 if gated else 1856)
    # The last slab is that of a slot which this rank does not fill.
    slabs = slab_routing(torch.tensor([130, 0, 7, 0]), 132, 50)
    holes = slabs.ids < 0
    weights = torch.rand(holes.shape).masked_fill(holes, torch.nan)
    routing = Routing(slabs.ids, weights, counts=slabs.counts[:3], capacity=132)
    x = random_rows(len(holes), 384).masked_fill(holes, torch.nan)
    for rows in (x, quantize_rows(x, "nvfp4", scale=3 * STATIC["nvfp4"]["input_scale"])):
        found = experts(rows, routing)
        assert relative_error(found, reference(rows, routing)) < NVFP4.tolerance
        assert not found[holes[:, 0]].any()
    assert double.calls == ["masked"] * 4


def test_slabs_under_an_expert_map_take_the_fused_kernel(layers):
    experts, reference = layers(NVFP4, 2, expert_map=torch.tensor([1, 0]))
    x, routing = random_rows(8), slab_routing(torch.tensor([3, 4]), 4, 7)
    assert relative_error(experts(x, routing), reference(x, routing)) < NVFP4.tolerance
    assert double.calls == ["nvfp4"]


def test_a_wrong_masked_kernel_is_caught_at_load(layers):
    sys.modules["flashinfer.gemm"].grouped_gemm_nt_masked = lambda *call, **_: call[2].fill_(1)
    with pytest.warns(UserWarning, match="the flashinfer backend is wrong here"):
        experts, reference = layers(NVFP4)
    x, routing = random_rows(8), slab_routing(torch.tensor([2, 1, 0, 2]), 2, 5)
    assert relative_error(experts(x, routing), reference(x, routing)) < NVFP4.tolerance


@pytest.mark.parametrize(
    ("kind", "format"), [(Kind(100, "fp8-tensor"), "fp8-tensor"), (NVFP4, "nvfp4"), (BLOCK, None)]
)
def test_arriving_rows_bring_their_own_scale(layers, kind, format):
    experts, reference = layers(kind)
    x, routing = random_rows(5) / 2, random_routing(5, 4, 2)
    rows = quantize_rows(x, format or kind.input_format)
    assert relative_error(experts(rows, routing), reference(rows, routing)) < kind.tolerance
    with pytest.raises(MoEError, match=f"x is mxfp8; .* expects {kind.input_format}"):
        experts(quantize_rows(x, "mxfp8"), routing)


def test_the_weights_exist_once_and_can_be_rewritten(layers):
    experts, _ = layers(NVFP4, 4, 80, 48)
    weights = NVFP4.weights(4, 80, 48)
    standard = weakref.ref(weights["up"].data.untyped_storage())
    other = NVFP4.build("flashinfer", weights)
    reference = NVFP4.build("reference", {name: getattr(other, name) for name in weights})
    del weights
    assert standard() is None
    experts.load_state_dict(other.state_dict())
    x, routing = random_rows(5, 80), random_routing(5, 4, 2)
    assert relative_error(experts(x, routing), reference(x, routing)) < NVFP4.tolerance
    assert "TRT-LLM NVFP4" in explain(experts) and "padded to 256 x 128" in explain(experts)


@pytest.mark.parametrize(
    ("kind", "changes", "reason"),
    [
        (Kind(120, "nvfp4"), {}, "the GPU is sm_120"),
        (Kind(90, "nvfp4"), {}, "all bfloat16 or fp8-block, not nvfp4"),
        (Kind(100, "fp8-block", gated=False), {}, "FP8 block kernel needs gated experts"),
        (NVFP4, {"input_format": "auto"}, "an input_format of nvfp4$"),
        (NVFP4, {"down_input_scale": None}, "needs an input_scale and a down_input_scale"),
        (BLOCK, {"input_format": "none"}, "an input_format of fp8-group128 or auto"),
        (BLOCK, {"input_format": "auto", "input_scale": 1.0}, "no static scales"),
        (BLOCK, {"activation": Activation("silu", limit=3)}, "no limit"),
        (BF16, {"activation": "relu2"}, "relu2 without a gate"),
        (BF16, {"down_bias": torch.zeros(4, 128)}, "no biases"),
        (BF16, {"weight_on_input": True}, "not the input"),
        (BF16, {"batch_invariant": True}, "not batch invariant"),
    ],
    ids=str,
)
def test_it_declines_what_it_would_ignore(layers, kind, changes, reason):
    experts, _ = layers(kind, **changes)
    with pytest.raises(MoEError, match=reason):
        experts(random_rows(2), random_routing(2, 4, 2))


def test_it_names_what_is_missing(monkeypatch):
    def assert_refused(experts, reason):
        with pytest.raises(MoEError, match=reason):
            experts(random_rows(2), random_routing(2, 4, 2))

    register(monkeypatch)
    assert_refused(BF16.build("flashinfer", random_weights()), "NVIDIA GPU, and .* on cpu")
    pretend(monkeypatch, 90)
    assert_refused(build("flashinfer", random_weights()), "these are borrowed")
    monkeypatch.setitem(sys.modules, "flashinfer.fused_moe", None)
    assert_refused(BF16.build("flashinfer", random_weights()), "as in flashinfer-python 0.7.8")


def test_the_manual_gives_the_stored_times():
    root = Path(__file__).parents[2]
    tables = flashinfer_kernels.tables(root / "benchmarks/results/flashinfer.csv")
    assert tables in (root / "docs/backends.md").read_text(encoding="utf-8")
