"""The table of model families, and the description of a model's MoE layers that a row yields.

Where a publisher's code and transformers differ, a row follows transformers, defaults included.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from moekit.activation import Activation
from moekit.checkpoints.config import JsonConfig
from moekit.errors import MoEError, require_choice

USUAL_NAMES = {"gate": "gate_proj", "up": "up_proj", "down": "down_proj"}
NUMBERED_NAMES = {"gate": "w1", "up": "w3", "down": "w2"}


@dataclass(frozen=True, kw_only=True)
class BlockLayout:
    """What a family's MoE block holds and how. Of several names, the publisher's is first."""

    blocks: tuple[str, ...] = ("mlp",)
    router: tuple[str, ...] = ("gate",)
    selection_bias: tuple[str, ...] = ()  # its names within the router
    fp32_router: bool = False
    biases: bool = False  # on the router and the routed experts
    gated: bool = True
    numbered: bool = False  # an expert's projections are published as w1, w3 and w2
    stacked_gate_up: tuple[str, ...] = ("experts.gate_up_proj",)
    stacked_down: tuple[str, ...] = ("experts.down_proj",)
    transposed: bool = False  # stacked weights are [experts, in, out]
    interleaved: bool = False  # stacked gate and up alternate by row, not by half
    weight_on_input: bool = False
    shared: str | None = None
    shared_gate: str | None = None
    latent: tuple[str, str] | None = None
    # How transformers calls the block: with the rows alone, with token ids, or for a pair.
    call: Literal["rows", "token ids", "with weights", "with logits"] = "rows"

    @property
    def projections(self) -> tuple[str, ...]:
        return ("gate", "up", "down") if self.gated else ("up", "down")

    def names(self, module: str, projection: str) -> list[str]:
        """The names that one expert's projection may have."""
        tables = (NUMBERED_NAMES, USUAL_NAMES) if self.numbered else (USUAL_NAMES,)
        return [f"{module}.{table[projection]}" for table in tables]


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """One model's MoE layers."""

    family: str
    layout: BlockLayout
    num_layers: int
    moe_layers: tuple[int, ...]
    hash_layers: tuple[int, ...]
    num_experts: int
    top_k: int
    rule: dict[str, Any]  # keywords of `Router`
    activation: Activation
    hidden_size: int
    latent_size: int  # 0 without latent projections
    intermediate_size: int
    shared_size: int
    dense_biases: bool  # on the shared expert and the latent projections
    vocabulary: int

    def shape(self, projection: str) -> tuple[int, int]:
        """`[out, in]` of one routed expert's matrix."""
        hidden, intermediate = self.latent_size or self.hidden_size, self.intermediate_size
        return (hidden, intermediate) if projection == "down" else (intermediate, hidden)

    def locate(self, name: str) -> tuple[int, str] | None:
        """For a name inside an MoE block: the layer's number, and the rest of the name."""
        match = LAYER_NAME.match(name)
        if (
            match
            and match["block"] in self.layout.blocks
            and int(match["layer"]) in self.moe_layers
        ):
            return int(match["layer"]), name[match.end() :]
        return None


LAYER_NAME = re.compile(
    r"(?:(?:model|language_model|backbone)\.)*layers\.(?P<layer>\d+)\.(?P<block>\w+)(?:\.|$)"
)


def _every_layer(config: JsonConfig) -> Sequence[int]:
    return range(config.integer("num_hidden_layers"))


def _after_dense(default: int) -> Callable[[JsonConfig], Sequence[int]]:
    return lambda config: _every_layer(config)[
        config.integer("first_k_dense_replace", default, least=0) :
    ]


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


def _softmax(renormalize: bool) -> Callable[[JsonConfig], dict[str, Any]]:
    return lambda config: {"renormalize": config.flag("norm_topk_prob", renormalize)}


def _sigmoid(scale: float, groups: int, kept: int) -> Callable[[JsonConfig], dict[str, Any]]:
    return lambda config: {
        "scoring": "sigmoid",
        "renormalize": config.flag("norm_topk_prob", True),
        "scale": config.number("routed_scaling_factor", scale),
        "groups": _groups(config.integer("n_group", groups), config.integer("topk_group", kept)),
    }


def _groups(count: int, kept: int) -> tuple[int, int] | None:
    return None if count == kept else (count, kept)


def _deepseek_v2_rule(config: JsonConfig) -> dict[str, Any]:
    method = config.text("topk_method", "greedy")
    require_choice(f"{config.origin}: topk_method", method, ("greedy", "group_limited_greedy"))
    rule = {"renormalize": False, "scale": config.number("routed_scaling_factor", 1.0)}
    if method == "greedy":
        return rule
    groups = _groups(config.integer("n_group"), config.integer("topk_group"))
    return {**rule, "groups": groups, "group_score": "max"}


def _deepseek_v4_rule(config: JsonConfig) -> dict[str, Any]:
    scoring = config.text("scoring_func", "sqrtsoftplus").replace("sqrtsoftplus", "sqrt-softplus")
    return {"scoring": scoring, "scale": config.number("routed_scaling_factor", 1.5)}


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


@dataclass(frozen=True, kw_only=True)
class ModelFamily:
    """A row of the table. Each function takes the language model's config."""

    name: str
    model_types: tuple[str, ...]
    layout: BlockLayout = BlockLayout()
    intermediate_key: str = "moe_intermediate_size"
    num_layers: Callable[[JsonConfig], int] = lambda config: config.integer("num_hidden_layers")
    moe_layers: Callable[[JsonConfig], Sequence[int]] = _every_layer
    hash_layers: Callable[[JsonConfig], Sequence[int]] = lambda config: ()
    rule: Callable[[JsonConfig], dict[str, Any]] = lambda config: {}
    activation: Callable[[JsonConfig], Activation] = lambda config: _activation(
        config, "hidden_act", "silu"
    )
    shared_size: Callable[[JsonConfig], int] = lambda config: 0
    dense_biases: Callable[[JsonConfig], bool] = lambda config: False


def _mlp_bias(config: JsonConfig) -> bool:
    return config.flag("mlp_bias", False)


_QWEN = BlockLayout(shared="shared_expert", shared_gate="shared_expert_gate")
_DEEPSEEK = BlockLayout(
    selection_bias=("e_score_correction_bias",), fp32_router=True, shared="shared_experts"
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
        rule=_softmax(renormalize=False),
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
        rule=_softmax(renormalize=False),
    ),
    ModelFamily(
        name="Qwen3-Next",
        model_types=("qwen3_next",),
        layout=_QWEN,
        moe_layers=_qwen_layers,
        rule=_softmax(renormalize=True),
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
        layout=BlockLayout(fp32_router=True, shared="shared_experts"),
        moe_layers=_after_dense(0),
        rule=_deepseek_v2_rule,
        shared_size=_shared_experts(2),
        dense_biases=_mlp_bias,
    ),
    ModelFamily(
        name="DeepSeek-V3",
        model_types=("deepseek_v3",),
        layout=_DEEPSEEK,
        moe_layers=_after_dense(3),
        rule=_sigmoid(scale=2.5, groups=8, kept=4),
        shared_size=_shared_experts(1),
    ),
    ModelFamily(
        name="DeepSeek-V4",
        model_types=("deepseek_v4",),
        layout=BlockLayout(
            blocks=("ffn", "mlp"),
            selection_bias=("bias", "e_score_correction_bias"),
            numbered=True,
            shared="shared_experts",
            call="token ids",
        ),
        hash_layers=_hash_layers,
        rule=_deepseek_v4_rule,
        activation=lambda config: _activation(
            config, "hidden_act", "silu", limit=config.number("swiglu_limit", 10.0)
        ),
        shared_size=_size("moe_intermediate_size"),
        dense_biases=_mlp_bias,
    ),
    ModelFamily(
        name="GLM-4.5",
        model_types=("glm4_moe",),
        layout=_DEEPSEEK,
        moe_layers=_after_dense(1),
        rule=_sigmoid(scale=1.0, groups=1, kept=1),
        shared_size=_shared_experts(1),
    ),
    ModelFamily(
        name="gpt-oss",
        model_types=("gpt_oss",),
        layout=BlockLayout(
            router=("router",), biases=True, transposed=True, interleaved=True, call="with weights"
        ),
        intermediate_key="intermediate_size",
        # Its hidden_act says "silu", which is not what it runs.
        activation=lambda config: Activation(
            "swiglu-oai",
            limit=config.number("swiglu_limit", 7.0),
            alpha=config.number("swiglu_alpha", 1.702),
        ),
    ),
    ModelFamily(
        name="Llama-4",
        model_types=("llama4", "llama4_text"),
        layout=BlockLayout(
            blocks=("feed_forward",),
            router=("router",),
            transposed=True,
            weight_on_input=True,
            shared="shared_expert",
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
            selection_bias=("e_score_correction_bias",),
            fp32_router=True,
            gated=False,
            stacked_gate_up=("experts.up_proj",),
            shared="shared_experts",
            latent=("fc1_latent_proj", "fc2_latent_proj"),
        ),
        num_layers=lambda config: len(_nemotron_kinds(config)),
        moe_layers=lambda config: [
            index for index, kind in enumerate(_nemotron_kinds(config)) if kind in ("E", "moe")
        ],
        rule=_sigmoid(scale=1.0, groups=1, kept=1),
        activation=lambda config: _activation(config, "mlp_hidden_act", "relu2"),
        shared_size=_size("moe_shared_expert_intermediate_size"),
        dense_biases=_mlp_bias,
    ),
)


def text_config(config: JsonConfig) -> JsonConfig:
    """The language model's settings, which a multimodal model nests."""
    return config if config.get("text_config") is None else config.section("text_config")


def describe(whole: JsonConfig) -> Architecture:
    model_type, config = whole.text("model_type"), text_config(whole)
    family = next((row for row in FAMILIES if model_type in row.model_types), None)
    if family is None and not any("expert" in key or "moe" in key for key in config.values):
        raise _dense(whole)
    if family is None:
        known = ", ".join(name for row in FAMILIES for name in row.model_types)
        raise whole.refusal("model_type", f"a family that moekit knows: {known}")
    layers, layout = tuple(family.moe_layers(config)), family.layout
    if not layers or config.get("num_experts") == 0:
        raise _dense(whole)
    hash_layers = tuple(family.hash_layers(config))
    return Architecture(
        family=family.name,
        layout=layout,
        num_layers=family.num_layers(config),
        moe_layers=layers,
        hash_layers=hash_layers,
        num_experts=config.integer("num_experts"),
        top_k=config.integer("num_experts_per_tok"),
        rule=family.rule(config),
        activation=family.activation(config),
        hidden_size=config.integer("hidden_size"),
        latent_size=config.integer("moe_latent_size", 0, least=0) if layout.latent else 0,
        intermediate_size=config.integer(family.intermediate_key),
        shared_size=family.shared_size(config),
        dense_biases=family.dense_biases(config),
        vocabulary=config.integer("vocab_size") if hash_layers else 0,
    )


def _dense(config: JsonConfig) -> MoEError:
    return MoEError(
        f"{config.origin} describes a dense {config.text('model_type')} model; "
        "expected one with MoE layers"
    )
