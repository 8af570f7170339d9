"""The native CPU kernels on every instruction set, emulated where this processor lacks one."""

import ctypes
import mmap
import multiprocessing

import pytest
import torch

from moekit import Activation, Format, QuantizedWeight, Routing, quantize
from moekit.activation import activate
from moekit.backends.cpu import matrices, native, workspace
from moekit.experts import backend_of
from moekit.formats.tensors import parts_of, weight_from_parts
from moekit.formats.weights import as_float
from moekit.kernels.cpu import compiler, isa, pipeline
from moekit.kernels.cpu.amx import AmxGemm
from moekit.kernels.cpu.gemm import Gemm
from moekit.kernels.cpu.gemv import Gemv
from moekit.kernels.cpu.language import write_module
from tests.backends.cpu_emulation import hold_to
from tests.support import (
    TOLERANCE,
    build,
    error_against_reference,
    random_routing,
    random_rows,
    random_weight,
    random_weights,
    relative_error,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")

# Each instruction set with the dtype that reaches its own code.
PATHS = {
    "generic": torch.float32,
    "AVX2": torch.float32,
    "AVX-512": torch.float32,
    "AVX-512 VNNI": torch.float32,
    "AVX-512 BF16": torch.bfloat16,
    "AMX": torch.bfloat16,
}
# Between them, every element, scale type and way for a group to lie in a step.
FORMATS = [
    *(None, "fp8-tensor", "fp8-channel", "fp8-block", "mxfp8", "mxfp4", "nvfp4", "int8", "int4"),
    Format("int4", group=32, zero_points=True),
    Format("int8", group=64),
]
# Odd, and more than the 256 codes of a byte.
SIZE = 301


@pytest.fixture(autouse=True)
def _poisoned_workspace(monkeypatch):
    """A kernel that uses what nothing wrote gets NaN."""
    acquire = workspace.acquire

    def poisoned(*sizes):
        found = acquire(*sizes)
        found.memory.fill_(0xFF)
        return found

    monkeypatch.setattr(workspace, "acquire", poisoned)


def every_code(format, dtype):
    """Each row holds every code, and each column every 8-bit scale that cannot overflow."""
    weight = random_weight(1, SIZE, SIZE, format, dtype)
    if format is None:
        return weight

    def cycle(tensor, codes):
        _, rows, columns = tensor.shape
        index = (torch.arange(rows)[:, None] + torch.arange(columns)) % len(codes)
        tensor.view(torch.uint8).copy_(torch.tensor(codes)[index])

    not_nan = [code for code in range(256) if code & 0x7F != 0x7F]
    cycle(weight.data, not_nan if weight.format.element == "e4m3" else range(256))
    if weight.format.scale_type == "e4m3":
        cycle(weight.scale, not_nan)
    elif weight.format.scale_type == "ue8m0":
        cycle(weight.scale, range(20, 240))
    if weight.zero_point is not None:
        cycle(weight.zero_point, range(17))
    return weight


@pytest.mark.parametrize("format", FORMATS, ids=str)
@pytest.mark.parametrize(("name", "dtype"), PATHS.items(), ids=PATHS)
def test_every_code_decodes_exactly_and_nothing_outside_a_tensor_is_read(
    name, dtype, format, monkeypatch
):
    hold_to(name, monkeypatch)
    down, identity = every_code(format, dtype), torch.eye(SIZE, dtype=dtype)
    expected = as_float(down)[0].T.to(dtype)
    routing = Routing(torch.zeros(SIZE, 1, dtype=torch.int32), torch.ones(SIZE, 1))

    def check(place):
        # Token t gives the hidden row that is 1 in column t, so its output is that column.
        weights = {"up": identity[None], "down": down, "down_bias": torch.zeros(1, SIZE).to(dtype)}
        experts = build("cpu", {n: place(one) for n, one in weights.items()}, activation="relu2")
        x, ids, ones = map(place, (identity, routing.ids, routing.weights))
        assert torch.equal(experts(x, Routing(ids, ones)), expected)
        alone = [experts(x[t : t + 1], Routing(ids[-1:], ones[-1:])) for t in range(SIZE)]
        assert torch.equal(torch.cat(alone), expected)

    check(lambda tensor: tensor)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: [check(lambda one, end=end: guarded(one, end)) for end in (False, True)]
    )
    child.start()
    child.join()
    assert child.exitcode == 0


def guarded(tensor, at_end):
    """A copy that starts or ends at a page which faults when it is read."""
    if isinstance(tensor, QuantizedWeight):
        parts = parts_of(tensor)
        copies = parts._make(None if part is None else guarded(part, at_end) for part in parts)
        return weight_from_parts(tensor.format, copies, tensor.columns)
    page = mmap.PAGESIZE
    room = -(-tensor.nbytes // page) * page
    memory = torch.frombuffer(mmap.mmap(-1, room + 2 * page), dtype=torch.uint8)
    for guard in (0, page + room):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr() + guard), page, 0) == 0
    start = page + (room - tensor.nbytes if at_end else 0)
    return memory[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)


@pytest.mark.parametrize("format", [None, "int4"])
@pytest.mark.parametrize(("name", "dtype"), PATHS.items(), ids=PATHS)
def test_experts_with_any_number_of_routes_and_columns(name, dtype, format, monkeypatch):
    hold_to(name, monkeypatch)
    counts = torch.tensor([0, 1, 2, 3, 4, 16, 17, 33, 97, 129])
    ids = torch.arange(-1, len(counts)).repeat_interleave(torch.cat([torch.tensor([5]), counts]))
    routing = Routing(ids[torch.randperm(len(ids))][:, None], torch.rand(len(ids), 1) + 0.1)
    weights = random_weights(len(counts), 1203, 77, format=format, dtype=dtype, bias=True)
    x = random_rows(len(ids), 1203, dtype=dtype)
    found, expected = (build(one, weights)(x, routing).float() for one in ("cpu", "reference"))
    assert ((found - expected).norm(dim=1) <= TOLERANCE[dtype] * expected.norm(dim=1)).all()


@pytest.mark.parametrize(("name", "dtype"), PATHS.items(), ids=PATHS)
def test_batch_invariance(name, dtype, monkeypatch):
    hold_to(name, monkeypatch)
    experts = build("auto", random_weights(format="int4", dtype=dtype), batch_invariant=True)
    assert backend_of(experts).name == "cpu"
    x, routing = random_rows(300, dtype=dtype), random_routing(300, 4, 2)
    together = experts(x, routing)
    for span in (slice(0, 1), slice(290, 297), slice(100, 140)):
        apart = experts(x[span], Routing(routing.ids[span], routing.weights[span]))
        assert torch.equal(apart, together[span])


@pytest.mark.parametrize("format", ["int4", "nvfp4"])
@pytest.mark.parametrize("size", [1e-25, 1.0, 1e15])
@pytest.mark.parametrize("name", ["AVX2", "AVX-512 VNNI"])
def test_the_integer_gemv_keeps_fp32s_precision_beside_outliers(name, format, size, monkeypatch):
    hold_to(name, monkeypatch)
    weights = random_weights(format=format, dtype=torch.float32, gated=False)
    x = random_rows(1, dtype=torch.float32) * size
    x[0, ::37] *= 1000
    x[0, 1] = torch.nextafter(torch.tensor(2.0).pow(x[0, 0].abs().log2().ceil() + 1), x[0, 0])
    assert error_against_reference(weights, x, random_routing(1, 4, 2)) < 2e-6


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("tokens", [2, 40])
@pytest.mark.parametrize(("name", "dtype"), PATHS.items(), ids=PATHS)
def test_a_row_that_is_not_finite_stays_so_and_alone(name, dtype, tokens, value, monkeypatch):
    hold_to(name, monkeypatch)
    x = random_rows(tokens, dtype=dtype)
    x[1, 5] = value
    y = build("cpu", random_weights(format="int4", dtype=dtype))(x, random_routing(tokens, 4, 2))
    assert y.isfinite().any(1).tolist() == y.isfinite().all(1).tolist()
    assert y.isfinite().all(1).tolist() == [token != 1 for token in range(tokens)]


@pytest.mark.parametrize(
    "rule",
    [
        *map(Activation, ("silu", "gelu", "gelu-tanh", "relu2", "swiglu-oai", "swiglu-step")),
        Activation("silu", limit=2),
        Activation("situ", limit=25),
    ],
    ids=lambda rule: rule.kind,
)
def test_activations_keep_their_precision_at_every_size(rule):
    kernel = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(
        native._activation(isa.best(), rule, True)
    )
    for size in (1e-6, 1e-2, 1, 5, 100, 1e9):
        gate, up = torch.randn(2, 1024) * size
        gate[0] = up[1] = torch.nan
        expected = activate(rule, gate.double(), up.double())
        kernel(gate.data_ptr(), up.data_ptr(), len(up))
        assert up[:2].isnan().all()
        assert relative_error(up[2:], expected[2:]) < 5e-7


@pytest.mark.parametrize(
    ("target", "kind", "triple"),
    [
        (isa.GENERIC, Gemm, "aarch64-unknown-linux-gnu"),
        (isa.AVX512_BF16, Gemm, "x86_64-unknown-linux-gnu"),
        (isa.AMX, AmxGemm, "x86_64-unknown-linux-gnu"),
    ],
    ids=["Arm", "AVX-512 BF16", "AMX"],
)
def test_the_real_instructions_compile(target, kind, triple):
    encoding = matrices.encoding_of(quantize(torch.ones(1, 16, 16), "nvfp4"))
    gemm = kind(encoding, bf16=target.has("avx512bf16"))
    functions = {"gemm": gemm.multiply, "pack": gemm.pack, "gemv": Gemv(encoding).multiply}
    source = write_module(target, functions | {"run": pipeline.run})
    features = ",".join(f"+{feature}" for feature in target.features)
    assert compiler.object_code(source, triple, "", features).startswith(b"\x7fELF")
