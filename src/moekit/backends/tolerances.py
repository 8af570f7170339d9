"""How far a backend's output may be from the reference's, as a relative L2 error."""

import torch

from moekit.backends.interface import Description
from moekit.formats.weights import format_of

# Where the backend quantizes no activations, by their dtype:
UNQUANTIZED = {torch.bfloat16: 1e-2, torch.float16: 2e-3, torch.float32: 1e-5}
# Where it may quantize them to the weights' element type, and the reference does not:
QUANTIZED = {"e4m3": 6e-2, "int8": 6e-2, "e2m1": 3e-1}
# Where both quantize them alike, and a last bit can tip a value into the next code:
_QUANTIZED_ALIKE = {"e4m3": 3e-2, "int8": 1e-2, "e2m1": 1e-1}


def error_bound(layer: Description, dtype: torch.dtype) -> float:
    if (named := layer.named_input_format) is not None:
        return _QUANTIZED_ALIKE[named.element]
    format = format_of(layer.up)
    if layer.options.input_format == "auto" and format and format.element in QUANTIZED:
        return QUANTIZED[format.element]
    return UNQUANTIZED[dtype]
