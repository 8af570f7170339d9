from concurrent.futures import ThreadPoolExecutor

import torch

from tests.support import build, random_routing, random_rows, random_weights


def test_layers_on_the_cpu_run_from_several_threads_and_in_any_mode():
    routing, x = random_routing(32, 4, 2), random_rows(32, 512, dtype=torch.float16)
    layers = [build("cpu", random_weights(4, 512, size, dtype=x.dtype)) for size in (256, 1200)]

    def run(turn):
        with torch.inference_mode(turn < 8):
            return layers[turn % 2](x, routing)

    expected = [run(0), run(1)]
    with ThreadPoolExecutor(4) as pool:
        for turn, found in enumerate(pool.map(run, range(40))):
            assert torch.equal(found, expected[turn % 2])
