"""From a kernel's Python to machine code in this process, through a cache on disk."""

import contextlib
import functools
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite
from llvmlite import binding

from moekit.kernels.cpu.isa import GENERIC, InstructionSet
from moekit.kernels.cpu.language import write_module

_DIGEST_BYTES = hashlib.sha256().digest_size

# Code is never unloaded, since any layer may hold its addresses.
_loaded: list[Any] = []


def compile_functions(isa: InstructionSet, **functions: Callable[..., None]) -> dict[str, int]:
    """Each function's address."""
    source, target = write_module(isa, functions), _target(isa)
    key = hashlib.sha256(repr((source, target, llvmlite.__version__)).encode()).hexdigest()
    code = _read(key)
    if code is None:
        code = object_code(source, *target)
        _write(key, code)
    library = binding.JITLibraryBuilder().add_object_img(code).add_current_process()
    for name in functions:
        library.export_symbol(name)
    linked = library.link(_linker(), f"{key}.{id(library)}")
    _loaded.append((library, linked))
    return {name: linked[name] for name in functions}


def object_code(source: str, triple: str, processor: str, features: str) -> bytes:
    """Optimise and compile IR for any target."""
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple(triple).create_target_machine(
        processor, features, opt=2, reloc="pic", codemodel="small"
    )
    module = binding.parse_assembly(source, binding.create_context())
    module.triple, module.data_layout = triple, str(machine.target_data)
    module.verify()
    # The kernels are already vectorised and unrolled, so those passes would only cost time.
    options = binding.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    passes = binding.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return machine.emit_object(module)


def _target(isa: InstructionSet) -> tuple[str, str, str]:
    triple = binding.get_process_triple()
    features = ("f16c",) if isa is GENERIC and triple.startswith("x86_64") else isa.features
    return triple, "", ",".join(f"+{feature}" for feature in features)


@functools.cache
def _linker() -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding.create_lljit_compiler()


def _folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "moekit" / "cpu"


def _read(key: str) -> bytes | None:
    """None also for a damaged file, which would crash the process if it ran."""
    try:
        stored = (_folder() / key).read_bytes()
    except (OSError, RuntimeError):  # the second is for a user with no home
        return None
    digest, code = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return code if hashlib.sha256(code).digest() == digest else None


def _write(key: str, code: bytes) -> None:
    """Where nothing can be written, each process compiles for itself."""
    with contextlib.suppress(OSError, RuntimeError):
        folder = _folder()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
            file.write(hashlib.sha256(code).digest() + code)
        os.replace(file.name, folder / key)
