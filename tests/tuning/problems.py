import torch

from moekit.backends.triton.support import problem_of
from moekit.experts import description_of
from moekit.measuring.workloads import SHAPES, Workload, random_layer
from moekit.tuning.records import Card

H100 = Card("NVIDIA H100 80GB HBM3", 90, 132, 227 << 10)
CARDS = [H100, Card("NVIDIA A100", 80, 108, 163 << 10), Card("NVIDIA L4", 89, 58, 99 << 10)]


def problem(shape, format, card=H100, input_format="auto", dtype=None):
    workload = Workload.named(SHAPES.get(shape, shape), format, input_format)
    layer = description_of(random_layer(workload, torch.device("meta")).experts)
    return problem_of(layer, card, workload.shape.top_k, dtype or workload.dtype, None)
