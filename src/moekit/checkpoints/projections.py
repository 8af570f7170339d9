"""The routed experts' gate, up and down projections, whichever way a checkpoint lays them out."""

import abc
import math

import torch

from moekit.checkpoints.architecture import Architecture
from moekit.checkpoints.dialects import find_scheme
from moekit.checkpoints.dialects.scheme import Dialect, Scheme
from moekit.checkpoints.matrices import read_weight
from moekit.checkpoints.stacking import as_stacked
from moekit.checkpoints.stored import DATA_PARTS, Modules, Stored
from moekit.errors import FLOAT_DTYPES, MoEError
from moekit.formats.codec import SMALLEST_NORMAL
from moekit.formats.format import GROUP_SIZES, Format
from moekit.formats.gate_up import gate_up_rows, take_rows
from moekit.formats.groups import count_groups
from moekit.formats.tensors import QuantizedWeight, static_scale
from moekit.formats.weights import ROWS, Weight, alignment, select_experts


class StoredProjection(abc.ABC):
    """One projection of every expert. Building it checks every name, dtype and shape.

    Attributes:
        headers: an `[out, in]` matrix on the meta device, for each way that experts are stored.
        modules: where each expert is stored, and how.
    """

    headers: list[Weight]
    modules: list[tuple[Stored, Scheme | None]]

    @abc.abstractmethod
    def matrix(self, expert: int) -> Weight:
        """`[out, in]`, as a view of what is stored if it can be."""

    @abc.abstractmethod
    def bias(self) -> torch.Tensor:
        """`[experts, out]`."""

    def whole(self) -> Weight | None:
        """A view of all the experts, if they are stored in one tensor."""
        return None

    def input_scale(self, device: torch.device) -> torch.Tensor:
        """The largest static scale of any expert, so that all ranks quantize alike."""
        return torch.stack([static_scale(*one, device) for one in self._input_scales()]).max()

    def has_sound_input_scales(self) -> bool:
        """Calibration leaves a dead scale on an expert that no token reached."""
        return all(
            scale.is_meta or (scale.isfinite() & (scale >= SMALLEST_NORMAL)).all()
            for _, scale in self._input_scales()
        )

    def _input_scales(self) -> list[tuple[str, torch.Tensor]]:
        distinct = {stored.name: (stored, scheme) for stored, scheme in self.modules if scheme}
        return [scheme.input_scale(stored) for stored, scheme in distinct.values()]


class Separate(StoredProjection):
    """A module for each expert."""

    def __init__(
        self, block: Modules, architecture: Architecture, dialect: Dialect | None, name: str
    ) -> None:
        layout, self.shape = architecture.layout, architecture.shape(name)
        experts = [
            block.get(*layout.names(f"experts.{expert}", name))
            for expert in range(architecture.num_experts)
        ]
        data = max(DATA_PARTS, key=lambda part: sum(part in stored.names for stored in experts))
        self.headers, self.modules = [], []
        # Experts that look alike need one check between them, and there can be tens of thousands.
        checked: dict[object, set[str]] = {}
        for stored in experts:
            outline = stored.headers()
            outline.take(stored.spelling(data, *DATA_PARTS))
            scheme = find_scheme(dialect, outline)
            if (look := (scheme, stored.outline())) not in checked:
                self.headers.append(read_weight(outline, scheme, self.shape))
                if layout.biases:
                    outline.take("bias", FLOAT_DTYPES, self.shape[:1])
                checked[look] = stored.used
            stored.used |= checked[look]
            self.modules.append((stored, scheme))

    def matrix(self, expert: int) -> Weight:
        return read_weight(*self.modules[expert], self.shape)

    def bias(self) -> torch.Tensor:
        return torch.stack([stored["bias"] for stored, _ in self.modules])


class Stacked(StoredProjection):
    """One tensor for all experts, which gate and up share."""

    def __init__(
        self, block: Modules, architecture: Architecture, dialect: Dialect | None, name: str
    ) -> None:
        layout, experts = architecture.layout, architecture.num_experts
        is_apart = name != "down" and layout.gated and layout.stacked_apart[0] in block
        names = (layout.stacked_apart[name == "up"],) if is_apart else layout.stacked_gate_up
        stored = block.get(*(layout.stacked_down if name == "down" else names))
        self.stored = stored = stored.viewed(_untransposed) if layout.transposed else stored
        rows, columns = architecture.shape(name)
        self.rows = slice(None)
        if layout.gated and name != "down" and not is_apart:
            self.rows = gate_up_rows(rows, interleaved=layout.interleaved)[name == "up"]
            rows *= 2
        if "scales" in stored.names:
            stored.take(stored.spelling("blocks", *DATA_PARTS))
        scheme = find_scheme(dialect, stored)
        weight = read_weight(stored, scheme, (experts, rows, columns))
        self.weight = _some_rows(stored, weight, self.rows)
        self.headers = [self.matrix(0).to("meta")]
        self.modules = [(stored, scheme)] * experts
        if layout.biases:
            stored.take("bias", FLOAT_DTYPES, (experts, rows))

    def matrix(self, expert: int) -> Weight:
        return select_experts(self.weight, expert)

    def bias(self) -> torch.Tensor:
        return self.stored["bias"][:, self.rows]

    def whole(self) -> Weight:
        return self.weight


def find_projections(
    block: Modules, architecture: Architecture, dialect: Dialect | None
) -> dict[str, StoredProjection]:
    layout = architecture.layout
    is_stacked = any(name in block for name in (*layout.stacked_gate_up, *layout.stacked_down))
    kind = Stacked if is_stacked else Separate
    architecture = as_stacked(block, architecture) if is_stacked else architecture
    return {name: kind(block, architecture, dialect, name) for name in layout.projections}


def _untransposed(part: str, tensor: torch.Tensor) -> torch.Tensor:
    # gpt-oss's MXFP4 tensors are [out, in], unlike its plain ones.
    return tensor.mT if tensor.dim() == 3 and part not in ("blocks", "scales") else tensor


def _some_rows(stored: Stored, weight: Weight, rows: slice) -> Weight:
    """A view of gate's or up's rows of the weight that holds both."""
    if rows == slice(None):
        return weight
    if isinstance(weight, QuantizedWeight):
        run, height = 1 if rows.step else rows.stop - rows.start, alignment(weight, ROWS)
        if run % height:
            weight = _smaller_blocks(stored, weight, math.gcd(run, height))
    return take_rows(weight, rows)


def _smaller_blocks(stored: Stored, weight: QuantizedWeight, side: int) -> QuantizedWeight:
    """The same values in blocks that gate and up do not share."""
    if side not in GROUP_SIZES:
        raise MoEError(
            f"{stored.name} has {weight.format} blocks that hold both gate and up rows; "
            f"expected them to divide on a multiple of {GROUP_SIZES[0]} rows"
        )
    format = Format("fp8-block", group=side, scale_type=weight.format.scale_type)
    down, across = count_groups(format.group, *weight.shape[-2:])
    repeats = alignment(weight, ROWS) // side
    scale = weight.scale.repeat_interleave(repeats, -2).repeat_interleave(repeats, -1)
    return QuantizedWeight(format, weight.data, scale[:, :down, :across])
