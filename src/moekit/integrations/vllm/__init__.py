"""The vLLM plug-in. vLLM keeps loading, routing, shared experts and the sums across ranks."""

from moekit.integrations.switch import is_on


def register() -> None:
    """The entry point, which vLLM calls in each of its processes."""
    if not is_on("MOEKIT_VLLM"):
        return
    from vllm.model_executor.custom_op import PluggableLayer, op_registry_oot

    from moekit.integrations.vllm.layer import MoekitRoutedExperts

    if op_registry_oot.get("RoutedExperts") is not MoekitRoutedExperts:
        PluggableLayer.register_oot(MoekitRoutedExperts, name="RoutedExperts")
