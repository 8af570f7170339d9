"""Handing a layer's dense projections to its backend, where that bypasses nothing."""

from collections.abc import Hashable
from weakref import WeakKeyDictionary

import torch

from moekit.attachments import is_plain
from moekit.backends.dense import DenseProjection, FusedDense, SharedWeights
from moekit.backends.interface import Backend
from moekit.errors import FLOAT_DTYPES
from moekit.inference import is_autocast
from moekit.linear import Fp32Logits, Linear
from moekit.quantized_linear import QuantizedLinear
from moekit.shared import activation_of

_LINEAR = (Linear, torch.nn.Linear, Fp32Logits)
_TENSORS = (torch.Tensor, torch.nn.Parameter)  # a subclass may compute anything
# For as long as a backend and a layer both live: {kind of call: (identity, what was fused)}.
_Kept = dict[Hashable, tuple[object, FusedDense | None]]
_FUSED: WeakKeyDictionary[Backend, WeakKeyDictionary[torch.nn.Module, _Kept]] = WeakKeyDictionary()


def fuse_dense(
    owner: torch.nn.Module,
    backend: Backend,
    x: torch.Tensor,
    to_logits: object,
    shared: object,
    shared_gate: object,
) -> FusedDense | None:
    """For whichever of `to_logits` and the shared expert is plain.

    Whatever would raise is left to its own module, which says why.
    """
    if not backend.fuses_dense or not 0 < x.shape[0] <= backend.fuses_dense:
        return None
    if x.device != backend.description.device or is_autocast(x):
        return None
    if x.requires_grad and torch.is_grad_enabled():
        return None
    router = _projection(to_logits, x, x.shape[1])
    weights = None if shared is None else _shared_weights(shared, shared_gate, x)
    if router is None and weights is None:
        return None
    if (owners := _FUSED.get(backend)) is None:
        owners = _FUSED[backend] = WeakKeyDictionary()
    kept = owners.setdefault(owner, {})
    key, identity = (router is None, weights is None, x.dtype), _identity(router, weights)
    if key not in kept or kept[key][0] != identity:
        kept[key] = identity, backend.fuse_dense(router, weights, x.dtype)
    return kept[key][1]


def _identity(router: DenseProjection | None, shared: SharedWeights | None) -> object:
    """What is fused holds views of these tensors, so no others can be given their addresses."""
    projections = (router,) if shared is None else (router, *shared[:4])
    tensors = (tensor for one in projections for tensor in one or (None, None))
    addresses = [one.data_ptr() if isinstance(one, torch.Tensor) else one for one in tensors]
    return addresses, shared and shared.activation


def _shared_weights(shared: object, shared_gate: object, x: torch.Tensor) -> SharedWeights | None:
    if (activation := activation_of(shared)) is None:
        return None
    children, hidden = vars(shared)["_modules"], x.shape[1]
    if (up := _projection(children.get("up_proj"), x, hidden, exact=True)) is None:
        return None
    size, gate_proj = up.weight.shape[0], children.get("gate_proj")
    gate = _projection(gate_proj, x, hidden, size, exact=True)
    down = _projection(children.get("down_proj"), x, size, hidden, exact=True)
    output_gate = _projection(shared_gate, x, hidden, 1)
    if down is None or (gate is None and gate_proj is not None):
        return None
    if output_gate is None and shared_gate is not None:
        return None
    return SharedWeights(gate, up, down, output_gate, activation)


def _projection(
    module: object, x: torch.Tensor, columns: int, rows: int | None = None, *, exact: bool = False
) -> DenseProjection | None:
    """With `exact`, the weight is applied in the dtype of `x`, and may be quantized."""
    kind = type(module)
    if isinstance(module, QuantizedLinear) and is_plain(module, QuantizedLinear) and exact:
        matrix = module.matrix()
        fits = matrix.shape[1] == columns and rows in (None, matrix.shape[0])
        return DenseProjection(matrix, module.bias) if fits and matrix.device == x.device else None
    if kind not in _LINEAR or not is_plain(module, kind):
        return None
    tensors = vars(module)["_buffers" if kind is Fp32Logits else "_parameters"]
    weight, bias = tensors.get("weight"), tensors.get("bias")
    if weight is None or weight.dim() != 2 or weight.shape[1] != columns or not weight.numel():
        return None
    dtypes = (x.dtype,) if exact or kind is torch.nn.Linear else FLOAT_DTYPES
    if weight.dtype not in ((torch.float32,) if kind is Fp32Logits else dtypes):
        return None
    if rows not in (None, weight.shape[0]) or not _is_usable(weight, x):
        return None
    if bias is not None and not (bias.shape == weight.shape[:1] and _is_usable(bias, x)):
        return None
    return DenseProjection(weight, bias)


def _is_usable(tensor: torch.Tensor, x: torch.Tensor) -> bool:
    trained = tensor.requires_grad and torch.is_grad_enabled()
    return type(tensor) in _TENSORS and tensor.device == x.device and not trained
