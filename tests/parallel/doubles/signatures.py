"""Print the signatures that the doubles are held to, from wheels, without importing them.

`make test-versions` compares them with `signatures.json`. For a new release of a library:

    python tests/parallel/doubles/signatures.py *.whl > tests/parallel/doubles/signatures.json
"""

import ast
import json
import sys
import zipfile
from pathlib import Path

RECORD = Path(__file__).with_suffix(".json")
# By library: its wheel's name, the start of its files' names, and the methods used of each class.
# Functions are listed under "".
USED = {
    "deepep": (
        "sgl_deep_ep",
        ("deep_ep/",),
        {
            "Buffer": "__init__ destroy get_dispatch_config get_combine_config get_dispatch_layout "
            "dispatch combine get_low_latency_rdma_size_hint clean_low_latency_buffer "
            "low_latency_dispatch low_latency_combine",
            "ElasticBuffer": "__init__ destroy dispatch combine",
            "EventOverlap": "current_stream_wait",
        },
    ),
    "flashinfer": (
        "flashinfer_python",
        (
            *("flashinfer/moe_ep/", "flashinfer/comm/abstractions.py"),
            *(f"flashinfer/fused_moe/{name}.py" for name in ("api", "core", "layer")),
            "flashinfer/fused_moe/backends/colonels/tactics.py",
            "flashinfer/fused_moe/cute_dsl/sm90_fused_moe.py",
            "flashinfer/gemm/kernels/grouped_gemm_masked_wrapper.py",
        ),
        {
            "": "trtllm_fp8_per_tensor_scale_routed_moe trtllm_fp8_block_scale_routed_moe "
            "trtllm_fp4_block_scale_routed_moe grouped_gemm_nt_masked cute_dsl_fused_moe_bf16",
            "MoELayer": "__init__ __call__",
            **dict.fromkeys(("MoEConfig", "RoutingConfig", "QuantConfig"), "__init__"),
            **dict.fromkeys(("ExpertConfig", "ExecutionConfig", "BackendOptions"), "__init__"),
            **dict.fromkeys(("MoEActivationPack", "MoEWeightPack"), "__init__"),
            **dict.fromkeys(("ColonelsBf16Config", "ColonelsTactic"), "__init__"),
            "NVLinkOneSidedAlltoAll": "__init__ is_platform_supported dispatch combine destroy",
            "CommBackend": "Get_rank Get_size allgather bcast barrier Split",
            **dict.fromkeys(("BootstrapConfig", "MoEEpCommParams"), "__init__"),
            **dict.fromkeys(("NVLinkOneSidedConfig", "MoEEpDispatchResult"), "__init__"),
        },
    ),
    # Its `dispatch` and `combine` pass all their arguments on to these.
    "mooncake": (
        "mooncake_transfer_engine",
        ("mooncake/mooncake_ep_buffer.py",),
        {"Buffer": "__init__ get_ep_buffer_size_hint _dispatch_legacy _combine_legacy"},
    ),
}


def entry(name, default):
    return name if default is None else f"{name}={ast.unparse(default).replace(' ', '')}"


def of_method(method):
    """Its parameters in order: "name" or "name=default", and "*" before keyword-only ones."""
    given = method.args
    defaults = [None] * (len(given.args) - len(given.defaults)) + given.defaults
    entries = list(map(entry, (one.arg for one in given.args), defaults))
    keywords = list(map(entry, (one.arg for one in given.kwonlyargs), given.kw_defaults))
    return " ".join(entries + ["*"] * bool(keywords) + keywords)


def of_dataclass(owner):
    """Its constructor's, with every field keyword-only, which is how moekit passes them."""
    entries = ["self", "*"]
    for field in (node for node in owner.body if isinstance(node, ast.AnnAssign)):
        default = field.value
        if isinstance(default, ast.Call):
            default = next(one.value for one in default.keywords if one.arg.startswith("default"))
        if field.target.id != "_":  # the marker of keyword-only fields
            entries.append(entry(field.target.id, default))
    return " ".join(entries)


def read(wheel, folders, used):
    with zipfile.ZipFile(wheel) as archive:
        # Where two classes have one name, that of the later folder counts.
        names = (one for start in folders for one in archive.namelist() if one.startswith(start))
        sources = [archive.read(name) for name in names if name.endswith(".py")]
    signatures = {}
    for owner in (node for source in sources for node in ast.parse(source).body):
        if isinstance(owner, ast.FunctionDef) and owner.name in used.get("", "").split():
            signatures[owner.name] = of_method(owner)
        elif isinstance(owner, ast.ClassDef) and owner.name in used:
            methods = {one.name: one for one in owner.body if isinstance(one, ast.FunctionDef)}
            for name in used[owner.name].split():
                is_generated = name == "__init__" and name not in methods
                found = of_dataclass(owner) if is_generated else of_method(methods[name])
                signatures[f"{owner.name}.{name}"] = found
    return {"wheel": "-".join(wheel.name.split("-")[:2]), "signatures": signatures}


if __name__ == "__main__":
    record = {}
    for wheel in map(Path, sys.argv[1:]):
        [library] = (name for name, used in USED.items() if wheel.name.startswith(used[0]))
        record[library] = read(wheel, *USED[library][1:])
    print(json.dumps(record, indent=1, sort_keys=True))
