"""A checkpoint folder or hub repository, as a config and a mapping of tensors.

Tensors are views of memory-mapped files: only what is copied out of them is read.
"""

import os
import re
import warnings
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from moekit.checkpoints.config import read_config
from moekit.checkpoints.hub import Source as Source
from moekit.checkpoints.hub import is_inside, locate
from moekit.errors import MoEError

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
# How the file begins that a clone without Git LFS has in place of a large one.
_LFS_POINTER = b"version https://git-lfs"
# Reopening a file parses its whole header, so files stay mapped until this much has been read.
_RELEASE_BYTES = 64 << 20
# Prediction layers and other modalities. A flaw in them matters only to a caller who reads them.
_SPARE = re.compile(
    r"(?:^|\.)(?:mtp|nextn|visual|(?:mtp|vision|audio)_\w+|multi_modal_projector)\."
)
_LAYER = re.compile(r"(?:^|\.)layers\.(\d+)\.")

_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F4": torch.float4_e2m1fn_x2,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
}


class Checkpoint(Mapping[str, torch.Tensor]):
    """A hub repository's shards are downloaded as they are first needed.

    With `headers_only` none is, and every tensor is on the meta device.
    """

    def __init__(
        self,
        source: Source,
        *,
        revision: str | None = None,
        subfolder: str | None = None,
        headers_only: bool = False,
    ) -> None:
        self.location = locate(source, revision, subfolder)
        self.folder = self.location.folder
        self.name = os.fspath(source)
        if not os.path.exists(self.folder / "config.json"):
            self.location.refuse_gguf()
            if os.path.exists(self.folder / ADAPTER_CONFIG):
                raise MoEError(
                    f"{self.name} is an adapter, with no model; "
                    "expected its base model, as in load_model(base, adapter=...)"
                )
        self.config = read_config(self.folder / "config.json")
        self._headers_only = headers_only
        self._open: dict[str, Any] = {}
        self._bytes_read = 0
        self._lost: dict[str, str] = {}  # spare tensors that cannot be read, and why
        self._unchecked: dict[str, set[str]] = {}  # what the index says that each shard holds
        file = self._weights_file()
        if file.endswith(".json"):
            self._shards = self._read_index(file)
            for name, shard in self._shards.items():
                self._unchecked.setdefault(shard, set()).add(name)
        else:
            self._shards = dict.fromkeys(self._file(file).keys(), file)
        self.files = {file, *self._shards.values()}  # that hold or list the tensors

    def __getitem__(self, name: str) -> torch.Tensor:
        return self.header(name) if self._headers_only else self.read(name)

    def read(self, name: str) -> torch.Tensor:
        """Even with `headers_only`, unless its shard is still on the hub."""
        if isinstance(file := self._file_of(name), dict):
            return self.header(name)
        try:
            tensor: torch.Tensor = file.get_tensor(name)
        except (SafetensorError, RuntimeError) as error:
            path = self.folder / self._shards[name]
            raise MoEError(f"cannot read tensor {name} of {path}: {error}") from None
        self._bytes_read += tensor.nbytes
        return tensor

    def header(self, name: str) -> torch.Tensor:
        """On the meta device. Even a mere view would read the tensor's first pages from disk."""
        file = self._file_of(name)
        if isinstance(file, dict):  # the header of a shard that is still on the hub
            dtype, shape = file[name]
        else:
            entry = file.get_slice(name)
            dtype, shape = entry.get_dtype(), entry.get_shape()
        if dtype not in _DTYPES:
            raise MoEError(f"tensor {name} has dtype {dtype}, which moekit cannot read")
        if dtype == "F4":  # the header counts values, and torch counts pairs
            shape = [*shape[:-1], shape[-1] // 2]
        return torch.empty(shape, dtype=_DTYPES[dtype], device="meta")

    def __contains__(self, name: object) -> bool:
        return name in self._shards

    def __iter__(self) -> Iterator[str]:
        return iter(self._shards)

    def __len__(self) -> int:
        return len(self._shards)

    def names_under(self, prefix: str) -> list[str]:
        """The names that start with `prefix`, found without a pass over the others."""
        names = self._sorted_names
        following = (names[at] for at in range(bisect_left(names, prefix), len(names)))
        return list(takewhile(lambda name: name.startswith(prefix), following))

    def check_shards(self, *, spare: bool = False) -> None:
        """Refuse a missing or truncated shard now, not an hour into a load.

        A shard of spare tensors alone is opened only with `spare`. If it cannot be, or its index
        is wrong about such tensors, the mapping becomes what is really there.
        """
        for shard, names in list(self._unchecked.items()):
            if not all(map(self._is_spare, names)):
                self._check_listing(shard)
            elif spare:
                try:
                    self._check_listing(shard)
                except MoEError as error:
                    warnings.warn(f"{error}. The language model does not need it", stacklevel=2)
                    self._relist(shard, set(), str(error))

    @property
    def has_adapter(self) -> bool:
        """Whether a folder holds an adapter, which `from_pretrained` applies to its weights.

        In a repository the weights may have it merged already: `from_pretrained` ignores them, and
        takes the base model that the adapter names.
        """
        is_folder = self.location.repository is None
        has_weights = any(self.folder.glob("adapter_model.*"))
        return is_folder and has_weights and (self.folder / ADAPTER_CONFIG).exists()

    def release(self) -> None:
        """Unmap the files, so that the pages read so far stop counting as this process's memory."""
        if self._bytes_read >= _RELEASE_BYTES:
            self._open.clear()
            self._bytes_read = 0

    @cached_property
    def _sorted_names(self) -> list[str]:
        return sorted(self._shards)

    def _weights_file(self) -> str:
        """The index or the only shard, chosen as transformers chooses it."""
        if named := self.config.text("transformers_weights", ""):
            if not is_inside(named) or not named.removesuffix(".index.json").endswith(
                ".safetensors"
            ):
                expected = "a .safetensors file or its index, in the checkpoint's folder"
                raise self.config.refusal("transformers_weights", expected)
            return named
        single, index = self.folder / SINGLE_FILE, self.folder / INDEX_FILE
        if not index.exists():
            return SINGLE_FILE
        if not single.exists():
            return INDEX_FILE
        if single.name not in read_config(index).section("weight_map").values.values():
            warnings.warn(
                f"{self.folder} holds both {SINGLE_FILE} and an index of shards. As in "
                f"transformers, {SINGLE_FILE} is read: remove it if the shards are newer",
                stacklevel=2,
            )
        return SINGLE_FILE

    def _read_index(self, file: str) -> dict[str, str]:
        path = self.location.fetch(file)
        index = read_config(path)
        shards = dict(index.section("weight_map").values)
        if not shards:
            raise index.refusal("weight_map", "each tensor's file")
        accepted = set()
        for name, shard in shards.items():
            if not (isinstance(shard, str) and shard in accepted):
                if not is_inside(shard) or not shard.endswith(".safetensors"):
                    raise MoEError(
                        f"{path} puts {name} in {shard!r}; "
                        "expected a .safetensors file in its folder"
                    )
                accepted.add(shard)
        return shards

    def _is_spare(self, name: str) -> bool:
        if _SPARE.search(name):
            return True
        # DeepSeek and GLM number their prediction layers on from the model's own.
        layer = _LAYER.search(name)
        return layer is not None and int(layer[1]) in self._prediction_layers

    @cached_property
    def _prediction_layers(self) -> range:
        text = self.config.section("text_config") if self.config.get("text_config") else self.config
        first, count = text.get("num_hidden_layers"), text.get("num_nextn_predict_layers")
        return range(first, first + count) if type(first) is type(count) is int else range(0)

    def _check_listing(self, shard: str) -> None:
        path, listed = self.folder / shard, self._unchecked[shard]
        held = {name for name in self._file(shard).keys() if self._shards.get(name, shard) == shard}
        if missing := [name for name in listed - held if not self._is_spare(name)]:
            raise MoEError(f"tensor {min(missing)} is missing from {path}")
        if extra := [name for name in held - listed if not self._is_spare(name)]:
            raise MoEError(f"{path} holds tensor {min(extra)}, which its index lacks")
        self._relist(shard, held, f"it is missing from {path}")

    def _relist(self, shard: str, held: set[str], reason: str) -> None:
        if (listed := self._unchecked.pop(shard)) != held:
            self._lost |= dict.fromkeys(listed - held, reason)
            # A new dictionary, since a caller may be iterating over this one.
            kept = {name: file for name, file in self._shards.items() if name not in self._lost}
            self._shards = kept | dict.fromkeys(sorted(held), shard)
            vars(self).pop("_sorted_names", None)

    def _file_of(self, name: str) -> Any:
        if self._shards.get(name) in self._unchecked:
            self._check_listing(self._shards[name])
        if name in self._lost:
            raise MoEError(f"cannot read tensor {name}: {self._lost[name]}")
        return self._file(self._shards[name])

    def _file(self, shard: str) -> Any:
        if shard not in self._open:
            self._open[shard] = self._open_file(shard)
        return self._open[shard]

    def _open_file(self, shard: str) -> Any:
        path = self.folder / shard
        if self.location.repository is not None and not path.exists():
            try:
                if self._headers_only:
                    return self.location.remote_header(shard)
                path = self.location.fetch(shard)
            except MoEError:
                self.location.refuse_gguf()
                raise
        if not os.path.isfile(path):
            self.location.refuse_gguf()
            others = f", or {INDEX_FILE}: only safetensors is read" if shard == SINGLE_FILE else ""
            raise MoEError(f"{path} is missing; expected that file{others}")
        return open_safetensors(path)


def open_safetensors(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise MoEError(f"{path} is a Git LFS pointer; fetch its tensors with git lfs pull")
        return safe_open(path, framework="pt")
    except OSError as error:
        raise MoEError(f"cannot read {path}: {error.strerror or error}") from None
    except SafetensorError as error:
        raise MoEError(f"{path} is truncated or damaged: {error}") from None
