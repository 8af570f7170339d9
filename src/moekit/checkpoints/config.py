"""A checkpoint's JSON files, with lookups that name the key they refuse."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moekit.errors import MoEError, require_integer, require_number

# Spellings of one setting. Any of them answers a lookup of any other.
_ALIASES = (
    ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"),
    (
        *("num_experts_per_tok", "num_experts_per_token", "experts_per_token"),
        *("top_k_experts", "moe_top_k"),
    ),
    (
        *("scoring_func", "score_func", "score_function"),
        *("moe_router_activation", "moe_router_activation_func"),
    ),
    ("norm_topk_prob", "moe_renormalize", "norm_expert_weight", "route_norm"),
    (
        *("routed_scaling_factor", "route_scale"),
        *("moe_routed_scaling_factor", "moe_router_scaling_factor"),
    ),
    ("n_group", "num_expert_group", "n_expert_groups"),
    ("topk_group", "n_limited_groups"),
    ("use_routing_bias", "use_moe_router_bias"),
    ("n_shared_experts", "num_shared_experts"),
    ("share_expert_dim", "share_expert_dims"),
    ("moe_latent_size", "routed_expert_hidden_size"),
    ("layers_block_type", "layer_types"),
    ("dtype", "torch_dtype"),
    ("quantization_config", "compression_config"),
    ("bits", "w_bit"),
    ("group_size", "q_group_size"),
)
# The most that a size may be, by the end of its key. Each is far above any published model's.
_LIMITS = {
    ("layers",): 10_000,
    ("experts", "experts_per_tok", "heads"): 65_536,
    ("vocab_size",): 2**28,
    ("hidden_size", "intermediate_size", "latent_size", "_dim", "_rank"): 2**20,
}


@dataclass(frozen=True)
class JsonConfig:
    """One JSON object. A null counts as an absent key; a lookup with no default needs the key."""

    origin: str
    values: Mapping[str, Any]

    def get(self, key: str, default: Any = None) -> Any:
        spellings = next((names for names in _ALIASES if key in names), (key,))
        found = [
            (name, value) for name in spellings if (value := self.values.get(name)) is not None
        ]
        if any(value != found[0][1] for _, value in found[1:]):
            both = " and ".join(f"{name} is {value!r}" for name, value in found)
            raise MoEError(f"{self.origin}: {both}; expected them to agree")
        return found[0][1] if found else default

    def integer(self, key: str, default: int | None = None, *, least: int = 1) -> int:
        value = self._required(key, default)
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        require_integer(f"{self.origin}: {key}", value, least=least)
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self._required(key, default)
        require_number(f"{self.origin}: {key}", value)
        return value

    def flag(self, key: str, default: bool) -> bool:
        value = self._required(key, default)
        if value not in (True, False):
            raise self.refusal(key, "true or false")
        return bool(value)

    def text(self, key: str, default: str | None = None) -> str:
        value = self._required(key, default)
        if not isinstance(value, str):
            raise self.refusal(key, "a string")
        return value

    def sequence(self, key: str, kind: type) -> list[Any]:
        value = self.get(key, [])
        if not isinstance(value, list | tuple) or not all(isinstance(one, kind) for one in value):
            raise self.refusal(key, f"a list of {kind.__name__}")
        return list(value)

    def section(self, key: str) -> "JsonConfig":
        value = self.get(key, {})
        if not isinstance(value, Mapping):
            raise self.refusal(key, "an object")
        return JsonConfig(f"{self.origin}: {key}", value)

    def without(self, *keys: str) -> dict[str, Any]:
        """A copy of the values that has none of `keys`, at any depth."""
        return {
            key: self.section(key).without(*keys) if isinstance(value, Mapping) else value
            for key, value in self.values.items()
            if key not in keys
        }

    def require_sane_sizes(self) -> None:
        """Refuse a size that would fill the memory before any tensor could contradict it."""
        for key, value in self.values.items():
            if isinstance(value, Mapping):
                JsonConfig(f"{self.origin}: {key}", value).require_sane_sizes()
            for endings, limit in _LIMITS.items():
                if str(key).endswith(endings) and isinstance(value, int | float) and value > limit:
                    raise MoEError(f"{self.origin}: {key} is {value}; expected at most {limit}")

    def refusal(self, key: str, expected: str) -> MoEError:
        return MoEError(f"{self.origin}: {key} is {self.get(key)!r:.80}; expected {expected}")

    def _required(self, key: str, default: Any) -> Any:
        if (value := self.get(key, default)) is None:
            raise MoEError(f"{self.origin} has no {key}")
        return value


def read_config(path: Path) -> JsonConfig:
    def without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        values = dict(pairs)
        for key, value in pairs:
            if values[key] is not value and values[key] != value:
                raise ValueError(f"{key} is given twice, with different values")
        return values

    try:
        # From bytes, json detects UTF-8, UTF-16 and their byte order marks.
        values = json.loads(path.read_bytes(), object_pairs_hook=without_conflicts)
    except OSError as error:
        raise MoEError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise MoEError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(values, dict):
        raise MoEError(f"{path} holds a {type(values).__name__}; expected a JSON object")
    return JsonConfig(str(path), values)
