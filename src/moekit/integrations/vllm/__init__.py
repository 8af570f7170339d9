"""The vLLM plug-in. vLLM keeps loading, shared experts, transports and the sums across ranks."""

from moekit.integrations.switch import is_on


def register() -> None:
    """The entry point, which vLLM calls in each of its processes."""
    if is_on("MOEKIT_VLLM"):
        from moekit.integrations.vllm.layer import plug_in

        plug_in()
