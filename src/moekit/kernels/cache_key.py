"""What Triton's disk cache has to know of moekit, beyond the source of the kernels.

Its key holds a kernel's jitted functions and the text of its constants. It lacks the Python behind
that text: a constexpr record's properties, a named tuple's fields, and the rewriting of PTX. After
a change to one of those, the cache would serve old code to a host that sizes buffers for the new.
A global constant that a kernel reads is in the key, so every kernel reads this digest.
"""

import hashlib
from pathlib import Path

import triton.language as tl

_PACKAGE = Path(__file__).parent.parent
# Every file that defines a record which a kernel takes.
SOURCES = [
    *sorted(_PACKAGE.glob("kernels/*.py")),
    *sorted(_PACKAGE.glob("kernels/gemm/**/*.py")),
    *(_PACKAGE / name for name in ("activation.py", "routing.py", "formats/format.py")),
]
SOURCE_DIGEST = tl.constexpr(hashlib.sha256(b"".join(map(Path.read_bytes, SOURCES))).hexdigest())
