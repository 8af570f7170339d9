from unittest import mock

import torch

from moekit.backends.triton.kernel import CallKind
from moekit.backends.triton.schedule import Schedule
from moekit.experts import description_of
from moekit.measuring.workloads import SHAPES, Workload, random_layer
from moekit.tuning import files
from moekit.tuning.records import Gpu

H100 = Gpu("NVIDIA H100 80GB HBM3", 90, 132, 227 << 10)
GPUS = [H100, Gpu("NVIDIA A100", 80, 108, 163 << 10), Gpu("NVIDIA L4", 89, 58, 99 << 10)]


def call(shape, format, gpu=H100, input_format="auto", dtype=None):
    workload = Workload.named(SHAPES.get(shape, shape), format, input_format)
    layer = description_of(random_layer(workload, torch.device("meta")).experts)
    return CallKind(layer, gpu, workload.shape.top_k, dtype or workload.dtype, None)


def problem(*arguments, **keywords):
    with mock.patch.object(files, "find"):
        return Schedule(call(*arguments, **keywords)).problem
