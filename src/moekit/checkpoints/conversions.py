"""From a checkpoint's names to a transformers model's, by transformers' own conversion rules."""

import re
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from moekit.checkpoints.architecture import USUAL_NAMES, Stacking
from moekit.checkpoints.stored import join_name
from moekit.errors import MoEError

_ONE_EXPERT = re.compile(r"(?P<block>.*\.)experts\.(?P<expert>\d+)\.(?P<module>\w+)\.(?P<part>\w+)")
_PROJECTIONS = {"gate_up_proj": ("gate", "up"), "up_proj": ("up",), "down_proj": ("down",)}


class Destination(NamedTuple):
    """The model's tensor that a stored one fills, and the rule that reshapes it on the way."""

    name: str
    converter: Any = None
    position: int = 0  # of the stored tensor, among those that the converter joins


def host_tensors(host: torch.nn.Module) -> dict[str, torch.Tensor]:
    """By the names that they have without PEFT. `state_dict()` would copy repacked experts."""
    pairs = (
        *host.named_parameters(remove_duplicate=False),
        *host.named_buffers(remove_duplicate=False),
    )
    return {without_wrappers(name): tensor for name, tensor in pairs}


def without_wrappers(path: str) -> str:
    """PEFT moves a module that it wraps into a child of the wrapper."""
    return path.replace(".base_layer", "")


class Conversions:
    def __init__(self, host: Any) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping

        rules: list[Any] = get_model_conversion_mapping(host)
        self._renamings = [rule for rule in rules if not hasattr(rule, "operations")]
        self._converters = [rule for rule in rules if hasattr(rule, "operations")]
        self._prefix = host.base_model_prefix
        self._names = dict.fromkeys(host_tensors(host), True)

    def destination(self, name: str) -> Destination | None:
        from transformers.core_model_loading import rename_source_key

        found, pattern = rename_source_key(
            name, self._renamings, self._converters, self._prefix, self._names
        )
        if found not in self._names:
            return Destination(name) if name in self._names else None
        if pattern is None:
            return Destination(found)
        converter = next(rule for rule in self._converters if pattern in rule.source_patterns)
        return Destination(found, converter, converter.source_patterns.index(pattern))


class ExpertNames:
    """Finds routed experts' tensors, packed or not, and gives them the names of `BlockLayout`.

    Args:
        paths: the experts module of each layer.
        stacking: how those modules hold their weights.
    """

    def __init__(
        self, conversions: Conversions, paths: Mapping[int, str], stacking: Mapping[int, Stacking]
    ) -> None:
        self._conversions, self._stacking = conversions, stacking
        self._layers = {path: index for index, path in paths.items()}
        self._projections: dict[tuple[str, str], tuple[int, str] | None] = {}

    def locate(self, name: str) -> tuple[int, str] | None:
        if match := _ONE_EXPERT.fullmatch(name):
            # All experts of a layer have the same answer, and there can be a thousand.
            if (key := (match["block"], match["module"])) not in self._projections:
                self._projections[key] = self._projection(*key)
            if (found := self._projections[key]) is None:
                return None
            return found[0], f"experts.{match['expert']}.{USUAL_NAMES[found[1]]}.{match['part']}"
        if (stacked := self._stacked(name)) is None:
            return None
        index, parameter, part, destination = stacked
        if destination.converter is not None and _effect(destination.converter) == "concatenate":
            parameter = USUAL_NAMES[_PROJECTIONS[parameter][destination.position]]
        return index, join_name(f"experts.{parameter}", part)

    def stacking(self, name: str) -> Stacking | None:
        """How a stored tensor of all the experts is laid out."""
        if (stacked := self._stacked(name)) is None:
            return None
        index, _, _, (_, converter, _) = stacked
        held, effect = self._stacking[index], converter and _effect(converter)
        if effect in (None, "keep") or (effect == "concatenate" and not any(held)):
            return held
        if effect == "transpose" and not any(held):
            is_either = any(getattr(one, "check_dims", False) for one in converter.operations)
            return Stacking(None if is_either else True, False)
        if effect == "deinterleave" and not any(held):
            return Stacking(False, True)
        raise _unknown(name, converter)

    def _find(self, name: str) -> tuple[int, str, Destination] | None:
        if (destination := self._conversions.destination(name)) is not None:
            path, _, parameter = destination.name.rpartition(".")
            if path in self._layers and parameter in _PROJECTIONS:
                return self._layers[path], parameter, destination
        return None

    def _projection(self, block: str, module: str) -> tuple[int, str] | None:
        found = self._find(name := f"{block}experts.0.{module}.weight")
        if found is not None and found[2].converter is not None:
            index, parameter, (_, converter, position) = found
            if _effect(converter) != "stack" or any(self._stacking[index]):
                raise _unknown(name, converter)
            return index, _PROJECTIONS[parameter][position]
        # Quantizers unstack experts under the usual names, where transformers has no rule for it.
        projection = next((key for key, usual in USUAL_NAMES.items() if usual == module), None)
        if projection is not None and (found := self._find(f"{block}experts.down_proj")):
            return found[0], projection
        return None

    def _stacked(self, name: str) -> tuple[int, str, str, Destination] | None:
        for weight, part in _readings(name):
            if found := self._find(weight):
                return found[0], found[1], part, found[2]
        return None


def _readings(name: str) -> Iterator[tuple[str, str]]:
    """Each plain weight that `name` could be a part of, such as its scale, and that part."""
    module, _, last = name.rpartition(".")
    for cut in re.finditer("_", last):
        yield f"{module}.{last[: cut.start()]}", last[cut.end() :]
    yield name, "weight"
    yield f"{module}.weight", last
    yield module, last


def _effect(converter: Any) -> str:
    """What a rule does to a tensor, judged by running it on distinct numbers."""
    patterns = converter.source_patterns
    first, second = torch.arange(96.0, device="cpu").view(2, 2, 4, 6)
    trials: list[tuple[str, list[list[torch.Tensor]], torch.Tensor]]
    if "*" in patterns[0]:
        given = [first, second][: len(patterns)]
        trials = [("stack", [list(one) for one in given], torch.cat(given, 1))]
    else:
        trials = [("concatenate", [[first], [second]], torch.cat([first, second], 1))]
        trials = trials if len(patterns) == 2 else []
        trials += [
            ("keep", [[first]], first),
            ("transpose", [[first]], first.mT),
            ("deinterleave", [[first]], torch.cat([first[:, 0::2], first[:, 1::2]], 1)),
        ]
    for effect, given_tensors, expected in trials:
        found = _converted(converter, dict(zip(patterns, given_tensors, strict=False)))
        if len(found) == 1 and torch.equal(found[0], expected):
            return effect
    return "unknown"


def _converted(converter: Any, tensors: dict[str, Any]) -> list[torch.Tensor]:
    # A rule that transposes only a tensor of the wrong shape is told that every shape is wrong.
    model = SimpleNamespace(get_parameter=lambda name: torch.empty(0))
    try:
        for operation in converter.operations:
            tensors = operation.convert(
                tensors,
                source_patterns=converter.source_patterns,
                target_patterns=converter.target_patterns,
                full_layer_name="",
                model=model,
                config=None,
            )
    except Exception:  # a rule that needs more than its tensors does more than rearrange them
        return []
    return list(tensors.values())


def _unknown(name: str, converter: Any) -> MoEError:
    steps = " and ".join(type(operation).__name__ for operation in converter.operations)
    return MoEError(
        f"transformers converts tensor {name} by {steps}, which moekit cannot do to packed "
        "experts; load the model with from_pretrained, and patch it"
    )
