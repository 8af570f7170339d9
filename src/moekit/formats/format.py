"""The description of a number format."""

from dataclasses import dataclass, field

from moekit.errors import MoEError, require_choice

# The rows and columns that share one scale; None is all of them.
Group = tuple[int | None, int | None]

_WEIGHT_PRESETS: dict[str, tuple[str, str, Group]] = {
    "fp8-tensor": ("e4m3", "float", (None, None)),
    "fp8-channel": ("e4m3", "float", (1, None)),
    "fp8-block": ("e4m3", "float", (128, 128)),
    "mxfp8": ("e4m3", "ue8m0", (1, 32)),
    "mxfp4": ("e2m1", "ue8m0", (1, 32)),
    "nvfp4": ("e2m1", "e4m3", (1, 16)),
    "int8": ("int8", "float", (1, None)),
    "int4": ("int4", "float", (1, 128)),
}
_PRESETS = _WEIGHT_PRESETS | {
    "fp8-token": ("e4m3", "float", (1, None)),
    "fp8-group128": ("e4m3", "float", (1, 128)),
    "fp8-group32": ("e4m3", "float", (1, 32)),
    "int8-token": ("int8", "float", (1, None)),
}
WEIGHT_FORMATS = tuple(_WEIGHT_PRESETS)
GROUP_SIZES = (32, 64, 128)


@dataclass(frozen=True, init=False, repr=False)
class Format:
    """A number format: a preset, with the variations that checkpoints use.

    Args:
        name: the preset, such as "fp8-block", "nvfp4" or "int4".
        group: 32, 64 or 128: the columns of an "int4" or "int8" group, or the side of an
            "fp8-block". Without it, "int8" has one scale a row.
        scale_type: "ue8m0" makes an FP8 format's scales powers of two.
        zero_points: makes "int4" asymmetric.

    Attributes:
        element: "e4m3", "e2m1", "int8" or "int4".
        scale_type: "float", "ue8m0" or "e4m3".
        group: the rows and columns that share one scale; None is all of them.
    """

    name: str = field(compare=False)
    element: str
    scale_type: str
    group: Group
    zero_points: bool
    # Names the codec. MXFP8 and FP8 can agree in all else, yet store their scales differently.
    _family: str

    def __init__(
        self,
        name: str,
        *,
        group: int | None = None,
        scale_type: str | None = None,
        zero_points: bool = False,
    ) -> None:
        require_choice("format", name, _PRESETS)
        element, usual_scale_type, shape = _PRESETS[name]
        if group is not None:
            if name not in ("int4", "int8", "fp8-block") or not _is_group_size(group):
                raise MoEError(
                    f"format {name!r} was given group={group!r}; "
                    f"only int4, int8 and fp8-block take one, of {GROUP_SIZES}"
                )
            shape = (group if name == "fp8-block" else 1, group)
        if scale_type is not None:
            choices = ("float", "ue8m0") if name.startswith("fp8") else (usual_scale_type,)
            require_choice(f"scale_type of {name}", scale_type, choices)
        if zero_points and name != "int4":
            raise MoEError(f"format {name!r} has no zero points; only int4 does")
        object.__setattr__(self, "name", name)
        object.__setattr__(self, "_family", name.partition("-")[0])
        object.__setattr__(self, "element", element)
        object.__setattr__(self, "scale_type", scale_type or usual_scale_type)
        object.__setattr__(self, "group", shape)
        object.__setattr__(self, "zero_points", bool(zero_points))

    def _arguments(self) -> dict[str, object]:
        """The name, and the keywords that differ from its preset."""
        _, scale_type, group = _PRESETS[self.name]
        return {
            "name": self.name,
            **({"group": self.group[1]} if self.group != group else {}),
            **({"scale_type": self.scale_type} if self.scale_type != scale_type else {}),
            **({"zero_points": True} if self.zero_points else {}),
        }

    def _variations(self) -> list[str]:
        return [f"{name}={value!r}" for name, value in self._arguments().items()][1:]

    def __repr__(self) -> str:
        return f"Format({', '.join([repr(self.name), *self._variations()])})"

    def __str__(self) -> str:
        variations = self._variations()
        return f"{self.name} ({', '.join(variations)})" if variations else self.name


def _is_group_size(group: object) -> bool:
    return isinstance(group, int) and group in GROUP_SIZES


def as_format(format: Format | str) -> Format:
    return format if isinstance(format, Format) else Format(format)
