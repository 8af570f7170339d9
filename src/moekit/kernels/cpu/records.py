"""What Python hands to the native code: structures of 64-bit integers. Strides count bytes."""

import ctypes

import torch

# A dtype that is known only at run time is its index here.
DTYPES = (torch.float32, torch.bfloat16, torch.float16)

# The rows of a matrix that a kernel multiplies in one call.
BLOCK_N = 32


def _integers(*names: str) -> list[tuple[str, type[ctypes.c_int64]]]:
    return [(name, ctypes.c_int64) for name in names]


def _strided(name: str) -> tuple[str, str, str]:
    """An address, which is 0 for no tensor, and the strides between experts and between rows."""
    return name, f"{name}_per_expert", f"{name}_per_row"


class MatrixRecord(ctypes.Structure):
    """One projection's `[experts, rows, columns]` weights, and its kernels."""

    _fields_ = _integers(
        "rows",
        "columns",
        *_strided("data"),
        *_strided("scale"),  # for groups of columns
        *_strided("zero_point"),
        *_strided("row_scale"),  # fp32, for a whole row or matrix, so it can follow the sum
        *_strided("bias"),
        "bias_dtype",
        "gain",  # an integer that multiplies the sums: see `Encoding.gain`
        "gemv_pack",
        "gemv",
        "gemm_pack",
        "gemm",
    )


class LayerRecord(ctypes.Structure):
    _fields_ = _integers(
        "gate",  # the addresses of MatrixRecords; 0 for no gate
        "up",
        "down",
        "activate",
        "experts",
        "global_experts",
        "expert_map",
        "expert_map_stride",
        "expert_map_itemsize",
        "weight_on_input",
        "gemv_routes",  # a tile of up to this many routes takes the GEMV
        "block_m",  # the most routes in a tile
        "buffer_dtype",  # of `hidden` and `outputs`: fp32 or bf16
        "hidden_stride",
        "outputs_stride",
        "start_team",  # the addresses of OpenMP's functions
        "join_team",
    )


class CallRecord(ctypes.Structure):
    """A route's slot is its index in the flattened `ids`."""

    _fields_ = _integers(
        "layer",
        "tokens",
        "top_k",
        "x",
        "x_stride",
        "x_dtype",
        "ids",
        "ids_itemsize",
        "weights",  # fp32
        "y",
        "y_dtype",
        "summed",  # whether `y` has a row for each token, or else for each slot
        "threads",
        "side_job",  # 0, or a function for the calling thread, which then joins each GEMM late
        # The workspace.
        "ends",  # for each expert, where its routes end in `slots`
        "slots",  # sorted by expert, without holes
        "local_ids",  # for each slot; -1 for a hole
        "tiles",  # (expert, first index into `slots`, routes)
        "hidden",  # a row for each slot
        "outputs",
        "scratch",  # each thread's packed activations
        "scratch_stride",
        # The native code writes these.
        "tile_count",
        "next_thread",
        "next_task",
    )
