"""DeepGEMM's two grouped GEMMs, in plain PyTorch."""

import torch

from moekit import QuantizedRows, QuantizedWeight
from moekit.backends import deep_gemm


class Double:
    """It asserts what DeepGEMM asserts, and leaves NaN in the rows that DeepGEMM may skip."""

    def __init__(self):
        self.calls = []

    def get_mk_alignment_for_contiguous_layout(self):
        return 128

    def m_grouped_fp8_gemm_nt_contiguous(self, rows, weights, out, owners):
        matrices = self._begin("contiguous", rows, weights, out, owners)
        assert len(owners) == len(out)
        for start in range(0, len(out), 128):
            tile, expert = slice(start, start + 128), int(owners[start])
            assert set(owners[tile].tolist()) <= {expert, -1}
            if expert >= 0:
                out[tile] = self._values(rows, tile) @ matrices[expert].T

    def m_grouped_fp8_gemm_nt_masked(self, rows, weights, out, counts, expected):
        matrices = self._begin("masked", rows, weights, out, counts)
        assert len(counts) == len(out) == len(matrices) and expected > 0
        for expert, count in enumerate(counts.tolist()):
            live = (expert, slice(count))
            out[live] = self._values(rows, live) @ matrices[expert].T

    def _begin(self, layout, rows, weights, out, groups):
        self.calls.append((layout, tuple(out.shape)))
        assert all(tensor.is_contiguous() for tensor in (*rows, *weights, out, groups))
        dtypes = [tensor.dtype for tensor in (*rows, out, groups)]
        assert dtypes == [torch.float8_e4m3fn, torch.float32, torch.bfloat16, torch.int32]
        assert out.shape[-2] % 128 == 0
        out.fill_(torch.nan)
        return QuantizedWeight("fp8-block", *weights).dequantize()

    def _values(self, rows, index):
        parts = (part[index] for part in rows)
        return QuantizedRows("fp8-group128", *parts, dtype=torch.float32).dequantize()


def install(monkeypatch):
    library = Double()
    monkeypatch.setattr(deep_gemm, "_library", lambda: library)
    monkeypatch.setattr(deep_gemm, "_why_unavailable", lambda device: None)
    return library
