"""The backend and its double against the parts of the real FlashInfer that run on a CPU.

`make test-versions` puts the wheel on the path. Without it these are skipped.
"""

import contextlib
import importlib
from operator import attrgetter
from unittest import mock

import pytest
import torch

import moekit
from moekit import QuantizedWeight
from moekit.backends.flashinfer import FlashInferBackend, kernel, library, trtllm
from moekit.experts import description_of, held_description
from tests.backends.doubles import flashinfer as double
from tests.backends.flashinfer_layers import KINDS, STATIC, Kind, pretend
from tests.support import random_routing, random_rows, random_weights, relative_error

pytestmark = pytest.mark.filterwarnings("error:the flashinfer backend")
SIZES = {"num_local_experts": 2, "hidden_size": 256, "intermediate_size": 256}
COLONELS = Kind(90, "fp8-block")


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FLASHINFER_WORKSPACE_BASE", str(tmp_path_factory.mktemp("flashinfer")))
        if pytest.importorskip("flashinfer").__version__ != library.RELEASE:
            pytest.skip(f"needs FlashInfer {library.RELEASE}")
        return library.module("fused_moe")


def up_then_gate(weights, part=lambda weight: weight):
    """FlashInfer's canonical first matrix."""
    return torch.cat([part(weights[name]) for name in ("up", "gate") if name in weights], 1)


def repacked(monkeypatch, kind, weights):
    pretend(monkeypatch, kind.architecture)
    layer = description_of(kind.build("reference", weights))
    layout = FlashInferBackend.weight_layout(layer)
    return layout.repack(layer.per_expert_tensors())


def assert_same_bits(ours, theirs, **names):
    assert set(ours) == set(names)
    for name, their_name in names.items():
        found, expected = ours[name], theirs[their_name]
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype), name
        assert torch.equal(found.view(torch.uint8), expected.view(torch.uint8)), name


WEIGHTS = {"gemm1_weight": "gemm1_weights", "gemm2_weight": "gemm2_weights"}
SCALES = {"gemm1_scale": "gemm1_weights_scale", "gemm2_scale": "gemm2_weights_scale"}


def test_the_doubles_enums_are_the_real_ones(api):
    for name, members in vars(double.ENUMS).items():
        real = getattr(library.module("tllm_enums"), name)
        assert [real[one.name] for one in members] == list(members)


@pytest.mark.parametrize("gated", [True, False])
def test_the_fp8_tensor_layout_and_its_epilogue_scales(api, monkeypatch, gated):
    kind, plain = Kind(100, "fp8-tensor", gated), random_weights(2, 256, 256, gated=gated)
    prepare, static = library.module("fused_moe.prepare"), STATIC["fp8-tensor"]
    theirs = prepare.prepare_trtllm_fp8_per_tensor_weights(
        up_then_gate(plain),
        plain["down"],
        hidden_states_scale_global=1 / static["input_scale"],
        intermediate_scale_global=1 / static["down_input_scale"],
        activation=api.SwiGLU() if gated else api.ReLU2(),
        **SIZES,
    )
    weights = {}
    for names, matrix in ((("up", "gate"), up_then_gate(plain)), (("down",), plain["down"])):
        codes, multipliers = prepare._quantize_fp8_per_expert(matrix)
        for name, piece in zip(names, codes.split(256, 1), strict=False):
            weights[name] = QuantizedWeight("fp8-tensor", piece, 1 / multipliers.view(2, 1, 1))
    assert_same_bits(repacked(monkeypatch, kind, weights), theirs, **WEIGHTS)

    layer = description_of(kind.build("reference", weights))
    ours = trtllm._epilogue_scales(layer, kernel.PaddedRows(None, None, layer.input_scale))
    names = ("output1_scales_gate_scalar", "output1_scales_scalar", "output2_scales_scalar")
    for name, scales in zip(names, ours, strict=True):
        assert relative_error(scales, theirs[name]) < 1e-6


def test_the_fp8_block_layout(api, monkeypatch):
    plain, prepare = random_weights(2, 256, 256), library.module("fused_moe.prepare")
    fp8 = api.QuantFormat.DeepSeekFp8
    theirs = prepare.prepare_trtllm_fp8_block_weights(
        up_then_gate(plain), plain["down"], quant=api.QuantConfig(fp8, fp8), **SIZES
    )
    weights = {
        name: QuantizedWeight("fp8-block", *prepare._deepseek_fp8_quantize_weights(weight))
        for name, weight in plain.items()
    }
    ours = repacked(monkeypatch, Kind(100, "fp8-block"), weights)
    assert_same_bits(ours, theirs, **WEIGHTS, **SCALES)


@pytest.mark.parametrize("gated", [True, False])
def test_the_nvfp4_layout_at_nemotrons_sizes(api, monkeypatch, gated):
    """Its own padding and row orders. Its swizzle is CUDA, so a PyTorch twin of its own serves."""
    weights = {}
    for name in ("up", "gate", "down") if gated else ("up", "down"):
        rows, columns = (2688, 1856) if name == "down" else (1856, 2688)
        codes = torch.randint(256, (1, rows, columns // 2), dtype=torch.uint8)
        scales = torch.randint(1, 127, (1, rows, columns // 16), dtype=torch.uint8)
        weights[name] = QuantizedWeight("nvfp4", codes, scales, global_scale=torch.ones(1))
    core, down = library.module("fused_moe.core"), weights["down"]
    first = [up_then_gate(weights, attrgetter(part)) for part in ("data", "scale")]
    padded = api.pad_trtllm_moe_weights(
        *first, down.data, down.scale, 2688, 1856, is_gated_act=gated, hidden_alignment=256
    )
    theirs = {}
    for name in (*WEIGHTS.values(), *SCALES.values()):
        tensor, is_first = getattr(padded, name), name.startswith("gemm1")
        order = (
            core._maybe_get_cached_w3_w1_permute_indices
            if is_first
            else core.get_w2_permute_indices_with_cache
        )
        theirs[name] = tensor[:, order({}, tensor[0], 128, is_gated_act_gemm=gated)]
        if name.endswith("scale"):
            swizzle = library.module("fused_moe.prepare")._swizzle_cutile_fp4_scales
            theirs[name] = swizzle(theirs[name], scale_block_size=16).view(tensor.shape)
    ours = repacked(monkeypatch, Kind(100, "nvfp4", gated), weights)
    assert_same_bits(ours, theirs, **WEIGHTS, **SCALES)


def test_the_colonels_layout_of_one_slice(api, monkeypatch):
    weights = COLONELS.weights(2, 256, 256)
    theirs = api.ColonelsFp8BlockConfig.prepare_weights(
        up_then_gate(weights, attrgetter("data")),
        weights["down"].data,
        w1_scale=up_then_gate(weights, attrgetter("scale")),
        w2_scale=weights["down"].scale,
        **SIZES,
    )
    names = {"gemm1_weight": "w1", "gemm2_weight": "w2"}
    names |= {"gemm1_scale": "w1_scale", "gemm2_scale": "w2_scale"}
    assert_same_bits(repacked(monkeypatch, COLONELS, weights), theirs, **names)


@pytest.mark.parametrize("size", [48, 768, 1024])
def test_the_real_moe_layer_takes_the_colonels_calls(api, monkeypatch, size):
    """All of its Python runs, with the double in place of the sort and the launch."""

    def launch(tactic, activation, x, w1, w2, ids, weights, out, **scales):
        assert activation == 0
        view, tile = {"w1": w1, "w2": w2, **scales}, tactic.block_n * tactic.warp_n
        out.copy_(double.colonels(ids, weights, x, scales["x_scale"].T, view, tile))
        return True

    runtime = importlib.import_module("flashinfer.fused_moe.backends.colonels.runtime")
    runner = importlib.import_module("flashinfer.fused_moe.backends.colonels.runner")
    build = runner.ColonelsRunner._build

    def build_on_cpu(self):
        self.device = torch.device("cpu")  # it takes a device with no index for the current GPU
        build(self)

    monkeypatch.setattr(runner.ColonelsRunner, "_build", build_on_cpu)
    monkeypatch.setattr(runtime, "launch", launch)
    monkeypatch.setattr(runtime, "precompile_kernels", mock.Mock())
    monkeypatch.setattr(runtime.Workspace, "sort", lambda self, ids, *_: ids)
    monkeypatch.setattr("flashinfer.fused_moe.layer.get_compute_capability", lambda _: (9, 0))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch.cuda, "device", lambda _: contextlib.nullcontext())
    pretend(monkeypatch, 90)
    weights = COLONELS.weights(3, 80, size)
    experts, reference = (COLONELS.build(name, weights) for name in ("flashinfer", "reference"))
    for tokens in (2, 9, 30, 60, 300):  # which between them reach each tactic
        x, routing = random_rows(tokens, 80), random_routing(tokens, 3, 3, holes=0.2)
        assert relative_error(experts(x, routing), reference(x, routing)) < COLONELS.tolerance
    assert "Colonels" in moekit.explain(experts)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind.architecture == 100], ids=str)
def test_the_real_trtllm_functions_pass_the_calls_on(api, monkeypatch, kind):
    """All of their Python runs, with its checks, and the compiled library behind it is a mock."""
    core, source = library.module("fused_moe.core"), mock.MagicMock()
    operators = core._build_trtllm_moe_namespace(source)
    monkeypatch.setattr(core, "get_trtllm_moe_sm100_module", lambda: operators)
    monkeypatch.setattr(library, "why_missing", lambda _: None)  # the masked GEMM needs the DSL
    monkeypatch.setattr("moekit.backends.selector._first_use_fault", lambda *_: None)
    pretend(monkeypatch, 100)
    experts = kind.build("flashinfer", kind.weights(2, 384, 80))
    experts(random_rows(3, 384), random_routing(3, 2, 2))
    _, arguments, _ = source.build_and_load.return_value.method_calls[-1]
    assert set(map(id, held_description(experts).repacked.values())) <= set(map(id, arguments))


@pytest.mark.parametrize(
    ("kind", "rows", "most"),
    [(Kind(100, "fp8-block"), 1, kernel.MOST_TOKENS), (COLONELS, 18, 1 << 21)],
)
def test_a_warmup_reaches_each_of_flashinfers_buckets(api, monkeypatch, kind, rows, most):
    """Colonels is given a row for each of a token's 6 routes and 3 slices."""
    double.install(monkeypatch)
    pretend(monkeypatch, kind.architecture)
    experts = kind.build("flashinfer", kind.weights(4, 256, 384))
    backend = FlashInferBackend(held_description(experts))
    utils = importlib.import_module("flashinfer.fused_moe.utils")

    def buckets(sizes, factor):
        return {utils.map_to_hybrid_bucket(factor * size, most) for size in sizes}

    sizes, chunk = backend.warmup_sizes(9000, 6), range(1, kernel.MOST_TOKENS + 1)
    assert buckets(sizes, rows) == buckets(chunk, rows) and len(sizes) < 100
    assert buckets(sizes, max(rows, 6)) == buckets(chunk, max(rows, 6))
