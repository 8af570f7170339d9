"""How evenly the load balancer spreads Granite's real routing over ranks.

python benchmarks/balance.py [--save tests/parallel/granite_load.json]

Each figure is the busiest rank's routes over the mean, with every token sent to the replica that
a layer would send it to. The texts ship with Python, so they vary a little with its version.
"""

import argparse
import inspect
import json
import statistics
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoTokenizer

import moekit
from moekit.parallel import plan_placement
from moekit.parallel.placement import Directory, Placement, first_placement

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
EXPERTS, RANKS, SPARE_SLOTS, TOKENS = 32, 8, 8, 512
TEXTS = {
    "prose": topics["execmodel"] + topics["objects"],
    "code": inspect.getsource(argparse.HelpFormatter),
    "legal": " ".join((Path(__file__).parent.parent / "LICENSE").read_text().split()),
    "mathematics": inspect.getsource(statistics),
}


@torch.inference_mode()
def record() -> dict[str, torch.Tensor]:
    """For each text, the `[2 passages, layers, tokens, top_k]` experts that its tokens chose."""
    model = moekit.load_model(MODEL, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    chosen: list[torch.Tensor] = []
    for layer in model.modules():
        if isinstance(layer, moekit.MoE):
            layer.to_logits.register_forward_hook(
                lambda _, __, logits, router=layer.router: chosen.append(router(logits).ids.long())
            )
    routing = {}
    for name, text in TEXTS.items():
        model.model(torch.tensor(tokenizer(text).input_ids[: 2 * TOKENS]).view(2, TOKENS))
        routing[name] = torch.stack(chosen).unflatten(1, (2, TOKENS)).transpose(0, 1)
        chosen.clear()
    return routing


def load_of(ids: torch.Tensor) -> list[int]:
    return ids.flatten().bincount(minlength=EXPERTS).tolist()


def imbalance(placement: Placement, ids: torch.Tensor) -> float:
    directory = Directory(placement, EXPERTS, ids.device)
    slots = [
        directory.locate(batch, rank, batch_invariant=False)
        for rank, batch in enumerate(ids.chunk(RANKS))
    ]
    routes = (torch.cat(slots).flatten() // len(placement[0])).bincount(minlength=RANKS)
    return float(routes.max() / routes.float().mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--save", type=Path, help="write each layer's load on the first passages")
    save = parser.parse_args().save
    routing = record()
    seen, unseen = torch.cat(list(routing.values()), 2)
    if save:
        source = f"{MODEL} on {seen.shape[1]} tokens of mixed text, by benchmarks/balance.py"
        rows = ",\n".join(f"  {load_of(ids)}" for ids in seen)
        save.write_text(f'{{"source": {json.dumps(source)}, "load": [\n{rows}\n]}}\n')

    print("| Plan made on | Measured on | Linear | Planned, no spare slots | Planned, 8 spare |")
    print("|---|---|---|---|---|")
    for made_on, measured_on, planned_ids, measured_ids in (
        ("mixed text", "the same tokens", seen, seen),
        ("mixed text", "unseen passages of the same texts", seen, unseen),
        ("code only", "legal text only", routing["code"][0], routing["legal"][0]),
    ):
        columns = (
            [first_placement("linear", EXPERTS, RANKS, 0)] * len(seen),
            *(
                [plan_placement(load_of(ids), RANKS, spare_slots=spare) for ids in planned_ids]
                for spare in (0, SPARE_SLOTS)
            ),
        )
        layers = [list(map(imbalance, placements, measured_ids)) for placements in columns]
        cells = [f"{statistics.mean(one):.2f} ({max(one):.2f})" for one in layers]
        print(f"| {' | '.join([made_on, measured_on, *cells])} |")


if __name__ == "__main__":
    main()
