"""Where each of vLLM's quantization methods keeps its weights, and in what format."""

from typing import Any, NamedTuple

from moekit.errors import MoEError
from moekit.formats.format import Format
from moekit.integrations.borrowing import block_format, integer_format
from moekit.integrations.vllm import conversions

PROJECTIONS = ("w13", "w2")


class Storage(NamedTuple):
    """A projection's tensors, by what follows "w13_" or "w2_" in their names."""

    format: Format | None
    data: str = "weight"
    scale: str | None = "weight_scale"
    global_scale: str | None = None
    zero_point: str | None = None
    # Given the layer and "w13" or "w2", it turns the loader's layout into the format's.
    convert: conversions.Conversion | None = None
    padding: int = 1  # a rank's intermediate size is rounded up to a multiple of this

    def names(self) -> list[str]:
        suffixes = (self.data, self.scale, self.global_scale, self.zero_point, "bias")
        return [f"{prefix}_{suffix}" for prefix in PROJECTIONS for suffix in suffixes if suffix]


def storage_of(method: Any) -> Storage:
    storage, moe = _by_class(method), method.moe
    if (format := storage.format) is None or type(method).__name__ == "GptOssMxfp4MoEMethod":
        return storage
    if is_interleaved(moe):
        raise MoEError("its quantized gate and up are interleaved")
    # vLLM itself refines or pads FP8 blocks that tensor parallelism would cut.
    rows, columns = format.group
    if rows == 1 and columns and (size := moe.intermediate_size_per_partition) % columns:
        raise MoEError(f"a rank's intermediate size of {size} cuts a scale group of {format}")
    return storage


def is_interleaved(moe: Any) -> bool:
    return moe.activation.value == "swigluoai"


def _by_class(method: Any) -> Storage:
    """By the exact class, since a subclass may store or compute anything."""
    match type(method).__name__:
        case "UnquantizedFusedMoEMethod":
            return Storage(None, scale=None)
        case "Fp8MoEMethod" if method.block_quant:
            return Storage(block_format(method.moe_block_shape), scale="weight_scale_inv")
        case "Fp8MoEMethod" | "ModelOptFp8MoEMethod":
            return Storage(Format("fp8-tensor"))
        case "CompressedTensorsW8A8Fp8MoEMethod" if method.block_quant:
            return Storage(block_format(method.weight_block_size))
        case "CompressedTensorsW8A8Fp8MoEMethod":
            per_channel = method.weight_quant.strategy == "channel"
            return Storage(Format("fp8-channel" if per_channel else "fp8-tensor"))
        case "ModelOptMxFp8FusedMoE" | "CompressedTensorsW8A8Mxfp8MoEMethod":
            return Storage(Format("mxfp8"))
        case "GptOssMxfp4MoEMethod":
            # Its loader gives a rank whole groups, and the kernels read two scales at a time.
            return Storage(Format("mxfp4"), padding=64)
        case "Mxfp4MoEMethod":
            return Storage(Format("mxfp4"))
        case "CompressedTensorsW4A4Mxfp4MoEMethod":
            return Storage(Format("mxfp4"), "weight_packed")
        case "ModelOptNvFp4FusedMoE" if method.quant_config.group_size == 16:
            if method.csf_scales:
                raise MoEError("its NVFP4 scales are compressed")
            return Storage(Format("nvfp4"), global_scale="weight_scale_2")
        case "CompressedTensorsW4A4Nvfp4MoEMethod":
            names = ("weight_packed", "weight_scale", "weight_scale_2")
            return Storage(Format("nvfp4"), *names, convert=conversions.invert_global_scale)
        case "CompressedTensorsW8A8Int8MoEMethod":
            return Storage(Format("int8"))
        case "CompressedTensorsWNA16MoEMethod" if method.weight_quant.actorder != "group":
            format = integer_format(method.num_bits, method.group_size, not method.symmetric)
            zeros = "weight_zero_point" if format.zero_points else None
            convert = conversions.compressed_tensors(format)
            return Storage(format, "weight_packed", zero_point=zeros, convert=convert)
        case "AutoGPTQMoEMethod":
            config = method.quant_config
            format = integer_format(config.weight_bits, config.group_size, not config.is_sym)
            if not (format.zero_points or config.desc_act):
                return Storage(format, "qweight", "scales", convert=conversions.gptq(format))
        case "AutoAWQMoEMethod" if method.quant_config.zero_point:
            format = integer_format(4, method.quant_config.group_size, zero_points=True)
            convert = conversions.awq(format)
            return Storage(format, "qweight", "scales", zero_point="qzeros", convert=convert)
    raise MoEError("moekit does not read the weights of this method")
