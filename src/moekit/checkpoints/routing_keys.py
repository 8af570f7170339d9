"""A config's routing keys, as keywords of `Router`. Each key is obeyed or refused."""

from collections.abc import Callable
from typing import Any

from moekit.checkpoints.architecture import BlockLayout
from moekit.checkpoints.config import JsonConfig
from moekit.errors import MoEError, require_choice
from moekit.routing import scoring_name

RouterKeywords = dict[str, Any]
RuleReader = Callable[[JsonConfig], RouterKeywords]


def softmax_rule(*, renormalize: bool) -> RuleReader:
    return lambda config: {"renormalize": _renormalize(config, renormalize)}


def sigmoid_rule(scale: float) -> RuleReader:
    """Renormalized, and with no groups."""
    return lambda config: {"scoring": "sigmoid", "scale": _scale(config, scale)}


def grouped_rule(scale: float, groups: int = 1, kept: int = 1) -> RuleReader:
    """DeepSeek-V3's, with a family's defaults."""

    def read(config: JsonConfig) -> RouterKeywords:
        if groups != kept:
            _refuse_null(config, "n_group", groups)
            _refuse_null(config, "topk_group", kept)
        return {
            "scoring": _scoring(config, "sigmoid"),
            "renormalize": _renormalize(config, True),
            "scale": _scale(config, scale),
            "groups": _groups(
                config.integer("n_group", groups), config.integer("topk_group", kept)
            ),
        }

    return read


def deepseek_v2_rule(config: JsonConfig) -> RouterKeywords:
    rule: RouterKeywords = {
        "scoring": _scoring(config, "softmax"),
        "renormalize": _renormalize(config, False),
        "scale": _scale(config, 1.0),
    }
    if rule["renormalize"] and rule["scale"] != 1:
        # DeepSeek's code then drops the factor, and the servers keep it.
        raise config.refusal("norm_topk_prob", "false, unless routed_scaling_factor is 1")
    if config.text("topk_method", "greedy") != "group_limited_greedy":
        return rule
    groups = _groups(config.integer("n_group"), config.integer("topk_group"))
    return {**rule, "groups": groups, "group_score": "max"}


def deepseek_v4_rule(config: JsonConfig) -> RouterKeywords:
    return {"scoring": _scoring(config, "sqrtsoftplus"), "scale": _scale(config, 1.5)}


def require_obeyed(config: JsonConfig, rule: RouterKeywords, layout: BlockLayout) -> None:
    """Refuse a key that the family's rule did not read, and that asks for another routing."""
    scoring = rule.get("scoring", "softmax")
    if _scoring(config, scoring) != scoring:
        raise config.refusal("scoring_func", f"{scoring!r}, which this family's router uses")
    followed = {
        "norm_topk_prob": rule.get("renormalize", True),
        "routed_scaling_factor": rule.get("scale", 1.0),
        "use_routing_bias": bool(layout.selection_bias),
        "moe_apply_router_weight_on_input": layout.weight_on_input,
        "moe_router_logit_softcapping": 0,
    }
    for key, value in followed.items():
        if config.get(key, value) != value:
            raise config.refusal(key, f"{value!r}, which this family's router uses")
    methods = ("noaux_tc",) if layout.selection_bias else ("greedy", "group_limited_greedy")
    require_choice(f"{config.origin}: topk_method", config.get("topk_method", methods[0]), methods)
    if config.get("topk_method") != "greedy" and "groups" not in rule:
        count = config.integer("n_group", 1, least=0)
        if count > 1 and config.get("topk_group", count) != count:
            raise config.refusal("n_group", "1, as this family's router has no groups")


def _scoring(config: JsonConfig, default: str) -> str:
    try:
        return scoring_name(config.get("scoring_func", default))
    except MoEError as error:
        raise MoEError(f"{config.origin}: scoring_func: {error}") from None


def _renormalize(config: JsonConfig, default: bool) -> bool:
    if default:
        _refuse_null(config, "norm_topk_prob", default)
    return config.flag("norm_topk_prob", default)


def _scale(config: JsonConfig, default: float) -> float:
    if default != 1:
        _refuse_null(config, "routed_scaling_factor", default)
    return config.number("routed_scaling_factor", default)


def _refuse_null(config: JsonConfig, key: str, default: object) -> None:
    """A null can mean "off", which is not what the family's default means."""
    if key in config.values and config.get(key) is None:
        raise config.refusal(key, f"a value, or no such key for the default of {default!r}")


def _groups(count: int, kept: int) -> tuple[int, int] | None:
    return None if count == kept else (count, kept)
