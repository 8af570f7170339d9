"""Time moekit, its `flashinfer` backend and FlashInfer's own calls side by side, on Hopper.

    python benchmarks/flashinfer_kernels.py benchmarks/results [--only mixtral] [--tokens 1 32]

It writes flashinfer.csv and prints the tables of docs/backends.md, which gives the method.
"""

import argparse
import csv
import functools
import importlib
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import torch

import moekit
from moekit.backends.elementwise import quantize_on_device
from moekit.backends.flashinfer import colonels, cute_dsl, library
from moekit.backends.flashinfer.layout import interleave, pad
from moekit.backends.routing import route_on_device
from moekit.experts import description_of, own_weights
from moekit.measuring.accuracy import error_bound, exact_outputs, relative_error
from moekit.measuring.timing import time_calls
from moekit.measuring.workloads import (
    SHAPES,
    STANDARD,
    TOKENS,
    Batch,
    Workload,
    random_batches,
    random_layer,
)
from moekit.router import scores_of
from moekit.sizes import round_up

DEVICE = torch.device("cuda", 0)
FIELDS = ("shape", "format", "tokens", "contender", "us", "error", "tactic")
Call = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]  # hidden states and logits
Contender = Callable[[int], dict[Any, Call]]  # for a token count, its tactics

REPLAYS = 7

# FlashInfer has hundreds of tactics, and each compiles for seconds. These were chosen by timing 9
# for CuTe DSL and 36 for Colonels on the standard cells.
CUTE_DSL = (
    *(cute_dsl.Tactic(64, up, down) for up, down in ((64, 64), (128, 128), (256, 128))),
    cute_dsl.Tactic(128, 128, 128),
    *(cute_dsl.Tactic(128, 256, 256, swizzle) for swizzle in (1, 8)),
)
COLONELS = {  # variant, block_m, block_n, warp_n and stages
    "bf16": (
        ("bf16_gemv", 64, 64, 4, 4),
        ("bf16_gemv", 64, 128, 8, 4),
        ("bf16", 8, 32, 8, 5),
        ("bf16_persistent", 16, 32, 8, 5),
        ("bf16_persistent", 32, 64, 8, 3),
        ("bf16_persistent", 96, 64, 8, 2),
    ),
    "relu2": (
        ("bf16", 16, 32, 8, 3),
        ("bf16_persistent", 64, 32, 8, 2),
        ("bf16_persistent", 128, 32, 8, 2),
    ),
    "fp8": (
        ("w8a8", 8, 32, 8, 5),
        ("w8a8", 16, 64, 8, 3),
        ("w8a8", 32, 64, 8, 3),
        ("w8a8_persistent", 16, 32, 8, 5),
        ("w8a8_persistent", 64, 32, 8, 4),
        ("w8a8_persistent", 96, 32, 8, 4),
        ("w8a8_persistent", 64, 64, 8, 2),
        ("w8a8_persistent", 80, 64, 8, 2),
    ),
}


def suits(block_m: int, smallest: int, largest: int, load: float) -> bool:
    """Whether such tiles are worth timing when an expert has `load` rows."""
    return min(load, largest) / 2 <= block_m <= max(4 * load, smallest)


def through_the_backend(layer: moekit.MoE) -> Contender:
    held = description_of(layer.experts)
    weights = {name: getattr(held, name) for name in ("gate", "up", "down", "activation")}
    experts = moekit.Experts(**weights, options=moekit.Options(backend="flashinfer"))
    ours = moekit.MoE(layer.router, own_weights(experts))
    if "backend: flashinfer" not in (explanation := moekit.explain(experts)):
        raise SystemExit(explanation)
    return lambda _: {"": lambda x, logits: ours(x, logits=logits)}


def plain_cute_dsl(layer: moekit.MoE) -> Contender:
    """With its default, which sums in the second GEMM's epilogue."""
    held, top_k = description_of(layer.experts), layer.router.top_k
    first = held.up if held.gate is None else interleave([held.up, held.gate], 32)
    types = library.module("tllm_enums").ActivationType

    def call(tactic: cute_dsl.Tactic, x: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        routing = route_on_device(scores_of(layer.router, logits, None))
        return library.function("fused_moe.cute_dsl_fused_moe_bf16")(
            *(x, routing.ids, routing.weights, first, held.down, held.local_experts, top_k),
            activation_type=int(types.Relu2 if held.gate is None else types.Swiglu),
            tactic=tactic.nested(),
        )

    def tactics(tokens: int) -> dict[Any, Call]:
        load = tokens * top_k / held.local_experts
        return {
            tactic: functools.partial(call, tactic)
            for tactic in CUTE_DSL
            if suits(tactic.block_m, 64, 256, load)
        }

    return tactics


def plain_colonels(layer: moekit.MoE) -> Contender:
    """Through `MoELayer`, on whole experts."""
    api, held = library.module("fused_moe"), description_of(layer.experts)
    experts, top_k, hidden = held.local_experts, layer.router.top_k, held.hidden_size
    size, up, down, scales = held.intermediate_size, held.up, held.down, {}
    activation = api.ReLU2() if held.gate is None else api.SwiGLU()
    if is_fp8 := isinstance(up, moekit.QuantizedWeight):
        kind, key, config = "fp8", "colonels_fp8_block", api.ColonelsFp8BlockConfig
        scales = {"w1_scale": torch.cat([up.scale, held.gate.scale], 1), "w2_scale": down.scale}
        up, down = torch.cat([up.data, held.gate.data], 1), down.data
    elif held.gate is None:
        kind, key, config = "relu2", "colonels_bf16", api.ColonelsBf16Config
        size = round_up(size, 256)
        up, down = pad(up, (size, hidden)), pad(down, (hidden, size))
    else:
        kind, key, config = "bf16", "colonels_bf16", api.ColonelsBf16Config
        up = torch.cat([up, held.gate], 1)
    sizes = {"num_local_experts": experts, "hidden_size": hidden, "intermediate_size": size}
    view = config.prepare_weights(up, down, activation=activation, **sizes, **scales)
    weights = api.MoEWeightPack(native_views={key: view})
    format = api.QuantFormat["DeepSeekFp8" if is_fp8 else "BF16"]

    def runner(tactic: Any) -> Any:
        settings = api.MoEConfig(
            routing=api.RoutingConfig(num_experts=experts, top_k=top_k),
            quant=api.QuantConfig(weight=format, activation=format),
            experts=api.ExpertConfig(intermediate_size=size),
            activation=activation,
            backend=api.BackendOptions(candidates=(config(tactics=(tactic,)),)),
            execution=api.ExecutionConfig(tune_max_num_tokens=max(TOKENS)),
        )
        return api.MoELayer(settings, DEVICE)

    def call(runner: Any, x: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        routing, scale = route_on_device(scores_of(layer.router, logits, None)), None
        if is_fp8:
            rows = quantize_on_device(x, colonels.ColonelsFp8Block.rows)
            x, scale = rows.data, rows.scale.T
        routes = {"topk_ids": routing.ids, "topk_weights": routing.weights}
        rows = api.MoEActivationPack(hidden_states_q=x, hidden_states_scale=scale, **routes)
        return runner(rows, weights)

    runners = {
        fields: runner(tactic)
        for fields in COLONELS[kind]
        if (tactic := api.ColonelsTactic(*fields)).supports_shape(hidden, size, kind != "relu2")
    }

    def tactics(tokens: int) -> dict[Any, Call]:
        load = tokens * top_k / experts
        return {
            fields: functools.partial(call, one)
            for fields, one in runners.items()
            if (tokens <= 8 if "gemv" in fields[0] else suits(fields[1], 16, 128, load))
        }

    return tactics


def fastest(calls: dict[Any, Call], batches: list[Batch]) -> Any:
    def time(tactic: Any) -> float:
        try:
            return time_calls(
                calls[tactic], batches[: max(2, len(batches) // 4)], DEVICE, replays=1
            )
        except NotImplementedError:  # it needs too much shared memory
            return torch.inf

    return min(calls, key=time) if len(calls) > 1 else next(iter(calls))


def rows_of(workload: Workload, counts: list[int]) -> Iterator[dict[str, Any]]:
    layer = random_layer(workload, DEVICE)
    contenders: dict[str, Contender] = {
        "moekit": lambda _: {"": lambda x, logits: layer(x, logits=logits)},
        "backend": through_the_backend(layer),
        "colonels": plain_colonels(layer),
    }
    if workload.format is None:
        contenders["cute-dsl"] = plain_cute_dsl(layer)
    firsts, timed = [], []
    for tokens in counts:
        batches = random_batches(workload, tokens, DEVICE)
        firsts.append(batches[0])
        for name, contender in contenders.items():
            tactic = fastest(calls := contender(tokens), batches)
            row = {"tokens": tokens, "contender": name, "tactic": " ".join(map(str, tactic))}
            row["us"] = f"{time_calls(calls[tactic], batches, DEVICE, REPLAYS):.1f}"
            timed.append((row, calls[tactic](*batches[0])))
    # Last, as the reference's work would heat the GPU for one contender only.
    exact = dict(zip(counts, exact_outputs(layer, firsts), strict=True))
    for row, output in timed:
        error = relative_error(output, exact[row["tokens"]])
        # Colonels' own sums in bf16 can pass moekit's bound, which the error column then shows.
        if error > (0.1 if row["contender"] == "colonels" else error_bound(workload.format)):
            raise SystemExit(f"{workload}: {row} has an error of {error:.3g}")
        yield row | {"error": f"{error:.4f}"}


def tables(path: Path) -> str:
    """moekit's µs, the other contenders' as multiples of them, and their geometric means."""
    times: dict[tuple[str, str, str], dict[int, float]] = {}
    with path.open(newline="") as file:
        for row in csv.DictReader(file):
            key = row["shape"], row["format"], row["contender"]
            times.setdefault(key, {})[int(row["tokens"])] = float(row["us"])
    counts = sorted(next(iter(times.values())))
    lines = [["Layer", "Tokens", *map(str, counts)], ["---"] * 2 + ["--:"] * len(counts)]
    ratios: dict[tuple[str, str], list[float]] = {}
    for (shape, format, contender), found in times.items():
        if contender == "moekit":
            lines.append([f"{shape}, {format}", "moekit, µs", *(f"{found[n]:.0f}" for n in counts)])
            continue
        own = [found[count] / times[shape, format, "moekit"][count] for count in counts]
        ratios.setdefault((format, contender), []).extend(own)
        lines.append(["", contender, *(f"{ratio:.2f}" for ratio in own)])
    means = [["Format", "Contender", "Geometric mean", "Range"], ["---"] * 2 + ["--:"] * 2]
    for key, found in ratios.items():
        means.append(
            [*key, f"{geometric_mean(found):.2f}", f"{min(found):.2f} to {max(found):.2f}"]
        )
    return "\n\n".join(
        "\n".join(f"| {' | '.join(line)} |" for line in one).replace("|  |", "| |")
        for one in (means, lines)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", default=[""], help="parts of shape/format")
    parser.add_argument("--tokens", nargs="+", type=int, choices=TOKENS, default=TOKENS)
    arguments = parser.parse_args()
    workloads = {
        (shape, format): Workload.named(SHAPES[shape], format)
        for shape, format in STANDARD
        if format in ("bf16", "fp8-block")
        and any(part in f"{shape}/{format}" for part in arguments.only)
    }
    if not workloads:
        parser.error("--only leaves nothing to time")
    if library.architecture_of(DEVICE) != 90:
        parser.error("it needs a Hopper GPU")
    compiling = importlib.import_module("moekit.measuring.compiling")  # which needs Triton
    counts = sorted(set(arguments.tokens), reverse=True)
    arguments.folder.mkdir(parents=True, exist_ok=True)
    path = arguments.folder / "flashinfer.csv"
    with compiling.compilers() as pool, path.open("w", buffering=1) as file:
        compiled = {
            key: pool.submit(compiling.compile_layer, one, counts) for key, one in workloads.items()
        }
        library.module("fused_moe")  # which takes seconds, so it is imported meanwhile
        writer = csv.DictWriter(file, FIELDS, lineterminator="\n")
        writer.writeheader()
        for (shape, format), workload in workloads.items():
            compiled[shape, format].result()
            rows = rows_of(workload, counts)
            writer.writerows(row | {"shape": shape, "format": format} for row in rows)
    print(torch.cuda.get_device_name(), tables(path), sep="\n")


if __name__ == "__main__":
    main()
