"""The orientation of stacked experts, where it is not the same for a whole family."""

from dataclasses import replace

from moekit.checkpoints.architecture import Architecture
from moekit.checkpoints.stored import DATA_PARTS, Modules
from moekit.errors import MoEError


def as_stacked(block: Modules, architecture: Architecture) -> Architecture:
    """`architecture`, with the layout that this block's stacked tensors have."""
    layout, rules = architecture.layout, architecture.name_rules
    if rules is None and layout.transposed is not None:
        return architecture
    modules = (
        block.get(*layout.stacked_gate_up, *layout.stacked_apart),
        block.get(*layout.stacked_down),
    )
    transposed, interleaved = layout.transposed, layout.interleaved
    if rules is not None:
        names = (next(iter(stored.names.values()), "") for stored in modules)
        first, down = (rules.stacking(name) for name in names)
        if first and down and first.transposed != down.transposed:
            raise MoEError(f"only one of {block.prefix}*'s stacked tensors is transposed")
        transposed, interleaved = first or (transposed, interleaved)
    if transposed is None:
        # Either tensor may be square, but not both, so the pair always tells.
        rows = [stored.headers()[stored.spelling(*DATA_PARTS)].shape[1:2] for stored in modules]
        transposed = rows != [(2 * architecture.intermediate_size,), (architecture.hidden_size,)]
    return replace(
        architecture, layout=replace(layout, transposed=transposed, interleaved=interleaved)
    )
