"""Mends what Triton's interpreter gets wrong, so that the real kernels run in it unchanged."""

import numpy
import torch
import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

# The types that NumPy lacks: PyTorch's own, and the integers that the interpreter keeps them in.
_NARROW = {"bf16": (torch.bfloat16, numpy.uint16), "fp8e4nv": (torch.float8_e4m3fn, numpy.uint8)}


def _widened(handle):
    if handle.dtype.name not in _NARROW:
        return handle
    values = torch.from_numpy(numpy.array(handle.data)).view(_NARROW[handle.dtype.name][0])
    return TensorHandle(values.float().numpy(), tl.float32)


def _nvfp4(codes, scales):
    """`[rows, K]` values."""
    nibbles = numpy.stack([codes & 15, codes >> 4], -1).reshape(len(codes), -1)
    values = numpy.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])[nibbles & 7] * (-1.0) ** (nibbles >> 3)
    return values * _widened(scales).data.repeat(16, 1)


def _mend_dot_scaled():
    """The interpreter takes NVFP4's E4M3 scales for exponents."""
    own = getattr(InterpreterBuilder, "create_dot_scaled", None)  # 3.6 has none

    def dot_scaled(builder, left, left_scale, left_format, right, right_scale, *rest):
        if left_scale.dtype.name == "uint8":
            return own(builder, left, left_scale, left_format, right, right_scale, *rest)
        total = _nvfp4(left.data, left_scale) @ _nvfp4(right.data.T, right_scale).T + rest[-1].data
        return TensorHandle(total.astype(numpy.float32), tl.float32)

    InterpreterBuilder.create_dot_scaled = dot_scaled


def _patch_once_a_launch():
    """The interpreter patches all of `tl` again for each call of a function, which takes ms."""
    patch = interpreter._patch_lang

    def if_needed(function):
        is_moekits = function.__module__.startswith("moekit.")
        is_patched = not tl.core.is_builtin(tl.load)
        return interpreter._LangPatchScope() if is_moekits and is_patched else patch(function)

    interpreter._patch_lang = if_needed


def mend():
    _patch_once_a_launch()
    _mend_dot_scaled()
    cast, dot, convert = (
        InterpreterBuilder.cast_impl,
        InterpreterBuilder.create_dot,
        interpreter._implicit_cvt,
    )

    def cast_exactly(builder, source, kind, rounding=None):
        source = _widened(source)
        if kind.scalar.name not in _NARROW:
            return cast(builder, source, kind)
        dtype, storage = _NARROW[kind.scalar.name]
        values = torch.from_numpy(numpy.array(source.data, dtype=numpy.float32))
        if dtype == torch.float8_e4m3fn:
            values = values.clamp(-448, 448)  # the instruction saturates
        return TensorHandle(
            values.to(dtype).view(getattr(torch, storage.__name__)).numpy(), kind.scalar
        )

    InterpreterBuilder.cast_impl = InterpreterBuilder.create_fp_to_fp = cast_exactly
    InterpreterBuilder.create_dot = lambda builder, a, b, *rest: dot(
        builder, _widened(a), _widened(b), *rest
    )
    # The compiler reads the fields of a constexpr inside a record; the interpreter does not.
    interpreter._implicit_cvt = lambda value: (
        value.value if isinstance(value, tl.constexpr) else convert(value)
    )

    patch_tensor = interpreter._patch_lang_tensor

    def with_loop_bounds(tensor, scope):
        # NumPy 2.4 no longer turns an array of one value into an int.
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = with_loop_bounds

    # Here a constexpr times a tensor is a constexpr that holds a tensor, which Triton 3.8 refuses.
    to_tensor = TritonSemantic.to_tensor
    TritonSemantic.to_tensor = lambda semantic, value, *rest, **keywords: to_tensor(
        semantic, getattr(value, "value", value), *rest, **keywords
    )
