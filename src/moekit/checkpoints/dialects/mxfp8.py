"""`mxfp8`: E4M3 weights with one UE8M0 byte for 32 columns."""

from moekit.checkpoints.config import JsonConfig
from moekit.checkpoints.dialects.fp8 import ignored_modules
from moekit.checkpoints.dialects.scheme import Dialect, Scheme
from moekit.checkpoints.stored import Stored
from moekit.formats.format import Format


class Mxfp8Dialect(Dialect):
    methods = ("mxfp8",)

    def __init__(self, config: JsonConfig) -> None:
        super().__init__(config)
        self.ignored = ignored_modules(config)

    def scheme(self, stored: Stored) -> Scheme | None:
        return None if stored.name in self.ignored else Scheme(Format("mxfp8"), "dynamic")
