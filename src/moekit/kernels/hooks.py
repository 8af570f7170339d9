"""Keeps Triton's compile hooks working on kernels whose constants are records.

For a hook, such as vLLM's monitor of late compiles, Triton writes a kernel's constants as JSON.
A dataclass would raise there, and fail the launch.
"""

import dataclasses
from typing import Any

from triton.runtime import jit

_serialize = jit.serialize_specialization_data


def _with_records_as_text(name: str, signature: Any, constants: dict[Any, Any], *rest: Any) -> str:
    def plain(constant: Any) -> Any:
        value = getattr(constant, "value", constant)
        ours = dataclasses.is_dataclass(value) and type(value).__module__.startswith("moekit.")
        return repr(value) if ours else constant

    return _serialize(name, signature, {key: plain(one) for key, one in constants.items()}, *rest)


jit.serialize_specialization_data = _with_records_as_text
