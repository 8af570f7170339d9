"""A notation for SIMD kernels: running a kernel's Python writes its LLVM IR.

A `Value` is a scalar or a vector that exists when the kernel runs. Python's own `if` and `for` act
while the IR is written, so they specialise and unroll; `when` and `loop` act when it runs.
Addresses are 64-bit integers, and count bytes.
"""

import contextlib
import ctypes
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, TypeAlias

from llvmlite import ir

from moekit.kernels.cpu.isa import InstructionSet

Type: TypeAlias = Any
Operand: TypeAlias = "Value | float"

I1, I8, I16, I32, I64 = map(ir.IntType, (1, 8, 16, 32, 64))
F16, F32, VOID, POINTER = ir.HalfType(), ir.FloatType(), ir.VoidType(), ir.PointerType()
CACHE_LINE = 64

_builder: ContextVar[Any] = ContextVar("builder")
_isa: ContextVar[InstructionSet] = ContextVar("isa")


def size_of(element: Type) -> int:
    return {F16: 2, F32: 4}.get(element) or element.width // 8


def _operator(integer: str, floating: str = "") -> Callable[["Value", Operand], "Value"]:
    def apply(left: "Value", right: Operand) -> "Value":
        instruction = getattr(_builder.get(), floating if left.is_float else integer)
        return Value(instruction(left.ir, left.like(right).ir))

    return apply


def _comparison(sign: str) -> Callable[["Value", Operand], "Value"]:
    def apply(left: "Value", right: Operand) -> "Value":
        compare = _builder.get().fcmp_ordered if left.is_float else _builder.get().icmp_signed
        return Value(compare(sign, left.ir, left.like(right).ir))

    return apply


class Value:
    """Comparisons are signed, and false for NaN. `>>`, `//` and `%` are unsigned."""

    def __init__(self, value: Any) -> None:
        self.ir = value
        self.lanes: int = getattr(value.type, "count", 0)  # 0 for a scalar
        self.element: Type = value.type.element if self.lanes else value.type
        self.is_float = self.element in (F16, F32)

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__, __truediv__ = _operator("sub", "fsub"), _operator("", "fdiv")
    __floordiv__, __mod__ = _operator("udiv"), _operator("urem")
    __and__, __or__ = _operator("and_"), _operator("or_")
    __lshift__, __rshift__ = _operator("shl"), _operator("lshr")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    equals, differs = map(_comparison, ("==", "!="))

    def __bool__(self) -> bool:
        raise TypeError("a Value is not known until the kernel runs; use `when` or `where`")

    def __getitem__(self, lane: "Value | int") -> "Value":
        return Value(_builder.get().extract_element(self.ir, _value(lane).ir))

    def like(self, other: Operand) -> "Value":
        """`other` with this value's lanes, and its element type if `other` is a number."""
        if not isinstance(other, Value):
            other = constant(other, self.element)
        return other.broadcast(self.lanes) if self.lanes and not other.lanes else other

    def broadcast(self, lanes: int) -> "Value":
        if isinstance(self.ir, ir.Constant):
            return Value(ir.VectorType(self.element, lanes)([self.ir] * lanes))
        return vector_of([self]).shuffle([0] * lanes)

    def shuffle(self, lanes: Sequence[int], other: "Value | None" = None) -> "Value":
        """The given lanes of this vector, which `other`'s follow."""
        second = self if other is None else other
        return Value(_builder.get().shuffle_vector(self.ir, second.ir, constant(lanes, I32).ir))

    def split(self, lanes: int) -> list["Value"]:
        return [self.shuffle(range(start, start + lanes)) for start in range(0, self.lanes, lanes)]

    def view(self, element: Type) -> "Value":
        """The same bits as another type."""
        lanes = self.lanes * size_of(self.element) // size_of(element)
        return Value(_builder.get().bitcast(self.ir, _shaped(element, lanes)))

    def to(self, element: Type, *, signed: bool = True) -> "Value":
        """The same numbers as another type."""
        if element == self.element:
            return self
        wider = size_of(element) > size_of(self.element)
        if element in (F16, F32):
            name = ("fpext" if wider else "fptrunc") if self.is_float else "sitofp"
        else:
            name = ("sext" if signed else "zext") if wider else "trunc"
        return Value(getattr(_builder.get(), name)(self.ir, _shaped(element, self.lanes)))


class Variable:
    """A value that `loop` and `when` bodies can change. LLVM keeps it in a register."""

    def __init__(self, initial: Operand) -> None:
        self._initial = _value(initial)
        self._slot = _allocate(self._initial.ir.type)
        self.value = self._initial

    @property
    def value(self) -> Value:
        return Value(_builder.get().load(self._slot))

    @value.setter
    def value(self, value: Operand) -> None:
        _builder.get().store(self._initial.like(value).ir, self._slot)


def _shaped(element: Type, lanes: int) -> Type:
    return ir.VectorType(element, lanes) if lanes else element


def _value(operand: Operand) -> Value:
    return operand if isinstance(operand, Value) else constant(operand)


def _allocate(type: Type) -> Any:
    with _builder.get().goto_entry_block():
        return _builder.get().alloca(type)


def constant(numbers: float | Sequence[float], element: Type = I64) -> Value:
    if isinstance(numbers, Sequence):
        return Value(ir.VectorType(element, len(numbers))([element(one) for one in numbers]))
    return Value(element(numbers))


def zeros(lanes: int, element: Type = F32) -> Value:
    return constant([0] * lanes, element)


def vector_of(scalars: Sequence[Value]) -> Value:
    vector = ir.VectorType(scalars[0].element, len(scalars))(None)
    for lane, scalar in enumerate(scalars):
        vector = _builder.get().insert_element(vector, scalar.ir, I32(lane))
    return Value(vector)


def concatenate(vectors: Sequence[Value]) -> Value:
    """Of a power of two of vectors."""
    if len(vectors) == 1:
        return vectors[0]
    half = len(vectors) // 2
    left, right = concatenate(vectors[:half]), concatenate(vectors[half:])
    return left.shuffle(range(2 * left.lanes), right)


def where(condition: Value, chosen: Operand, otherwise: Operand) -> Value:
    model = chosen if isinstance(chosen, Value) else _value(otherwise)
    return Value(
        _builder.get().select(condition.ir, model.like(chosen).ir, model.like(otherwise).ir)
    )


def at_most(value: Value, limit: Operand) -> Value:
    """NaN stays NaN."""
    return where(value > limit, limit, value)


def at_least(value: Value, limit: Operand) -> Value:
    return where(value < limit, limit, value)


def ceil_div(value: Value, divisor: "Value | int") -> Value:
    return (value + divisor - 1) // divisor


def intrinsic(name: str, returns: Type, *arguments: Value) -> Value:
    module, operands = _builder.get().module, [argument.ir for argument in arguments]
    signature = ir.FunctionType(returns, [operand.type for operand in operands])
    function = module.globals.get(name) or ir.Function(module, signature, name)
    return Value(_builder.get().call(function, operands))


def multiply_add(a: Value, b: Operand, c: Operand) -> Value:
    return intrinsic(f"llvm.fmuladd.v{a.lanes}f32", a.ir.type, a, a.like(b), a.like(c))


def instruction_set() -> InstructionSet:
    return _isa.get()


# Control flow


def loop(start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
    """`range` at run time. The body is written once, and must not `break`."""
    index = Variable(start)
    for _ in repeat_while(lambda: index.value < stop):
        yield index.value
        index.value += step


def repeat_while(condition: Callable[[], Value]) -> Iterator[None]:
    builder = _builder.get()
    test, body, after = (builder.append_basic_block() for _ in range(3))
    builder.branch(test)
    builder.position_at_end(test)
    builder.cbranch(condition().ir, body, after)
    builder.position_at_end(body)
    yield
    builder.branch(test)
    builder.position_at_end(after)


def when(condition: Value) -> contextlib.AbstractContextManager[None]:
    return _builder.get().if_then(condition.ir)


def either(condition: Value) -> Iterator[bool]:
    """A branch with a body for each side: it yields True for one and False for the other."""
    with _builder.get().if_else(condition.ir) as sides:
        for outcome, side in zip((True, False), sides, strict=True):
            with side:
                yield outcome


def call(function: Value, *arguments: Operand) -> None:
    """Call the function at an address."""
    signature = ir.FunctionType(VOID, [I64] * len(arguments))
    callee = _builder.get().inttoptr(function.ir, signature.as_pointer())
    _builder.get().call(callee, [_value(argument).ir for argument in arguments])


def function(body: Callable[..., None]) -> Value:
    """The address of `body` as a native function, whose arguments are 64-bit integers."""
    return Value(_builder.get().ptrtoint(_define(_builder.get().module, body), I64))


def _define(module: Any, body: Callable[..., None], name: str | None = None) -> Any:
    private = f"private.{body.__name__}"
    if name is None and private in module.globals:
        return module.globals[private]
    signature = ir.FunctionType(VOID, [I64] * len(inspect.signature(body).parameters))
    defined = ir.Function(module, signature, name or private)
    defined.linkage = "" if name else "internal"
    defined.attributes.add("nounwind")
    token = _builder.set(ir.IRBuilder(defined.append_basic_block()))
    try:
        body(*map(Value, defined.args))
        _builder.get().ret_void()
    finally:
        _builder.reset(token)
    return defined


def write_module(isa: InstructionSet, functions: dict[str, Callable[..., None]]) -> str:
    """The IR of a module that exports `functions`."""
    module, token = ir.Module(), _isa.set(isa)
    try:
        for name, body in functions.items():
            _define(module, body, name)
    finally:
        _isa.reset(token)
    return str(module)


# Memory


def pointer(address: Value) -> Value:
    return Value(_builder.get().inttoptr(address.ir, POINTER))


def stack(size: int) -> Value:
    """The address of `size` bytes, which last until the function returns."""
    slot = _allocate(ir.ArrayType(I8, size))
    slot.align = CACHE_LINE
    return Value(_builder.get().ptrtoint(slot, I64))


def load(address: Value, element: Type, lanes: int = 0) -> Value:
    return Value(_builder.get().load(pointer(address).ir, typ=_shaped(element, lanes), align=1))


def store(address: Value, value: Value) -> None:
    _builder.get().store(value.ir, pointer(address).ir, align=1)


def load_first(address: Value, count: Value, fill: Value) -> Value:
    """`fill`, with its first `count` lanes from memory. No other byte is read."""
    element, lanes = fill.element, fill.lanes
    if instruction_set().has("avx512bw"):
        mask = constant(range(lanes), I32) < at_most(count, lanes).to(I32)
        name = f"llvm.masked.load.v{lanes}{element.intrinsic_name}.p0"
        return intrinsic(name, fill.ir.type, pointer(address), constant(1, I32), mask, fill)
    copy = stack(lanes * size_of(element))
    store(copy, fill)
    _copy(address, copy, at_most(count, lanes), element)
    return load(copy, element, lanes)


def store_first(address: Value, count: Value, value: Value) -> None:
    """Store the first `count` lanes."""
    copy = stack(value.lanes * size_of(value.element))
    store(copy, value)
    _copy(copy, address, at_most(count, value.lanes), value.element)


def _copy(source: Value, target: Value, count: Value, element: Type) -> None:
    for offset in loop(0, count * size_of(element), size_of(element)):
        store(target + offset, load(source + offset, element))


def prefetch(address: Value, *, level: int, write: bool = False) -> None:
    """A hint to bring a line into that level of the cache. Any address is safe."""
    options = (constant(number, I32) for number in (int(write), 4 - level, 1))
    intrinsic("llvm.prefetch.p0", VOID, pointer(address), *options)


def atomic_add(address: Value, amount: Operand) -> Value:
    """The 64-bit integer that was there before."""
    add = _builder.get().atomic_rmw("add", pointer(address).ir, _value(amount).ir, "monotonic")
    return Value(add)


class Fields:
    """The 64-bit fields of a ctypes structure in memory, read here and now."""

    def __init__(self, structure: type[ctypes.Structure], address: Value) -> None:
        self._addresses = {
            name: address + getattr(structure, name).offset for name, *_ in structure._fields_
        }
        # LLVM drops the loads that are not used.
        self._values = {name: load(place, I64) for name, place in self._addresses.items()}

    def __getattr__(self, name: str) -> Value:
        return self._values[name]

    def address_of(self, name: str) -> Value:
        return self._addresses[name]
