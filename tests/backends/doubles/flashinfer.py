"""FlashInfer's MoE kernels on the CPU, behind the signatures of the real wheel.

It shares no code with the backend: each layout is decoded by the address of every element. It
asserts what the launchers assert, drops the routes that the sort drops, and leaves NaN in rows
that a kernel may skip.
"""

import enum
import sys
from types import SimpleNamespace

import torch
from torch.nn import functional

from tests.parallel.doubles.common import real

E4M3 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
ENUMS = SimpleNamespace(
    ActivationType=enum.IntEnum("ActivationType", {"Swiglu": 3, "Relu2": 6}),
    RoutingMethodType=enum.IntEnum("RoutingMethodType", {"Renormalize": 1}),
    SfLayout=enum.IntEnum("SfLayout", {"layout_linear": 2}),
)
calls = []  # the name of each kernel that has run


def require(tensor, dtype, *shape):
    assert (tensor.dtype, tensor.shape) == (dtype, shape) and tensor.is_contiguous()


def fp4_values(codes, scales):
    pairs = torch.stack([E2M1[codes.long() % 16], E2M1[codes.long() // 16]], -1)
    return pairs.flatten(-2) * scales.float().repeat_interleave(16, -1)


def block_values(codes, scales):
    return codes.float() * scales.repeat_interleave(128, 0).repeat_interleave(128, 1)


def from_tiles(scales):
    """A matrix of scales, from its memory in tiles of 128x4."""
    rows, columns = scales.shape
    assert rows % 128 == columns % 4 == 0
    row, column = torch.arange(rows)[:, None], torch.arange(columns)
    tile = row // 128 * (columns // 4) + column // 4
    return scales.float().flatten()[512 * tile + row % 32 * 16 + row % 128 // 32 * 4 + column % 4]


def from_shuffled(matrix):
    row = torch.arange(len(matrix))
    return matrix[row // 32 * 32 + row % 4 * 8 + row % 32 // 4]


def to_e4m3(values):
    return values.clamp(-448, 448).to(E4M3).float()


def to_fp8_groups(values):
    groups = values.unflatten(1, (-1, 128))
    scales = groups.abs().amax(2, keepdim=True).clamp(min=1e-10) / 448
    return (to_e4m3(groups / scales) * scales).flatten(1)


def to_nvfp4(values):
    groups = values.unflatten(1, (-1, 16))
    scales = to_e4m3(groups.abs().amax(2, keepdim=True) / 6)
    nearest = ((groups / scales).nan_to_num()[..., None] - E2M1).abs().argmin(-1)
    return (E2M1[nearest] * scales).flatten(1)


def summed(name, ids, weights, rows, experts, width, run_expert):
    """`run_expert(expert, rows)` for each route that FlashInfer's sort keeps."""
    calls.append(name)
    tokens, top_k = ids.shape
    require(ids, torch.int32, len(rows), top_k)
    require(weights, torch.float32, tokens, top_k)
    assert top_k <= 32
    total = torch.zeros(tokens, width)
    for expert in range(experts):
        # It notes one slot for each token and expert.
        slots = torch.where(ids == expert, torch.arange(top_k), -1).amax(1)
        if len(chosen := (slots >= 0).nonzero()[:, 0]):
            outputs = run_expert(expert, rows[chosen]).bfloat16()
            total[chosen] += outputs * weights[chosen, slots[chosen], None]
    return total.bfloat16()


def trtllm(name, call, rows, run_expert):
    experts, (_, width, _) = call.local_num_experts, call.gemm2_weights.shape
    gated = {3: True, 6: False}[call.activation_type]
    size, per_byte = call.intermediate_size, rows.shape[1] // call.hidden_states.shape[1]
    dtype = call.hidden_states.dtype
    assert size % 128 == width % 128 == rows.shape[1] % 128 == 0
    assert width == (getattr(call, "valid_hidden_size", None) or rows.shape[1])
    require(call.hidden_states, dtype, len(rows), rows.shape[1] // per_byte)
    require(call.gemm1_weights, dtype, experts, size * (1 + gated), rows.shape[1] // per_byte)
    require(call.gemm2_weights, dtype, experts, width, size // per_byte)
    require(call.output, torch.bfloat16, len(rows), width)
    assert call.num_experts % 4 == 0 and call.num_experts > call.top_k == call.topk_ids[0].shape[1]
    assert call.local_expert_offset == 0 and experts <= call.num_experts
    assert call.routing_method_type == 1 and call.routed_scaling_factor is None
    assert call.do_finalize and len(rows) <= call.tune_max_num_tokens
    return call.output.copy_(summed(name, *call.topk_ids, rows, experts, width, run_expert))


def with_epilogue(call, matrix, rounded, before, after, last):
    """An expert of the kernels that activate and quantize in the first GEMM's epilogue."""
    for scales in (before, after, last):
        require(scales, torch.float32, call.local_num_experts)

    def run_expert(expert, rows):
        first = rows @ from_shuffled(matrix(1, expert)).T
        if call.activation_type == ENUMS.ActivationType.Relu2:
            hidden = (first * before[expert]).relu().square()
        else:
            hidden = first[:, 0::2] * functional.silu(first[:, 1::2] * before[expert])
        return rounded(hidden * after[expert]) @ from_shuffled(matrix(2, expert)).T * last[expert]

    return run_expert


@real
def trtllm_fp8_per_tensor_scale_routed_moe(call):
    assert call.hidden_states.dtype == E4M3 and not call.use_routing_scales_on_input

    def matrix(gemm, expert):
        return getattr(call, f"gemm{gemm}_weights")[expert].float()

    scales = call.output1_scales_gate_scalar, call.output1_scales_scalar, call.output2_scales_scalar
    run_expert = with_epilogue(call, matrix, to_e4m3, *scales)
    return trtllm("fp8-tensor", call, call.hidden_states.float(), run_expert)


@real
def trtllm_fp4_block_scale_routed_moe(call):
    tokens, hidden = len(call.hidden_states), 2 * call.hidden_states.shape[1]
    assert hidden % 256 == 0 and call.hidden_states.dtype == torch.uint8
    assert call.hidden_states_scale_layout == ENUMS.SfLayout.layout_linear
    require(call.hidden_states_scale, E4M3, tokens, hidden // 16)

    def matrix(gemm, expert):
        codes, scales = (getattr(call, f"gemm{gemm}_weights{part}") for part in ("", "_scale"))
        require(scales, E4M3, *codes.shape[:2], codes.shape[2] // 8)
        return fp4_values(codes[expert], from_tiles(scales[expert]))

    scales = call.output1_scale_gate_scalar, call.output1_scale_scalar, call.output2_scale_scalar
    rows = fp4_values(call.hidden_states, call.hidden_states_scale)
    return [trtllm("nvfp4", call, rows, with_epilogue(call, matrix, to_nvfp4, *scales))]


def group_values(codes, scales):
    """From scales that are `[groups, tokens]`."""
    assert codes.dtype == E4M3 and scales.dtype == torch.float32
    return codes.float() * scales.T.repeat_interleave(128, 1)


@real
def trtllm_fp8_block_scale_routed_moe(call):
    assert call.activation_type == ENUMS.ActivationType.Swiglu
    assert not call.use_shuffled_weight and call.weight_layout == 0
    scales = call.hidden_states_scale, call.gemm1_weights_scale, call.gemm2_weights_scale
    assert all(one.is_contiguous() for one in scales)

    def run_expert(expert, rows):
        first = rows @ block_values(call.gemm1_weights[expert], scales[1][expert]).T
        up, gate = first.chunk(2, 1)
        hidden = to_fp8_groups(functional.silu(gate) * up)
        return hidden @ block_values(call.gemm2_weights[expert], scales[2][expert]).T

    return trtllm("fp8-block", call, group_values(call.hidden_states, scales[0]), run_expert)


@real
def grouped_gemm_nt_masked(call):
    calls.append("masked")
    types = call.ab_dtype, call.sf_dtype, call.c_dtype, call.sf_vec_size
    assert types == ("float4_e2m1fn", "float8_e4m3fn", "bfloat16", 16)
    m, n, experts = call.out.shape
    require(call.out.permute(2, 0, 1), torch.bfloat16, experts, m, n)
    require(call.masked_m, torch.int32, experts)

    def values(operand, rows, expert):
        # The kernel takes only the addresses, so the memory must be in this order.
        codes, scales = operand[0].permute(2, 0, 1), operand[1].permute(5, 2, 4, 0, 1, 3)
        k, tiles = 2 * call.rhs[0].shape[1], -(-rows // 128)
        require(codes, torch.uint8, experts, rows, k // 2)
        require(scales, E4M3, experts, tiles, k // 64, 32, 4, 4)
        return fp4_values(codes[expert], from_tiles(scales[expert].view(128 * tiles, -1))[:rows])

    call.out.fill_(torch.nan)
    for expert, count in enumerate(call.masked_m.tolist()):
        products = values(call.lhs, m, expert)[:count] @ values(call.rhs, n, expert).T
        call.out[:count, :, expert] = products


def record(name, like=None):
    """A dataclass of FlashInfer's. `like` is the one from which it inherits its fields."""

    def init(self, call):
        vars(self).update(vars(call))

    init.__qualname__ = f"{like or name}.__init__"
    return type(name, (), {"__init__": real(init)})


RECORDS = {
    name: record(name)
    for name in (
        *("MoEConfig", "RoutingConfig", "QuantConfig", "ExpertConfig", "ExecutionConfig"),
        *("BackendOptions", "MoEActivationPack", "MoEWeightPack"),
        "ColonelsTactic",
    )
} | {"ColonelsFp8BlockConfig": record("ColonelsFp8BlockConfig", "ColonelsBf16Config")}


def summed_in_bf16(rows, matrix):
    """Colonels' first GEMM, which rounds its accumulators after each 128 columns."""
    pieces = zip(rows.split(128, 1), matrix.split(128, 1), strict=True)
    return sum((left @ right.T).bfloat16() for left, right in pieces).float()


def colonels(ids, weights, x, x_scale, view, tile):
    """`x_scale` is `[groups, tokens]`, and `tile` the rows of the first matrix in one tile."""
    first, second = view["w1"], view["w2"]
    experts, hidden, size = second.shape
    assert hidden % 256 == 2 * size % tile == 0 and experts <= 2048
    additions = ids.shape[1] * 2 * size // tile
    assert additions <= 2, "the order of the atomic additions would change the bits"
    require(x, E4M3, len(x), hidden)
    require(first, E4M3, experts, 2 * size, hidden)
    require(second, E4M3, experts, hidden, size)
    require(view["w1_scale"], torch.float32, experts, size // 64, hidden // 128)
    require(view["w2_scale"], torch.float32, experts, hidden // 128, size // 128)
    channel = torch.arange(size)
    gate_rows = channel // 8 * 16 + channel % 8

    def run_expert(expert, rows):
        matrix, scales = first[expert].float(), view["w1_scale"][expert]
        gate = block_values(matrix[gate_rows], scales[0::2])
        up = block_values(matrix[gate_rows + 8], scales[1::2])
        values = functional.silu(summed_in_bf16(rows, gate)) * summed_in_bf16(rows, up)
        values = to_fp8_groups(values.bfloat16().float())
        return values @ block_values(second[expert], view["w2_scale"][expert]).T

    return summed("colonels", ids, weights, group_values(x, x_scale), experts, hidden, run_expert)


class MoELayer:
    @real
    def __init__(self, call):
        self.config = call.config

    @real
    def __call__(self, call):
        rows, config = call.act_pack, self.config
        view = call.weight_pack.native_views["colonels_fp8_block"]
        assert view["activation"] == config.activation == "SwiGLU"
        assert config.quant.weight == config.quant.activation == "DeepSeekFp8"
        assert len(view["w2"]) == config.routing.num_experts
        assert view["w2"].shape[2] == config.experts.intermediate_size
        assert rows.topk_ids.shape[1] == config.routing.top_k <= config.routing.num_experts
        assert len(rows.topk_ids) <= config.execution.tune_max_num_tokens
        # Any of the tactics may be the one that runs.
        tile = min(one.block_n * one.warp_n for one in config.backend.candidates[0].tactics)
        operands = rows.hidden_states_q, rows.hidden_states_scale, view, tile
        return colonels(rows.topk_ids, rows.topk_weights, *operands)


@real
def cute_dsl_fused_moe_bf16(call):
    (experts, hidden, size), x = call.w2_weight.shape, call.x
    gated = {3: True, 6: False}[call.activation_type]
    assert hidden % 8 == size % (32 if gated else 8) == 0 and x.data_ptr() % 16 == 0
    assert not call.use_fused_finalize, "the order of the atomic additions would change the bits"
    assert call.num_local_experts == experts <= call.num_experts
    assert call.top_k == call.token_selected_experts.shape[1]
    block_m, (up_tile, _), (down_tile, _, _) = call.tactic
    assert block_m == up_tile[0] == down_tile[0] and down_tile[1] <= 2 * block_m
    require(x, torch.bfloat16, len(x), hidden)
    require(call.w1_weight, torch.bfloat16, experts, size * (1 + gated), hidden)
    require(call.w2_weight, torch.bfloat16, experts, hidden, size)
    up_rows = torch.arange(size) // 32 * 64 + torch.arange(size) % 32

    def run_expert(expert, rows):
        first = rows @ call.w1_weight[expert].float().T
        if gated:
            values = first[:, up_rows] * functional.silu(first[:, up_rows + 32])
        else:
            values = first.relu().square()
        return values.bfloat16().float() @ call.w2_weight[expert].float().T

    routes = call.token_selected_experts, call.token_final_scales
    return summed("cute-dsl", *routes, x.float(), experts, hidden, run_expert)


def install(monkeypatch):
    fused_moe = SimpleNamespace(
        **RECORDS,
        **{name: one for name, one in globals().items() if name.startswith("trtllm_")},
        MoELayer=MoELayer,
        cute_dsl_fused_moe_bf16=cute_dsl_fused_moe_bf16,
        QuantFormat={"DeepSeekFp8": "DeepSeekFp8"},
        SwiGLU=lambda: "SwiGLU",
    )
    gemm = SimpleNamespace(grouped_gemm_nt_masked=grouped_gemm_nt_masked)
    for name, module in {"fused_moe": fused_moe, "gemm": gemm, "tllm_enums": ENUMS}.items():
        monkeypatch.setitem(sys.modules, f"flashinfer.{name}", module)
    calls.clear()
