"""`mxfp8`: E4M3 weights with one UE8M0 byte for 32 columns."""

from moekit.checkpoints.dialects.fp8 import ignored_modules
from moekit.checkpoints.dialects.scheme import Dialect, Scheme, is_listed
from moekit.checkpoints.stored import Stored
from moekit.formats.format import Format


class Mxfp8Dialect(Dialect):
    methods = ("mxfp8",)

    def scheme(self, stored: Stored) -> Scheme | None:
        if is_listed(stored.name, ignored_modules(self.config)):
            return None
        return Scheme(Format("mxfp8"), "dynamic")
