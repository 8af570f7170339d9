"""Who runs each layer's experts, and the line that says so. Importing this imports vLLM."""

import functools
from collections.abc import Callable
from typing import Any

from vllm import envs
from vllm.logger import init_logger
from vllm.model_executor.custom_op import PluggableLayer, op_registry_oot
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.model_loader import BaseModelLoader

from moekit.errors import MoEError
from moekit.integrations.vllm.limits import GPT_OSS, require_supported
from moekit.integrations.vllm.method import method_class
from moekit.integrations.vllm.routing import MoekitRunner

# Only loggers under vLLM's name reach its handlers.
logger = init_logger("vllm.moekit")


class MoekitRoutedExperts(RoutedExperts):  # type: ignore[misc]
    def _get_quant_method(self, prefix: str, quant_config: Any, moe_config: Any) -> Any:
        stock = super()._get_quant_method(prefix, quant_config, moe_config)
        name = type(stock).__name__
        try:
            require_supported(self, stock)
            method = method_class(name)(stock)
        except MoEError as reason:
            _say_left(name, str(reason))
            return stock
        format = str(method.storage.format or moe_config.in_dtype)
        logger.info_once("moekit runs the experts of %s (%s)", name, format)
        return method


def plug_in() -> None:
    if op_registry_oot.get("RoutedExperts") is MoekitRoutedExperts:
        return
    PluggableLayer.register_oot(MoekitRoutedExperts, name="RoutedExperts")
    if "MoERunner" not in op_registry_oot:  # another plug-in's runner keeps its routing
        PluggableLayer.register_oot(MoekitRunner, name="MoERunner")
    RoutedExperts.__new__ = staticmethod(_new_layer)
    BaseModelLoader.create_model = _noting_other_layers(BaseModelLoader.create_model)
    # vLLM keys its cache of compiled models by these variables. A model that it compiled for its
    # own kernels can pad the tokens to another width.
    envs.environment_variables["MOEKIT_VLLM"] = lambda: True


def _new_layer(cls: type, *arguments: Any, **keywords: Any) -> Any:
    """vLLM's registry matches a class by its name, so a model's own subclass would pass unseen.

    Those classes are defined in the models' modules, which are imported after the plug-ins.
    """
    name = cls.__name__
    if name not in op_registry_oot and not issubclass(cls, MoekitRoutedExperts):
        if name == GPT_OSS:
            stand_in = type(f"Moekit{name}", (MoekitRoutedExperts, cls), {})
            PluggableLayer.register_oot(stand_in, name=name)
        else:
            _say_left(name, "the model has its own class for them")
    return PluggableLayer.__new__(cls, *arguments, **keywords)


def _noting_other_layers(create_model: Callable[..., Any]) -> Callable[..., Any]:
    """Some MoE models, MiniCPM's among them, call kernels themselves and build no such layer."""

    @functools.wraps(create_model)
    def noting(loader: Any, vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
        model = create_model(loader, vllm_config, model_config, prefix)
        layers = (one for one in model.modules() if isinstance(one, RoutedExperts))
        if model_config.is_moe and next(layers, None) is None:
            _say_left(type(model).__name__, "none on this rank is in vLLM's RoutedExperts")
        return model

    return noting


def _say_left(owner: str, reason: str) -> None:
    logger.info_once("moekit leaves the experts of %s to vLLM: %s", owner, reason)
