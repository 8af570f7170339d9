"""A checkpoint folder or hub repository, as a config and a mapping of tensors.

Tensors are views of memory-mapped files: only what is copied out of them is read.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from moekit.checkpoints.config import read_config
from moekit.errors import MoEError

Source = str | os.PathLike[str]

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
# All that a model needs besides its weights: configs, tokenizer, chat template and licence.
SMALL_FILES = ("*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "LICENSE*", "NOTICE*")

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

    def __init__(self, source: Source, *, headers_only: bool = False) -> None:
        self.folder, self._repository = find_folder(source)
        self.name = os.fspath(source)
        self.config = read_config(self.folder / "config.json")
        self._headers_only = headers_only
        self._open: dict[str, Any] = {}
        self._shards = self._read_index()
        self._unchecked: dict[str, set[str]] = {}  # what the index says that each shard holds
        for name, shard in self._shards.items():
            self._unchecked.setdefault(shard, set()).add(name)
        if not self._shards:
            self._shards = dict.fromkeys(self._file(SINGLE_FILE).keys(), SINGLE_FILE)

    def __getitem__(self, name: str) -> torch.Tensor:
        if self._headers_only:
            return self.header(name)
        try:
            return self._file_of(name).get_tensor(name)
        except (SafetensorError, RuntimeError) as error:
            path = self.folder / self._shards[name]
            raise MoEError(f"cannot read tensor {name} of {path}: {error}") from None

    def header(self, name: str) -> torch.Tensor:
        """On the meta device. Even a mere view would read the tensor's first pages from disk."""
        file = self._file_of(name)
        dtype: str
        if isinstance(file, _RemoteHeader):
            dtype, shape = file.entries[name].dtype, list(file.entries[name].shape)
        else:
            entry = file.get_slice(name)
            dtype, shape = entry.get_dtype(), entry.get_shape()
        if dtype not in _DTYPES:
            raise MoEError(f"tensor {name} has dtype {dtype}, which moekit cannot read")
        if dtype == "F4":  # the header counts values, and torch counts pairs
            shape[-1] //= 2
        return torch.empty(shape, dtype=_DTYPES[dtype], device="meta")

    def __contains__(self, name: object) -> bool:
        return name in self._shards

    def __iter__(self) -> Iterator[str]:
        return iter(self._shards)

    def __len__(self) -> int:
        return len(self._shards)

    def check_shards(self) -> None:
        """Refuse a missing or truncated shard now, not an hour into a load."""
        for shard in list(self._unchecked):
            self._check_listing(shard)

    def release(self) -> None:
        """Unmap the files, so that the pages read so far stop counting as this process's memory."""
        if not self._headers_only:
            self._open.clear()

    def _read_index(self) -> dict[str, str]:
        path = self.folder / INDEX_FILE
        if not path.exists() or (self.folder / SINGLE_FILE).exists():
            return {}
        index = read_config(path)
        shards = dict(index.section("weight_map").values)
        if not shards:
            raise index.refusal("weight_map", "each tensor's file")
        for name, shard in shards.items():
            # Judged by name, since a hub cache is made of links that point out of the folder.
            # Windows' rules know both kinds of separator.
            file = PureWindowsPath(shard) if isinstance(shard, str) else None
            if file is None or file.anchor or ".." in file.parts or file.suffix != ".safetensors":
                raise MoEError(
                    f"{path} puts {name} in {shard!r}; expected a .safetensors file in its folder"
                )
        return shards

    def _check_listing(self, shard: str) -> None:
        held = set(self._file(shard).keys())
        if missing := self._unchecked[shard] - held:
            raise MoEError(f"tensor {min(missing)} is missing from {self.folder / shard}")
        if extra := [name for name in held if name not in self._shards]:
            raise MoEError(
                f"{self.folder / shard} holds tensor {min(extra)}, which its index lacks"
            )
        del self._unchecked[shard]

    def _file_of(self, name: str) -> Any:
        shard = self._shards[name]
        if shard in self._unchecked:
            self._check_listing(shard)
        return self._file(shard)

    def _file(self, shard: str) -> Any:
        if shard not in self._open:
            self._open[shard] = self._open_file(shard)
        return self._open[shard]

    def _open_file(self, shard: str) -> Any:
        path = self.folder / shard
        if self._repository is not None and not path.exists():
            import huggingface_hub as hub

            # A snapshot's folder is named for its commit, so all files come from one revision.
            with _hub_errors(f"cannot fetch {shard} of {self._repository}"):
                if self._headers_only:
                    return _RemoteHeader(self._repository, shard, self.folder.name)
                path = Path(hub.hf_hub_download(self._repository, shard, revision=self.folder.name))
        if not path.is_file():
            others = f", or {INDEX_FILE}: only safetensors is read" if shard == SINGLE_FILE else ""
            raise MoEError(f"{path} is missing; expected that file{others}")
        try:
            return safe_open(path, framework="pt")
        except (SafetensorError, OSError) as error:
            raise MoEError(f"{path} is truncated, damaged or unreadable: {error}") from None


class _RemoteHeader:
    """A shard that is still on the hub."""

    def __init__(self, repository: str, shard: str, revision: str) -> None:
        from huggingface_hub import parse_safetensors_file_metadata

        self.entries = parse_safetensors_file_metadata(repository, shard, revision=revision).tensors

    def keys(self) -> list[str]:
        return list(self.entries)


def find_folder(source: Source) -> tuple[Path, str | None]:
    """The folder that holds a checkpoint's small files, and its hub id if it has one."""
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise MoEError(f"source is {source!r:.80}; expected a checkpoint folder or a hub id")
    folder = Path(source).expanduser()
    if os.path.isdir(folder):
        return folder, None
    if os.path.exists(folder):
        raise MoEError(f"{source} is a file; expected the folder that holds config.json")
    if not isinstance(source, str) or source.count("/") > 1 or source[0] in "./~":
        raise MoEError(f"{source} does not exist; expected a checkpoint folder or a hub id")
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class NoBar(tqdm):
        """These files are small, and usually cached."""

        def __init__(self, *arguments: Any, **keywords: Any) -> None:
            super().__init__(*arguments, **keywords | {"disable": True})

    with _hub_errors(f"{source} is not a folder, and the hub did not supply it"):
        snapshot = snapshot_download(
            source, allow_patterns=[*SMALL_FILES], ignore_patterns="*/*", tqdm_class=NoBar
        )
    return Path(snapshot), source


def small_files(folder: Path) -> set[Path]:
    return {path for pattern in SMALL_FILES for path in folder.glob(pattern) if path.is_file()}


@contextmanager
def _hub_errors(context: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client's errors and its HTTP library's share no base class
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise MoEError(f"{context}: {reason}") from error
