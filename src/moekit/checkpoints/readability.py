"""Whether transformers and vLLM can read the experts that moekit writes. They may not say so."""

from moekit.checkpoints.config import JsonConfig
from moekit.checkpoints.conversions import Conversions
from moekit.checkpoints.hosts import skeleton
from moekit.errors import MoEError
from moekit.formats.format import Format

_RELEASES = "transformers 5.17 to 5.27"


def vllm_caveat(family: str, format: Format, fp8_activations: bool) -> str | None:
    if family == "gpt-oss" and format.name != "mxfp4":
        return "vLLM 0.35 reads gpt-oss only in mxfp4, and may leave other experts unfilled"
    if format.name.startswith("fp8") and not fp8_activations:
        return "vLLM 0.35 refuses FP8 experts that were written without --fp8-activations"
    return None


def transformers_caveat(
    config: JsonConfig, format: Format, experts: list[str], others: list[str]
) -> str | None:
    """`experts` names one expert's weights in each layer, and `others` the plain tensors.

    transformers unpacks each expert as it stacks them. So it needs a rule that stacks them for the
    family, and it knows only some formats there.
    """
    model_type = config.text("model_type")
    if model_type.startswith("llama4"):
        # Here it builds a module for each expert, which compressed-tensors itself unpacks.
        in_bfloat16 = format.name in ("mxfp8", "mxfp4", "nvfp4")
        return f"{_RELEASES} runs {format} experts only in bfloat16" if in_bfloat16 else None
    try:
        hosts = [skeleton(config)]
        if config.get("text_config") is not None:
            hosts.append(skeleton(config, vision=True))
    except MoEError as error:
        return f"transformers may not read it ({error})"
    # A multimodal checkpoint has two classes, and its names need suit only one.
    rules = [Conversions(host) for host in hosts]
    if not all(any(_is_converted(one, name) for one in rules) for name in experts):
        return (
            f"transformers has no rule for packed {model_type} experts, and would load random "
            "ones in their place"
        )
    if format.name == "nvfp4":
        return f"{_RELEASES} drops the global scale of NVFP4 experts, and gives wrong weights"
    if format.name in ("fp8-block", "mxfp8") or format.zero_points:
        return f"{_RELEASES} cannot unpack {format} experts"
    if format.element != "e4m3":
        # It takes every weight that a rule splits or joins for a packed one.
        for name in others:
            if name.endswith(".weight") and any(_is_converted(one, name) for one in rules):
                return f"transformers may fail to convert {name} beside {format} experts"
    return None


def _is_converted(rules: Conversions, name: str) -> bool:
    destination = rules.destination(name)
    return destination is not None and destination.converter is not None
