"""The table of model families. A row gives fusion, and loading without transformers.

A row's defaults are transformers' own.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from moekit.activation import Activation
from moekit.checkpoints import routing_keys
from moekit.checkpoints.architecture import Architecture, BlockLayout
from moekit.checkpoints.config import JsonConfig
from moekit.checkpoints.routing_keys import RuleReader, grouped_rule, sigmoid_rule, softmax_rule
from moekit.errors import MoEError, require_number

LayerActivations = Callable[[JsonConfig], dict[int, Activation]]


def _every_layer(config: JsonConfig) -> Sequence[int]:
    return range(config.integer("num_hidden_layers"))


def _after_dense(default: int) -> Callable[[JsonConfig], Sequence[int]]:
    """The layers that a list marks, or else those after the first dense ones."""

    def find(config: JsonConfig) -> Sequence[int]:
        layers = _every_layer(config)
        marks = [kind == "sparse" for kind in config.sequence("mlp_layer_types", str)]
        if not marks and isinstance(config.get("moe_layer_freq"), list):
            marks = config.sequence("moe_layer_freq", int)
        if marks:
            return [index for index, mark in zip(layers, marks, strict=False) if mark]
        first = config.integer("first_k_dense_replace", default, least=0)
        step = config.integer("moe_layer_freq", 1)
        return [index for index in layers[first:] if index % step == 0]

    return find


def _step_layers(config: JsonConfig) -> Sequence[int]:
    listed = config.get("moe_layers_enum")
    if listed is None or config.get("mlp_layer_types"):
        return _after_dense(3)(config)
    numbers = {number.strip("[] ") for number in str(listed).split(",")}
    return [index for index in _every_layer(config) if str(index) in numbers]


def _gemma_layers(config: JsonConfig) -> Sequence[int]:
    return _every_layer(config) if config.flag("enable_moe_block", False) else ()


def _qwen_layers(config: JsonConfig) -> Sequence[int]:
    step, dense = config.integer("decoder_sparse_step", 1), config.sequence("mlp_only_layers", int)
    return [index for index in _every_layer(config)[step - 1 :: step] if index not in dense]


def _llama_layers(config: JsonConfig) -> Sequence[int]:
    if config.get("moe_layers") is not None:
        return config.sequence("moe_layers", int)
    step = config.integer("interleave_moe_layer_step", 1)
    return _every_layer(config)[step - 1 :: step]


def _nemotron_kinds(config: JsonConfig) -> Sequence[str]:
    return config.sequence("layers_block_type", str) or config.text("hybrid_override_pattern")


def _hash_layers(config: JsonConfig) -> Sequence[int]:
    if kinds := config.sequence("mlp_layer_types", str):
        return [index for index, kind in enumerate(kinds) if kind == "hash_moe"]
    return range(config.integer("num_hash_layers", 3, least=0))


def _activation(
    config: JsonConfig, key: str, default: str, limit: float | None = None
) -> Activation:
    kind = config.text(key, default)
    try:
        return Activation(kind, limit=limit)
    except MoEError as error:
        raise MoEError(f"{config.origin}: {key}: {error}") from None


def _shared_experts(default: int) -> Callable[[JsonConfig], int]:
    return lambda config: (
        config.integer("moe_intermediate_size")
        * config.integer("n_shared_experts", default, least=0)
    )


def _size(key: str) -> Callable[[JsonConfig], int]:
    return lambda config: config.integer(key, least=0)


def _swiglu_oai(config: JsonConfig) -> Activation:
    """The config's hidden_act may say "silu", which is not what these families run."""
    limit, alpha = config.number("swiglu_limit", 7.0), config.number("swiglu_alpha", 1.702)
    return Activation("swiglu-oai", limit=limit, alpha=alpha)


def _situ(config: JsonConfig) -> Activation:
    if config.text("hidden_act") != "situ":
        return _activation(config, "hidden_act", "silu")
    beta, limit = config.number("activation_situ_beta"), config.get("activation_situ_linear_beta")
    return Activation("situ", beta=beta, limit=limit)


def _step_limits(key: str) -> LayerActivations:
    def read(config: JsonConfig) -> dict[int, Activation]:
        limits = {index: one for index, one in enumerate(config.sequence(key, object)) if one}
        for limit in limits.values():
            require_number(f"{config.origin}: {key}", limit, positive=True)
        return {index: Activation("swiglu-step", limit=limit) for index, limit in limits.items()}

    return read


@dataclass(frozen=True, kw_only=True)
class ModelFamily:
    """A row of the table. Each function takes the language model's config."""

    name: str
    model_types: tuple[str, ...]
    layout: BlockLayout = field(default_factory=BlockLayout)
    applies: Callable[[JsonConfig], bool] = lambda config: True
    intermediate_key: str = "moe_intermediate_size"
    num_layers: Callable[[JsonConfig], int] = lambda config: config.integer("num_hidden_layers")
    moe_layers: Callable[[JsonConfig], Sequence[int]] = _every_layer
    hash_layers: Callable[[JsonConfig], Sequence[int]] = lambda config: ()
    rule: RuleReader = lambda config: {}
    # The routing that transformers runs for these keys, whatever the config says.
    host_assumes: Mapping[str, Any] = field(default_factory=dict)
    activation: Callable[[JsonConfig], Activation] = lambda config: _activation(
        config, "hidden_act", "silu"
    )
    routed_activations: LayerActivations = lambda config: {}
    shared_activations: LayerActivations = lambda config: {}
    norm_epsilon: Callable[[JsonConfig], float | None] = lambda config: None
    shared_size: Callable[[JsonConfig], int] = lambda config: 0
    dense_biases: Callable[[JsonConfig], bool] = lambda config: False


def _mlp_bias(config: JsonConfig) -> bool:
    return config.flag("mlp_bias", False)


_BIAS = "gate.e_score_correction_bias"
_QWEN = BlockLayout(shared=("shared_expert",), shared_gate="shared_expert_gate")
_DEEPSEEK = BlockLayout(selection_bias=(_BIAS,), fp32_router=True, shared=("shared_experts",))
_SIGMOID = {"scoring": "sigmoid"}
_DEEPSEEK_V3 = ModelFamily(
    name="DeepSeek-V3",
    model_types=("deepseek_v3",),
    layout=_DEEPSEEK,
    moe_layers=_after_dense(3),
    rule=grouped_rule(scale=2.5, groups=8, kept=4),
    host_assumes=_SIGMOID,
    shared_size=_shared_experts(1),
)
_MINIMAX = BlockLayout(
    blocks=("block_sparse_moe", "mlp"),
    selection_bias=("e_score_correction_bias", _BIAS),
    fp32_router=True,
    numbered=True,
)

FAMILIES = (
    ModelFamily(
        name="Mixtral",
        model_types=("mixtral",),
        layout=BlockLayout(blocks=("block_sparse_moe", "mlp"), numbered=True),
        intermediate_key="intermediate_size",
    ),
    ModelFamily(
        name="OLMoE",
        model_types=("olmoe",),
        intermediate_key="intermediate_size",
        rule=softmax_rule(renormalize=False),
    ),
    ModelFamily(
        name="GraniteMoE",
        model_types=("granitemoe",),
        layout=BlockLayout(
            blocks=("block_sparse_moe",),
            router=("router.layer", "router"),
            stacked_gate_up=("input_linear", "experts.gate_up_proj"),
            stacked_down=("output_linear", "experts.down_proj"),
        ),
        intermediate_key="intermediate_size",
    ),
    ModelFamily(
        name="Qwen3-MoE",
        model_types=("qwen3_moe",),
        moe_layers=_qwen_layers,
        rule=softmax_rule(renormalize=False),
    ),
    ModelFamily(
        name="Qwen3-VL",
        model_types=("qwen3_vl_moe", "qwen3_vl_moe_text"),
        layout=BlockLayout(transposed=None),
        moe_layers=_qwen_layers,
    ),
    ModelFamily(
        name="Qwen3-Next",
        model_types=("qwen3_next",),
        layout=_QWEN,
        moe_layers=_qwen_layers,
        rule=softmax_rule(renormalize=True),
        shared_size=_size("shared_expert_intermediate_size"),
    ),
    ModelFamily(
        name="Qwen3.5",
        model_types=("qwen3_5_moe", "qwen3_5_moe_text"),
        layout=_QWEN,
        shared_size=_size("shared_expert_intermediate_size"),
    ),
    ModelFamily(
        name="DeepSeek-V2",
        model_types=("deepseek_v2",),
        layout=BlockLayout(fp32_router=True, shared=("shared_experts",)),
        moe_layers=_after_dense(0),
        rule=routing_keys.deepseek_v2_rule,
        host_assumes={"scoring": "softmax", "renormalize": False},
        shared_size=_shared_experts(2),
        dense_biases=_mlp_bias,
    ),
    _DEEPSEEK_V3,
    replace(_DEEPSEEK_V3, name="DeepSeek-V3.2", model_types=("deepseek_v32",)),
    replace(_DEEPSEEK_V3, name="Kimi-K2", model_types=("kimi_k2", "kimi_k25")),
    replace(_DEEPSEEK_V3, name="GLM-5", model_types=("glm_moe_dsa",), rule=grouped_rule(2.5)),
    replace(
        _DEEPSEEK_V3,
        name="GLM-4.7-Flash",
        model_types=("glm4_moe_lite",),
        moe_layers=_after_dense(1),
        rule=grouped_rule(1.8),
    ),
    replace(
        _DEEPSEEK_V3,
        name="GLM-4.5",
        model_types=("glm4_moe",),
        moe_layers=_after_dense(1),
        rule=grouped_rule(1.0),
    ),
    ModelFamily(
        name="DeepSeek-V4",
        model_types=("deepseek_v4", "deepseek_ref"),
        layout=BlockLayout(
            blocks=("ffn", "mlp"),
            selection_bias=("gate.bias", _BIAS),
            fp32_router=True,
            numbered=True,
            shared=("shared_experts",),
            call="token ids",
        ),
        hash_layers=_hash_layers,
        rule=routing_keys.deepseek_v4_rule,
        activation=lambda config: _activation(
            config, "hidden_act", "silu", limit=config.number("swiglu_limit", 10.0)
        ),
        shared_size=_size("moe_intermediate_size"),
        dense_biases=_mlp_bias,
    ),
    ModelFamily(
        name="gpt-oss",
        model_types=("gpt_oss",),
        layout=BlockLayout(
            router=("router",), biases=True, transposed=True, interleaved=True, call="with weights"
        ),
        intermediate_key="intermediate_size",
        activation=_swiglu_oai,
    ),
    ModelFamily(
        name="Llama-4",
        model_types=("llama4", "llama4_text"),
        layout=BlockLayout(
            blocks=("feed_forward",),
            router=("router",),
            transposed=True,
            weight_on_input=True,
            shared=("shared_expert",),
            call="with logits",
        ),
        intermediate_key="intermediate_size",
        moe_layers=_llama_layers,
        rule=lambda config: {"scoring": "sigmoid", "renormalize": False},
        shared_size=_size("intermediate_size"),
    ),
    ModelFamily(
        name="Nemotron-3",
        model_types=("nemotron_h",),
        layout=BlockLayout(
            blocks=("mixer",),
            selection_bias=(_BIAS,),
            fp32_router=True,
            gated=False,
            stacked_gate_up=("experts.up_proj",),
            shared=("shared_experts",),
            latent=("fc1_latent_proj", "fc2_latent_proj"),
        ),
        num_layers=lambda config: len(_nemotron_kinds(config)),
        moe_layers=lambda config: [
            index for index, kind in enumerate(_nemotron_kinds(config)) if kind in ("E", "moe")
        ],
        rule=grouped_rule(scale=1.0),
        host_assumes=_SIGMOID,
        activation=lambda config: _activation(config, "mlp_hidden_act", "relu2"),
        shared_size=_size("moe_shared_expert_intermediate_size"),
        dense_biases=_mlp_bias,
    ),
    ModelFamily(
        name="MiniMax-M2",
        model_types=("minimax_m2",),
        layout=_MINIMAX,
        intermediate_key="intermediate_size",
        rule=lambda config: dict(_SIGMOID),
    ),
    ModelFamily(
        name="MiniMax-M3",
        model_types=("minimax_m3", "minimax_m3_vl", "minimax_m3_vl_text"),
        layout=replace(_MINIMAX, shared=("shared_experts",)),
        intermediate_key="intermediate_size",
        moe_layers=_after_dense(0),
        rule=sigmoid_rule(scale=2.0),
        activation=_swiglu_oai,
        shared_size=_size("shared_intermediate_size"),
    ),
    ModelFamily(
        name="MiMo-V2",
        model_types=("mimo_v2_flash",),
        layout=replace(_DEEPSEEK, shared=()),
        moe_layers=_after_dense(1),
        rule=grouped_rule(scale=1.0),
        host_assumes=_SIGMOID,
    ),
    ModelFamily(
        name="Laguna",
        model_types=("laguna",),
        applies=lambda config: not config.get("moe_router_logit_softcapping"),
        layout=BlockLayout(
            selection_bias=("experts.e_score_correction_bias", _BIAS),
            shared=("shared_expert", "shared_experts"),
        ),
        moe_layers=_after_dense(1),
        rule=sigmoid_rule(scale=1.0),
        shared_size=_size("shared_expert_intermediate_size"),
    ),
    ModelFamily(
        name="Step-3.7",
        model_types=("step3p7", "step3p5"),
        layout=BlockLayout(
            blocks=("moe", "mlp"),
            beside=("share_expert",),
            selection_bias=("router_bias", _BIAS),
            fp32_router=True,
            stacked_apart=("gate_proj", "up_proj"),
            stacked_down=("down_proj", "experts.down_proj"),
            shared=("share_expert", "shared_experts"),
        ),
        moe_layers=_step_layers,
        rule=sigmoid_rule(scale=1.0),
        routed_activations=_step_limits("swiglu_limits"),
        shared_activations=_step_limits("swiglu_limits_shared"),
        shared_size=_size("share_expert_dim"),
        dense_biases=_mlp_bias,
    ),
    ModelFamily(
        name="Gemma-4",
        model_types=("gemma4", "gemma4_text"),
        layout=BlockLayout(
            blocks=(),
            beside=("experts", "router"),
            router=("router.proj",),
            router_scales=("router.scale", "router.per_expert_scale"),
            call=None,
        ),
        moe_layers=_gemma_layers,
        activation=lambda config: _activation(config, "hidden_activation", "gelu_pytorch_tanh"),
        norm_epsilon=lambda config: config.number("rms_norm_eps", 1e-6),
    ),
    ModelFamily(
        name="Kimi-K3",
        model_types=("kimi_k3",),
        layout=replace(
            _DEEPSEEK,
            blocks=("block_sparse_moe", "mlp"),
            numbered=True,
            latent=("routed_expert_down_proj", "routed_expert_up_proj"),
            latent_norm="routed_expert_norm",
        ),
        moe_layers=_after_dense(1),
        rule=grouped_rule(scale=1.0),
        activation=_situ,
        norm_epsilon=lambda config: (
            config.number("rms_norm_eps") if config.flag("latent_moe_use_norm", False) else None
        ),
        shared_size=_shared_experts(1),
    ),
)


def text_config(config: JsonConfig) -> JsonConfig:
    """The language model's settings, which a multimodal model nests."""
    return config if config.get("text_config") is None else config.section("text_config")


def find_family(whole: JsonConfig) -> ModelFamily | None:
    model_type, config = whole.text("model_type"), text_config(whole)
    rows = (row for row in FAMILIES if model_type in row.model_types)
    return next((row for row in rows if row.applies(config)), None)


def describe(family: ModelFamily, whole: JsonConfig) -> Architecture:
    config, layout = text_config(whole), family.layout
    layers = tuple(family.moe_layers(config))
    if not layers or config.get("num_experts") == 0:
        raise dense_refusal(whole)
    hash_layers, rule = tuple(family.hash_layers(config)), family.rule(config)
    routing_keys.require_obeyed(config, rule, layout)
    if config.get("moe_router_dtype") == "float32" or config.get("need_fp32_gate"):
        layout = replace(layout, fp32_router=True)
    if whole.get("model_type") == "deepseek_ref" and config.get("routed_scaling_factor") is None:
        warnings.warn(
            f"{config.origin} has no routed_scaling_factor, so DeepSeek-V4-Flash's 1.5 is used; "
            "V4-Pro's is 2.5",
            stacklevel=2,
        )
    return Architecture(
        family=family.name,
        layout=layout,
        num_layers=family.num_layers(config),
        moe_layers=layers,
        hash_layers=hash_layers,
        num_experts=config.integer("num_experts"),
        top_k=config.integer("num_experts_per_tok"),
        rule=rule,
        activation=family.activation(config),
        routed_activations=family.routed_activations(config),
        shared_activations=family.shared_activations(config),
        norm_epsilon=family.norm_epsilon(config),
        hidden_size=config.integer("hidden_size"),
        latent_size=config.integer("moe_latent_size", 0, least=0) if layout.latent else 0,
        intermediate_size=config.integer(family.intermediate_key),
        shared_size=family.shared_size(config),
        dense_biases=family.dense_biases(config),
        vocabulary=config.integer("vocab_size") if hash_layers else 0,
    )


def mentions_experts(config: JsonConfig) -> bool:
    """Whether a key at any depth is about MoE layers, and switched on."""
    return any(
        mentions_experts(JsonConfig(config.origin, value))
        if isinstance(value, Mapping)
        else bool(value) and ("expert" in str(key) or "moe" in str(key))
        for key, value in config.values.items()
    )


def dense_refusal(config: JsonConfig) -> MoEError:
    return MoEError(
        f"{config.origin} describes a dense {config.text('model_type')} model; "
        "expected one with MoE layers"
    )
