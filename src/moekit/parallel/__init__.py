"""Experts across ranks, and between a GPU and the CPU.

The names in `__all__` are provisional: they may change between releases.
"""

from moekit.parallel.eplb import plan_placement
from moekit.parallel.registry import open_transport, register_transport
from moekit.parallel.slabs import Slabs, to_slabs
from moekit.parallel.transport import Batch, Channel, Transport

__all__ = [
    "Batch",
    "Channel",
    "Slabs",
    "Transport",
    "open_transport",
    "plan_placement",
    "register_transport",
    "to_slabs",
]
