"""Every kernel builds for the GPUs that it claims, with no GPU at hand."""

import inspect
import re
from pathlib import Path

import pytest
import torch
import triton

from moekit import Activation, Format, Router
from moekit.backends.dense import DenseProjection, SharedWeights
from moekit.backends.triton.backend import TritonBackend
from moekit.backends.triton.dense import fused_dense
from moekit.backends.triton.variants import KERNELS
from moekit.backends.triton.variants.block_scaled import NATIVE_PAIRS
from moekit.experts import description_of
from moekit.formats.weights import select_experts
from moekit.kernels import cache_key, elementwise, expert_cache, pdl, topk
from moekit.kernels.gemm.sm90.barriers import drop_marked_barriers
from moekit.kernels.launcher import Launcher
from moekit.kernels.operands import as_matrix
from moekit.router import scores_of
from moekit.tuning.records import Gpu, KernelConfig
from tests.kernels import offline
from tests.kernels.support import NEEDS_DOT_SCALED, config
from tests.support import build, random_weight, random_weights

ZEROS = Format("int4", group=32, zero_points=True)
GROUPED = {"scoring": "sigmoid", "groups": (4, 2), "selection_bias": torch.zeros(8)}
# What a GPU without the Hopper kernels mostly runs.
FAST = {
    "bf16": {"tokens": 3000, "bias": True, "activation": "situ"},
    "fp8 weights": {"format": "fp8-block", "weight_on_input": True},
    "fp8 both": {"format": "fp8-block", "tokens": 3000},
    "mxfp4": {"format": "mxfp4", "tokens": 3000, "activation": Activation("silu", limit=3.0)},
    "nvfp4 gemv": {"format": "nvfp4", "tokens": 1},
}
# With those, these reach every branch of the portable kernels and the quantizer.
PORTABLE = {
    "fp32": {"dtype": torch.float32, "gated": False, "activation": "gelu", "router": GROUPED},
    "mx in fp16": {"format": "mxfp4", "dtype": torch.float16, "input_format": "mxfp8"},
    "nvfp4": {"format": "nvfp4", "input_format": "nvfp4", "activation": "swiglu-oai"},
    "int8": {"format": "int8", "input_format": "int8-token", "activation": "gelu-tanh"},
    "int8 in groups": {"format": Format("int8", group=32)},
    "int4": {"format": ZEROS, "tokens": 300},
}
GEMV = config("gemv", 1, (2, 2, 1, 4, 4), (8, 1, 2, 4, 2, 2))
STAGED = config("gemv", 1, (8, 2, 2, 4, 2), (4, 2, 1, 4))
SMALL_M = config("weight_only", 8, (64, 128, 3, 4, 1, 2), (128, 128, 2, 4, 4))
LARGE_M = config("weight_only", 144, (128, 64, 4, 4, 1, 4), (128, 64, 5, 8, 4))
BOTH_FORMS = config("w4a8", 64, (256, 128, 6, 8, 1, 2), (128, 128, 3, 8, 1, 2, 128))
SPECIALIZED = config("w4a8", 128, (256, 128, 4, 8, 1, 2))
TWO_CONSUMERS = config("persistent", 128, (256, 128, 4, 4, 1, 1, 0, 2), (256, 128, 3, 4, 1, 2))
THREE_CONSUMERS = config("persistent", 192, (256, 128, 3, 4, 1, 1, 0, 2), (256, 128, 3, 4))
STATIC = {"input_format": "fp8-tensor", "input_scale": 0.1, "down_input_scale": 0.1}
UNGATED = {"gated": False, "activation": "relu2", "weight_on_input": True}
SM90 = {
    "gemv fp16": (GEMV, {"dtype": torch.float16, "bias": True, "tokens": 1}),
    "gemv fp8": (STAGED, {"format": "fp8-block", "tokens": 1, "router": GROUPED}),
    "gemv mxfp4": (GEMV, {"format": "mxfp4", **UNGATED}),
    "gemv nvfp4": (STAGED, {"format": "nvfp4"}),
    "gemv int4": (GEMV, {"format": ZEROS}),
    "weight-only mxfp8": (SMALL_M, {"format": "mxfp8", "bias": True}),
    "weight-only fp8": (SMALL_M, {"format": "fp8-channel", **UNGATED}),
    "weight-only int4": (SMALL_M, {"format": ZEROS, "dtype": torch.float16}),
    "weight-only nvfp4": (LARGE_M, {"format": "nvfp4", **UNGATED}),
    "weight-only mxfp4": (SMALL_M, {"format": "mxfp4", "intermediate": 352}),
    "weight-only block": (SMALL_M, {"format": "fp8-block"}),
    "persistent bf16": (TWO_CONSUMERS, {"bias": True, "activation": "swiglu-oai"}),
    "three consumers fp16": (THREE_CONSUMERS, {"dtype": torch.float16, "tokens": 600, **UNGATED}),
    "persistent block": (TWO_CONSUMERS, {"format": "fp8-block", "tokens": 600, "router": GROUPED}),
    "persistent channel": (TWO_CONSUMERS, {"format": "fp8-channel", **UNGATED}),
    "persistent static": (TWO_CONSUMERS, {"format": "fp8-tensor", **STATIC}),
    "three consumers static": (THREE_CONSUMERS, {"format": "fp8-tensor", **STATIC}),
}


def kernels_of(architecture, chosen, *, tokens=9, router=None, hidden=704, **arguments):
    parts = {
        name: arguments.pop(name)
        for name in ("format", "dtype", "gated", "bias")
        if name in arguments
    }
    weights = random_weights(8, hidden, arguments.pop("intermediate", 320), **parts)
    experts = build("triton", weights, **{"input_format": "auto"} | arguments)
    x = torch.zeros(tokens, hidden, dtype=parts.get("dtype", torch.bfloat16))
    scores = scores_of(Router(8, 2, **router or {}), torch.zeros(tokens, 8), None)
    with offline.compiling_for(architecture) as kernels:
        backend = TritonBackend(description_of(experts))
        pipeline, problem = backend.pipeline(2), backend.schedule(2, x.dtype).problem
        if not isinstance(chosen, KernelConfig):  # a kernel's default
            chosen = KERNELS[chosen or "portable"].default(problem, tokens)
        assert KERNELS[chosen.kernel].serves(problem, chosen)
        pipeline.run(x, scores, chosen, summed=True)
    assert any("gemm" in kernel.name or "gemv" in kernel.name for kernel in kernels)
    for kernel in kernels:
        assert kernel.metadata.shared <= offline.SHARED_BYTES[architecture], kernel.name
        assert_keyed_by_its_records(kernel)
    return kernels


def assert_keyed_by_its_records(kernel):
    """The digest is in the kernel's cache key, and covers each record that it was compiled for."""
    assert "pdl.emit_ptx" in kernel.asm["source"], kernel.name  # a key holds its callees' keys
    assert "SOURCE_DIGEST" in {name for name, _ in pdl.emit_ptx.used_global_vals}
    pending = [getattr(one, "value", one) for one in kernel.src.constants.values()]
    while pending:
        if type(record := pending.pop()).__module__.startswith("moekit."):
            assert Path(inspect.getfile(type(record))) in cache_key.SOURCES, record
            pending += vars(record).values()


def assert_sound(kernels):
    """Both faults are ones that ptxas has made."""
    for kernel in kernels:
        code = offline.disassemble(kernel)
        assert not offline.count_operand_hazards(code), kernel.name
        assert not offline.count_odd_descriptors(code), kernel.name


@pytest.mark.parametrize("architecture", offline.SHARED_BYTES)
@pytest.mark.parametrize("case", PORTABLE)
def test_portable_kernels_compile(case, architecture):
    kernels = kernels_of(architecture, None, **PORTABLE[case])
    if architecture == 90:
        assert_sound(kernels)


@pytest.mark.parametrize("architecture", offline.SHARED_BYTES)
@pytest.mark.parametrize("case", FAST)
def test_a_portable_main_loop_only_copies_decodes_and_multiplies(case, architecture):
    kernel = "portable_gemv" if "gemv" in case else "portable"
    # K is long enough that ptxas keeps up's loop, and MXFP4's rows of scales start inside words.
    kernels = kernels_of(architecture, kernel, hidden=4160, **FAST[case])
    if architecture == 90:
        assert_sound(kernels)
    if architecture == 100:  # whose MMAs read shared memory, and which Triton pipelines otherwise
        return
    up = next(one for one in kernels if "portable" in one.name)
    loop = max(offline.loops_of(offline.disassemble(up)), key=len)
    kinds = {re.split(r"\W", text)[0] for text in loop}
    in_fp8 = case == "fp8 both" and architecture >= 89
    assert kinds & ({"QMMA", "QGMMA"} if in_fp8 else {"HMMA", "HGMMA"})
    assert any(re.match(r"LDGSTS\S*\.128", text) for text in loop)
    if architecture != 90:
        # No load is waited for, nothing returns to shared memory once decoded, and nothing spills.
        assert not kinds & {"LDG", "STS", "STSM", "LDL", "STL"}


def test_decoded_activations_are_not_left_in_a_pending_wgmma():
    arguments = {"tokens": 3000, "input_format": "mxfp8", **UNGATED}
    assert_sound(kernels_of(90, None, hidden=4160, **arguments))


@NEEDS_DOT_SCALED
@pytest.mark.parametrize("tokens", [9, 600])
@pytest.mark.parametrize(
    ("architecture", "format", "input_format"),
    [(10 * major, *pair) for major, pairs in NATIVE_PAIRS.items() for pair in sorted(pairs)],
)
def test_blackwell_gets_its_native_instruction(architecture, format, input_format, tokens):
    """Triton falls back to bf16 with no word."""
    arguments = {"format": format, "input_format": input_format, "tokens": tokens}
    gemms = [
        one for one in kernels_of(architecture, "block_scaled", **arguments) if "gemm" in one.name
    ]
    assert len(gemms) == 2
    for kernel in gemms:
        instructions = re.findall(r"\b(?:tcgen05\.mma|mma\.sync)\S*", kernel.asm["ptx"])
        assert instructions and all(".block_scale" in one for one in instructions)
        assert not offline.count_spills(offline.disassemble(kernel))


@pytest.mark.parametrize("architecture", [80, 90, 120])
def test_the_dense_projections_and_the_steps_between_them_compile(architecture):
    def projection(rows, columns, format=None):
        return DenseProjection(select_experts(random_weight(1, rows, columns, format), 0), None)

    up, down = projection(320, 704, "fp8-block"), projection(704, 320, "nvfp4")
    shared = SharedWeights(up, up, down, projection(1, 704), Activation("silu"))
    gpu = Gpu("offline", architecture, 132, offline.SHARED_BYTES[architecture])
    x = torch.zeros(2, 704, dtype=torch.bfloat16)
    matrix = as_matrix(select_experts(up.weight, None), fp8_type=architecture >= 89)
    with offline.compiling_for(architecture) as kernels:
        fused = fused_dense(projection(8, 704), shared, x.dtype, gpu)
        fused.after(fused.before(x)[1], x)
        elementwise.activate(Launcher(), shared.activation, x, x)
        elementwise.dequantize(Launcher(), matrix, x.dtype)
    assert len(kernels) == 4
    for kernel in kernels:
        assert_keyed_by_its_records(kernel)
        assert not offline.count_spills(offline.disassemble(kernel)), kernel.name


@pytest.mark.parametrize("architecture", [80, 90])
def test_the_expert_caches_kernels_compile(architecture):
    def integers(count, dtype=torch.int32):
        return torch.zeros(count, dtype=dtype)

    stacks = [[torch.zeros(n, 768, 256), torch.zeros(n, 3, dtype=torch.uint8)] for n in (128, 32)]
    table = expert_cache.SlotTable(
        integers(128), integers(32), integers(32, torch.int64), integers(2, torch.int64)
    )
    router, logits = Router(128, 8), torch.zeros(1, 128)
    with offline.compiling_for(architecture) as kernels:
        for choice in (scores_of(router, logits, None), router(logits)):
            expert_cache.admit(Launcher(), table, choice, integers(32), table.clock)
        for slot_of in (None, table.slot_of):
            expert_cache.Fetcher(*stacks, stacks[1], slot_of)(integers(32), 0)
    assert len(kernels) == 4
    for kernel in kernels:
        assert not offline.count_spills(offline.disassemble(kernel)), kernel.name
    # A narrower load would waste most of each request on the bus.
    assert all("ld.global.cg.v4" in kernel.asm["ptx"] for kernel in kernels[2:])


@pytest.mark.parametrize("experts", [128, 512])
def test_on_sm90_no_warp_of_the_top_k_waits_for_another(experts):
    scores = scores_of(Router(experts, 8), torch.zeros(8, experts), None)
    with offline.compiling_for(90) as kernels:
        topk.route(Launcher(), scores)
    assert not any(text.startswith("BAR") for _, text in offline.disassemble(*kernels))


@pytest.mark.parametrize("case", SM90)
def test_sm90_kernels_compile_to_sound_machine_code(case):
    chosen, arguments = SM90[case]
    assert_sound(kernels_of(90, chosen, **arguments))


@pytest.mark.parametrize(
    ("chosen", "format", "input_format", "weights"),
    [
        (BOTH_FORMS, "mxfp4", "fp8-token", "E5M2"),
        (SPECIALIZED, Format("int4", zero_points=True), "fp8-group128", "E4M3"),
    ],
    ids=["mxfp4", "int4"],
)
def test_sm90_multiplies_4_bit_weights_in_fp8(chosen, format, input_format, weights):
    kernels = kernels_of(90, chosen, format=format, input_format=input_format)
    gemms = [one for one in kernels if "gemm" in one.name]
    assert_sound(gemms)
    for kernel in gemms:
        mmas = [text.split()[0] for _, text in offline.disassemble(kernel) if "GMMA" in text]
        assert mmas and all(one.endswith(f"F32.{weights}.E4M3") for one in mmas)


@pytest.mark.parametrize(
    ("case", "copies"),
    [
        ("weight-only block", {"first": "cp.async.cg"}),
        ("persistent block", {"first": "cp.async.bulk.tensor", "last": "cp.async.cg"}),
        ("weight-only nvfp4", {}),
    ],
)
def test_marked_copies_get_their_hints(case, copies):
    chosen, arguments = SM90[case]
    up = next(one for one in kernels_of(90, chosen, **arguments) if "gemm" in one.name)
    loads = r"(cp\.async\.(?:cg|bulk\.tensor))(?:\.3d)?\.shared"
    hinted = rf"evict_(first|last).*?{loads}\S*L2::cache_hint"
    assert dict(re.findall(hinted, up.asm["ptx"])) == copies


@pytest.mark.parametrize("case", ["persistent block", "weight-only block", "portable"])
def test_rows_are_kept_in_l2_only_where_the_combine_discards_them(case, monkeypatch):
    chosen, arguments = SM90.get(case, (None, {}))
    for most, expected in ((1 << 30, True), (0, False)):
        monkeypatch.setattr("moekit.backends.triton.pipeline._MOST_KEPT_BYTES", most)
        *_, up, down, combine = (one.asm["ptx"] for one in kernels_of(90, chosen, **arguments))
        stores = r"(st\.global|global\.shared::cta)\S*L2::cache_hint"
        assert [bool(re.search(stores, ptx)) for ptx in (up, down)] == [expected] * 2
        assert ("discard.global.L2" in combine) == expected


def test_the_weight_only_gemms_large_tiles_keep_no_rows_in_l2():
    chosen, arguments = SM90["weight-only nvfp4"]
    for kernel in kernels_of(90, chosen, **arguments):
        assert not re.search(r"evict_last|discard\.global", kernel.asm["ptx"]), kernel.name


@pytest.mark.parametrize("end", ["// moekit: barriers %r2", "$L__BB0_7:"])
def test_only_marked_barriers_are_dropped(end):
    ptx = f"bar.sync 1, 256;\n// moekit: no barriers %r1\nbar.sync 2, 256;\n{end}\nbar.sync 3, 256;"
    assert re.findall(r"bar\.sync (\d)", drop_marked_barriers(ptx)) == ["1", "3"]


def test_a_hosts_compile_hook_does_not_fail_the_launch(monkeypatch):
    seen = []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_post_compile_hook", lambda fn, **_: seen.append(fn.name)
    )
    kernels_of(90, None, activation=Activation("relu2"), gated=False)
    assert "_portable_gemm" in seen


def test_the_hazard_count_sees_a_write_to_a_pending_operand():
    loop = ["HGMMA.64x8x16.F32.BF16 R24, R4, gdesc[UR4], R24, gsb0", "MOV R5, R9", "BRA 0x0"]
    assert offline.count_operand_hazards(list(enumerate(loop)))
    loop.insert(1, "WARPGROUP.DEPBAR.LE gsb0, 0x0")
    assert not offline.count_operand_hazards(list(enumerate(loop)))


def test_a_descriptor_in_an_odd_register_is_seen():
    copies = [f"LDGSTS.E.BYPASS.128 [R3+UR0], desc[UR{index}][R4.64]" for index in (1, 14)]
    assert offline.count_odd_descriptors(list(enumerate(copies))) == 1
