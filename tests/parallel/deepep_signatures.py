"""Record the signatures that the DeepEP double is held to, from a wheel, without importing it.

pip download --no-deps sgl-deep-ep
python tests/parallel/deepep_signatures.py sgl_deep_ep-*.whl
"""

import ast
import json
import sys
import zipfile
from pathlib import Path

RECORD = Path(__file__).with_suffix(".json")
USED = {
    "Buffer": (
        *("__init__", "destroy", "get_dispatch_config", "get_combine_config"),
        *("get_dispatch_layout", "dispatch", "combine", "get_low_latency_rdma_size_hint"),
        *("low_latency_dispatch", "low_latency_combine"),
    ),
    "ElasticBuffer": ("__init__", "destroy", "dispatch", "combine"),
    "EventOverlap": ("current_stream_wait",),
}


def read(wheel):
    """For each method, its parameters in order: "name", or "name=default"."""
    signatures = {}
    with zipfile.ZipFile(wheel) as archive:
        sources = [archive.read(name) for name in archive.namelist() if name.endswith(".py")]
    for owner in (node for source in sources for node in ast.parse(source).body):
        for method in owner.body if getattr(owner, "name", None) in USED else ():
            if getattr(method, "name", None) in USED[owner.name]:
                names = [argument.arg for argument in method.args.args]
                defaults = [f"={ast.unparse(value)}" for value in method.args.defaults]
                defaults = [""] * (len(names) - len(defaults)) + defaults
                signatures[f"{owner.name}.{method.name}"] = " ".join(
                    map(str.__add__, names, defaults)
                )
    return {"wheel": "-".join(Path(wheel).name.split("-")[:2]), "signatures": signatures}


if __name__ == "__main__":
    RECORD.write_text(json.dumps(read(sys.argv[1]), indent=1) + "\n")
