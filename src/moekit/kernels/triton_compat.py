"""Every use of Triton's private parts. Each is probed, and a layer runs without any of them.

| Private part | For | Without it |
|---|---|---|
| `CUDABackend.make_ptx` | L2 hints, fewer barriers | Kernels are slower |
| `jit.serialize_specialization_data` | A host's compile hook | Triton's own serializer runs |
| `DependenciesFinder._update_hash` | Stable cache keys | Some kernels compile again |
| A compiled kernel's `run`, `function`, `packed_metadata` | Less host time | Triton launches it |
| An async compile's closure, `make_ir`, `launcher_cls` | A parallel warm-up | It is serial |
| Gluon's `_reinterpret`, `_keep_alive` | Shared memory | The kernel does not build; the next runs |

Triton's public hook for compiler stages does not serve for the first: a process has only one, and
setting it changes the cache key of every other library's kernels.
"""

import copy
import dataclasses
import importlib
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import triton
import triton.language as tl

Grid = tuple[int, int, int]
Launch = Callable[[Grid, tuple[Any, ...]], None]


def _find(module: str, *path: str) -> Any:
    """What the attributes in `path` lead to, or None if one of them is gone."""
    try:
        found = importlib.import_module(module)
    except ImportError:
        return None
    for name in path:
        found = getattr(found, name, None)
    return found


def rewrite_ptx(rewrite: Callable[[str], str]) -> None:
    """Pass all PTX through `rewrite`, which must leave other libraries' as it is."""
    backend = _find("triton.backends.nvidia.compiler", "CUDABackend")
    if (make_ptx := getattr(backend, "make_ptx", None)) is None:
        return

    def make_rewritten_ptx(*arguments: Any, **keywords: Any) -> Any:
        ptx = make_ptx(*arguments, **keywords)
        return rewrite(ptx) if isinstance(ptx, str) else ptx

    backend.make_ptx = make_rewritten_ptx


def _show_records_to_compile_hooks() -> None:
    """For a hook, such as vLLM's monitor of late compiles, Triton writes constants as JSON.

    A dataclass would raise there, and fail the launch.
    """
    jit = _find("triton.runtime.jit")
    if (serialize := getattr(jit, "serialize_specialization_data", None)) is None:
        return

    def plain(constant: Any) -> Any:
        value = getattr(constant, "value", constant)
        ours = dataclasses.is_dataclass(value) and type(value).__module__.startswith("moekit.")
        return repr(value) if ours else constant

    def with_records_as_text(*arguments: Any, **keywords: Any) -> Any:
        converted = [
            {key: plain(value) for key, value in one.items()} if isinstance(one, dict) else one
            for one in arguments
        ]
        return serialize(*converted, **keywords)

    jit.serialize_specialization_data = with_records_as_text


def _hash_callees_first() -> None:
    """Triton 3.6 puts a callee's constants in a kernel's key only if it has hashed that before.

    The key then depends on the order in which a process meets its kernels, and the cache misses.
    """
    finder = _find("triton.runtime.jit", "DependenciesFinder")
    if (update := getattr(finder, "_update_hash", None)) is None:
        return

    def in_order(caller: Any, callee: Any) -> None:
        if getattr(caller, "globals", {}).get("__name__", "").startswith("moekit."):
            _ = callee.cache_key
        update(caller, callee)

    finder._update_hash = in_order


_show_records_to_compile_hooks()
_hash_callees_first()


def direct_launch(compiled: Any, plain: Launch) -> Launch:
    """Launches of a kernel that has just run, on the device that it was loaded for.

    They skip Triton's look-up of the kernel. Where that is not possible, they are `plain`.
    """
    try:
        run, function, metadata = compiled.run, compiled.function, compiled.packed_metadata
        driver, hooks = triton.runtime.driver.active, triton.knobs.runtime
        device, stream_of = driver.get_current_device(), driver.get_current_stream
        _ = hooks.launch_enter_hook, hooks.launch_exit_hook
    except AttributeError:
        return plain

    def launch(grid: Grid, arguments: tuple[Any, ...]) -> None:
        enter, leave = hooks.launch_enter_hook, hooks.launch_exit_hook
        # A profiler's hooks need Triton's description of the launch. Their lists may be empty.
        if getattr(enter, "calls", enter) or getattr(leave, "calls", leave):
            plain(grid, arguments)
            return
        try:
            run(*grid, stream_of(device), function, metadata, None, None, None, *arguments)
        except TypeError:  # it takes other parameters, and has launched nothing
            plain(grid, arguments)

    return launch


class CompileJob(NamedTuple):
    """The arguments of `triton.compile`."""

    source: Any
    target: Any
    options: dict[str, Any]


class NotCachedError(Exception):
    """A kernel is not in Triton's cache on disk."""


def job_of(task: Callable[..., Any]) -> CompileJob:
    """From what `triton.AsyncCompileMode` gives its executor."""
    held = inspect.getclosurevars(task).nonlocals
    return CompileJob(held["src"], held["target"], vars(held["options"]))


def read_cached(job: CompileJob) -> Any:
    """The compiled kernel. It never compiles: Triton calls `make_ir` first when it has to."""

    def refuse(*_: Any) -> None:
        raise NotCachedError

    source = copy.copy(job.source)
    source.make_ir = refuse
    return triton.compile(source, job.target, job.options)


def build_host_code(compiled: Any) -> None:
    """Triton 3.6 runs a C compiler for each signature, at the first launch unless it is cached."""
    if (build := getattr(triton.runtime.driver.active, "launcher_cls", None)) is not None:
        build(compiled.src, compiled.metadata)


# Triton evaluates a jitted function's annotations, and Gluon may not import, so they are strings.
@triton.jit
def reinterpret(buffer: "Any", shape: tl.constexpr, layout: tl.constexpr) -> "Any":
    """Gluon's shared memory in another shape. Newer releases make this public."""
    if hasattr(buffer, "reinterpret"):
        view = buffer.reinterpret(buffer.dtype, shape, layout)
    else:
        view = buffer._reinterpret(buffer.dtype, shape, layout)
    return view


@triton.jit
def keep_alive(buffer: "Any") -> None:
    """Gluon does not reuse this shared memory before this point."""
    buffer._keep_alive()
