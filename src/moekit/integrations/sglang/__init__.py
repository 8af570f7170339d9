"""The SGLang plug-in. It takes the place of the Triton runner's kernels, and of nothing else."""

import functools

from moekit.integrations.switch import is_on


def register() -> None:
    """The entry point, which SGLang calls in each of its processes."""
    if is_on("MOEKIT_SGLANG"):
        _add_hook()


@functools.cache
def _add_hook() -> None:
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    from moekit.integrations.sglang.runner import run

    target = "sglang.srt.layers.moe.moe_runner.runner.MoeRunner.run"
    HookRegistry.register(target, run, HookType.AROUND)
