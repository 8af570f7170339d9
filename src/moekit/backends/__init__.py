"""The code that runs experts, and the selector that picks among it.

The names in `__all__` are provisional: they may change between releases.
"""

from moekit.activation import activate
from moekit.backends.conformance import check_backend
from moekit.backends.interface import Backend, Description
from moekit.backends.repacking import WeightLayout
from moekit.backends.selector import register_backend

__all__ = [
    "Backend",
    "Description",
    "WeightLayout",
    "activate",
    "check_backend",
    "register_backend",
]
