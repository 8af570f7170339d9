"""`patch`: moekit's layers in place of a transformers model's MoE blocks."""

import dataclasses
from typing import Any, NoReturn, TypeVar

import torch

from moekit.checkpoints.config import JsonConfig
from moekit.checkpoints.dialects import find_dialect
from moekit.checkpoints.families import Architecture, describe
from moekit.checkpoints.layers import Request, build_layer, weight_format
from moekit.checkpoints.stored import Modules
from moekit.errors import FLOAT_DTYPES, MoEError
from moekit.formats.format import Format
from moekit.layer import MoE
from moekit.options import Options
from moekit.parallel.settings import Parallel

Host = TypeVar("Host", bound=torch.nn.Module)


class Adapter(torch.nn.Module):
    """A layer, for a family whose decoder does not call its block as `block(x)`."""

    def __init__(self, layer: MoE, call: str) -> None:
        super().__init__()
        self.layer, self.call = layer, call

    def forward(self, x: torch.Tensor, input_ids: torch.Tensor | None = None) -> Any:
        if self.call == "token ids":
            return self.layer(x, token_ids=input_ids)
        if self.call == "with weights":
            output, routing = self.layer(x, return_routing=True)
            return output, routing.weights
        assert self.layer.to_logits is not None
        rows = x.reshape(-1, x.shape[-1])
        logits = self.layer.to_logits(rows)
        return self.layer(rows, logits=logits), logits


def patch(
    model: Host,
    *,
    quantize: Format | str | None = None,
    options: Options = Options(),
    parallel: Parallel | None = None,
) -> Host:
    """Swap a transformers model's MoE blocks for moekit's layers, in place, and return it.

    The layers borrow the model's expert weights, or with `quantize` or `parallel` replace them.
    A model that is refused is left as it was.
    """
    format = weight_format(quantize)
    if not isinstance(model, torch.nn.Module) or not hasattr(
        getattr(model, "config", 0), "to_dict"
    ):
        raise MoEError(f"model is a {type(model).__name__}; expected a transformers model")
    if any(isinstance(module, MoE) for module in model.modules()):
        raise MoEError("model already has moekit's layers; expected one that is not patched")
    config = _live_config(model)
    architecture = describe(config)
    paths = find_blocks(model, architecture)

    def build(index: int, *, rehearsal: bool) -> MoE:
        block = model.get_submodule(paths[index])
        hosted, tensors = _split_block(block, paths[index], architecture)
        largest = max(tensors.values(), key=torch.Tensor.numel)
        is_packed = not largest.is_floating_point() or largest.element_size() == 1
        dtype: Any = model.dtype if is_packed else largest.dtype
        request = Request(
            device=largest.device, dtype=dtype, quantize=format, options=options, parallel=parallel
        )
        if rehearsal:
            _require_values(tensors, finite=format is not None)
            request = dataclasses.replace(request, quantize=None, parallel=None)
        prefix = paths[index] + "."
        modules = Modules(tensors, ((name, name.removeprefix(prefix)) for name in tensors), prefix)
        dialect = find_dialect(config) if is_packed else None
        return build_layer(modules, architecture, dialect, index, request, hosted)

    # Every block is tried first, without copies. Then each is freed as soon as it is replaced.
    for index in paths:
        build(index, rehearsal=True)
    for index, path in paths.items():
        install(model, path, build(index, rehearsal=False), architecture)
    return model


def find_blocks(model: torch.nn.Module, architecture: Architecture) -> dict[int, str]:
    """Each MoE layer's block, by its path in the model."""
    paths = {}
    for path, module in model.named_modules():
        number = path.rpartition(".")[0].rpartition(".")[2]
        if hasattr(module, "experts") and number.isdigit():
            paths[int(number)] = path
    if tuple(paths) != architecture.moe_layers:
        raise MoEError(
            f"the model has MoE blocks in layers {list(paths)}; "
            f"expected them in {list(architecture.moe_layers)}, from its config"
        )
    return paths


def install(model: torch.nn.Module, path: str, layer: MoE, architecture: Architecture) -> None:
    from transformers.utils import output_capturing

    call = architecture.layout.call
    block = layer if call == "rows" else Adapter(layer, call)
    model.set_submodule(path, block.train(model.training))
    # transformers finds router logits by the router's class, which is now gone.
    record = getattr(output_capturing, "install_output_capuring_hook", None)  # sic
    if record is not None and layer.router.table is None:
        record(layer.to_logits, "router_logits", 0)
    model.__dict__["save_pretrained"] = _refuse_to_save


def _refuse_to_save(*arguments: object, **keywords: object) -> NoReturn:
    raise MoEError(
        "save_pretrained would write moekit's tensor names, which nothing loads; "
        "save the model before patching it, or use `moekit quantize`"
    )


def _live_config(model: Any) -> JsonConfig:
    values = model.config.to_dict()
    for module in model.modules():
        # Some releases of transformers fix gpt-oss's constants in code, whatever its config says.
        if type(module).__name__ == "GptOssExperts":
            values |= {"swiglu_limit": module.limit, "swiglu_alpha": module.alpha}
    return JsonConfig("the model's config", values)


def _split_block(
    block: torch.nn.Module, path: str, architecture: Architecture
) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """The modules that stay the host's, with any adapters and hooks, and the other tensors."""
    layout = architecture.layout
    kept = {"shared": layout.shared, "shared_gate": layout.shared_gate}
    if layout.latent and architecture.latent_size:
        kept["to_latent"], kept["from_latent"] = layout.latent
    hosted = {role: block.get_submodule(name) for role, name in kept.items() if name}
    tensors = {
        f"{path}.{name}": tensor
        for name, tensor in block.state_dict().items()
        if name.partition(".")[0] not in kept.values()
    }
    return hosted, tensors


def _require_values(tensors: dict[str, torch.Tensor], *, finite: bool) -> None:
    for name, tensor in tensors.items():
        if tensor.is_meta or type(tensor) is not torch.Tensor:
            found = "on the meta device" if tensor.is_meta else f"a {type(tensor).__name__}"
            raise MoEError(f"tensor {name} is {found}; expected a whole tensor, in memory")
        if finite and tensor.dtype in FLOAT_DTYPES and tensor.dim() == 3:
            if not torch.stack(tensor.aminmax()).isfinite().all():
                raise MoEError(f"tensor {name} holds NaN or infinity; expected finite values")
