"""Time one layer's experts on the CPU, beside the reading of their bytes and beside kt-kernel.

    python benchmarks/cpu_layer.py --threads 1 --tokens 1 --formats int4 int8 nvfp4
    python benchmarks/cpu_layer.py --tokens 1 32 512 --formats int4 int8 --kt-kernel 15 16
    python benchmarks/cpu_layer.py --tokens 1 512 --formats int4 --gpu-experts 32

docs/cpu.md gives the method and the results.
"""

import argparse
import functools
import itertools
import statistics
import time
from collections.abc import Callable, Iterator

import torch

import moekit
from moekit.formats.weights import Weight, select_experts

HIDDEN, INTERMEDIATE, TOP_K = 2048, 768, 8
# Only these are drawn and quantized. The others are copies, each in its own memory.
DISTINCT_EXPERTS = 4
Call = Callable[[torch.Tensor, moekit.Routing], object]


def draw_weights() -> dict[str, torch.Tensor]:
    shapes = {"gate": (INTERMEDIATE, HIDDEN), "up": (INTERMEDIATE, HIDDEN)}
    shapes["down"] = (HIDDEN, INTERMEDIATE)
    return {
        name: (torch.randn(DISTINCT_EXPERTS, *shape) * shape[1] ** -0.5).bfloat16()
        for name, shape in shapes.items()
    }


def repeated(weights: dict[str, Weight], experts: int) -> dict[str, Weight]:
    ids = torch.arange(experts) % DISTINCT_EXPERTS
    return {name: select_experts(weight, ids) for name, weight in weights.items()}


def reading(weights: dict[str, Weight]) -> Call:
    """A sum over the codes of the experts in use, which runs at the speed of memory."""
    codes = [one if isinstance(one, torch.Tensor) else one.data for one in weights.values()]
    words = [one.view(torch.int64).flatten(1).unbind() for one in codes]
    return lambda _, routing: [
        matrices[expert].sum()
        for expert in set(routing.ids.flatten().tolist())
        for matrices in words
    ]


def kt_kernel(format: str, weights: dict[str, Weight], workers: int, max_tokens: int) -> Call:
    """Through its extension, since its wrapper needs a GPU. It quantizes the weights itself.

    The thread of its task queue spins beside the workers, so one fewer than the cores may be best.
    """
    from kt_kernel import kt_kernel_ext as kt

    pool = kt.WorkerPoolConfig()
    pool.subpool_count, pool.subpool_numa_map, pool.subpool_thread_count = 1, [0], [workers]
    runner, experts = kt.CPUInfer(pool), len(weights["up"])
    config = kt.moe.MOEConfig(experts, TOP_K, HIDDEN, INTERMEDIATE)
    config.pool, config.max_len = runner.backend_, -(-max_tokens // 32) * 32
    for name, weight in weights.items():
        setattr(config, f"{name}_proj", weight.data_ptr())
    layer = {"int4": kt.moe.AMXInt4_MOE, "int8": kt.moe.AMXInt8_MOE}[format](config)
    placement = torch.arange(experts)
    runner.submit(layer.load_weights_task(placement.data_ptr()))
    runner.sync()
    counts = {tokens: torch.tensor([tokens], dtype=torch.int32) for tokens in range(max_tokens + 1)}

    def call(x: torch.Tensor, routing: moekit.Routing) -> torch.Tensor:
        y = torch.empty_like(x)
        addresses = (one.data_ptr() for one in (routing.ids, routing.weights, x, y))
        runner.submit(layer.forward_task(counts[len(x)].data_ptr(), TOP_K, *addresses, False))
        runner.sync()
        return y

    return call


def routings(tokens: int, experts: int) -> list[moekit.Routing]:
    """Enough that all other experts pass through the caches between two uses of one."""
    if tokens == 1:
        ids = list(torch.randperm(experts).view(-1, 1, TOP_K))
    else:
        ids = [torch.rand(tokens, experts).argsort(1)[:, :TOP_K].contiguous() for _ in range(4)]
    return [moekit.Routing(one, torch.rand(tokens, TOP_K).softmax(1)) for one in ids]


def measure(
    sides: dict[str, Call],
    x: torch.Tensor,
    choices: list[moekit.Routing],
    seconds: float,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, float]:
    """The median milliseconds of each side's best turn, of three."""
    medians: dict[str, list[float]] = {name: [] for name in sides}
    for _, (name, call) in itertools.product(range(3), sides.items()):
        time.sleep(0.1)  # for the last side's threads to stop spinning
        call(x, choices[-1])
        times, end = [], clock() + seconds / 3
        for routing in itertools.cycle(choices):
            start = clock()
            call(x, routing)
            times.append(clock() - start)
            if start > end:
                break
        medians[name].append(1000 * statistics.median(times))
    return {name: min(found) for name, found in medians.items()}


def offloaded(experts: moekit.Experts, gpu_experts: int) -> Call:
    """The whole layer, with its input and output on the GPU. It has its own rows and router."""
    count = experts.num_experts
    to_logits = torch.randn(count, HIDDEN, dtype=torch.bfloat16, device="cuda") * HIDDEN**-0.5
    router = moekit.Router(count, TOP_K)
    layer = moekit.MoE(router, experts, to_logits=to_logits, gpu_experts=gpu_experts)

    @functools.cache
    def inputs(tokens: int) -> Iterator[torch.Tensor]:
        return itertools.cycle(torch.randn(64, tokens, HIDDEN, device="cuda").bfloat16().unbind())

    def call(x: torch.Tensor, _: moekit.Routing) -> None:
        layer(next(inputs(len(x))))
        torch.cuda.synchronize()

    return call


def errors(
    sides: dict[str, Call], plain: dict[str, Weight], own: dict[str, Weight], experts: int
) -> str:
    """Relative L2 errors for 32 tokens, against fp32 arithmetic."""
    x, [routing, *_] = torch.randn(32, HIDDEN).bfloat16(), routings(32, experts)
    distinct = moekit.Routing(routing.ids % DISTINCT_EXPERTS, routing.weights)
    options = moekit.Options(backend="reference")

    def error(side: str, weights: dict[str, Weight]) -> float:
        exact = {
            name: one.float() if isinstance(one, torch.Tensor) else one
            for name, one in weights.items()
        }
        expected = moekit.Experts(**exact, options=options)(x.float(), distinct)
        return float((sides[side](x, routing) - expected).norm() / expected.norm())

    listed = [f"{side} {error(side, plain):.4f}" for side in sides if side != "reading"]
    return f"{', '.join(listed)}; moekit against its own weights {error('moekit', own):.4f}"


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--formats", nargs="+", default=["bf16", "int4", "int8"])
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 32, 512])
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--experts", type=int, default=128, help="a multiple of 8")
    parser.add_argument("--seconds", type=float, default=1.0, help="for each figure")
    parser.add_argument("--kt-kernel", nargs="+", type=int, help="time it with so many workers")
    parser.add_argument("--gpu-experts", type=int, help="also time the layer with so many on a GPU")
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    arguments = parser.parse_args()
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    torch.set_num_threads(arguments.threads)
    torch.manual_seed(0)
    capability = torch.backends.cpu.get_cpu_capability()
    print(f"torch {torch.__version__}, {capability}, {arguments.threads} threads")

    plain, count = draw_weights(), arguments.experts
    for format in arguments.formats:
        own = plain
        if format != "bf16":
            own = {name: moekit.quantize(weight, format) for name, weight in plain.items()}
        weights = repeated(own, count)
        experts = moekit.Experts(**weights, options=moekit.Options(input_format="none"))
        sides = {"moekit": experts, "reading": reading(weights)}
        if arguments.kt_kernel and format in ("int4", "int8"):
            source, max_tokens = repeated(plain, count), max(32, *arguments.tokens)
            for workers in arguments.kt_kernel:
                sides[f"kt-kernel/{workers}"] = kt_kernel(format, source, workers, max_tokens)
            print(f"{format}, error: {errors(sides, plain, own, count)}", flush=True)
        if arguments.gpu_experts is not None:
            sides["offloaded"] = offloaded(experts, arguments.gpu_experts)
        for tokens in arguments.tokens:
            x = torch.randn(tokens, HIDDEN).bfloat16()
            times = measure(sides, x, routings(tokens, count), arguments.seconds, clock)
            listed = ", ".join(f"{name} {found:.3f} ms" for name, found in times.items())
            print(f"{format}, {tokens} tokens: {listed}", flush=True)


if __name__ == "__main__":
    main()
