"""Where a checkpoint's files are: in a folder, or in a hub repository and its cache."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

from moekit.errors import MoEError

Source = str | os.PathLike[str]

# All that a model needs besides its weights: configs, tokenizer, chat template and licence.
SMALL_FILES = ("*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "LICENSE*", "NOTICE*")
_GGUF = (
    "{} is a GGUF file, llama.cpp's format, which moekit does not read; "
    "expected the safetensors checkpoint that it was converted from"
)


@dataclass(frozen=True)
class Location:
    """`folder` holds the small files. A repository's other files all come from one `commit`."""

    folder: Path
    repository: str | None = None
    commit: str | None = None
    subfolder: str = ""

    def fetch(self, file: str) -> Path:
        """Its path on this machine, after a download if it needs one."""
        if self.repository is None or (self.folder / file).exists():
            return self.folder / file
        from huggingface_hub import hf_hub_download

        with _hub_errors(f"cannot fetch {file} of {self.repository}"):
            return Path(hf_hub_download(self.repository, self._path(file), revision=self.commit))

    def list_files(self, skip: Path) -> list[str]:
        """Every file at any depth, but hidden ones and those in the folder `skip`."""
        if self.repository is not None:
            from huggingface_hub import list_repo_files

            try:
                with _hub_errors(f"cannot list the files of {self.repository}"):
                    paths = map(Path, list_repo_files(self.repository, revision=self.commit))
            except MoEError as error:
                warnings.warn(f"only the files in the cache are used: {error}", stacklevel=2)
            else:
                inside = (path for path in paths if path.is_relative_to(self.subfolder))
                files = (path.relative_to(self.subfolder).as_posix() for path in inside)
                return [file for file in files if "/." not in f"/{file}" and is_inside(file)]
        return [path.relative_to(self.folder).as_posix() for path in _walk(self.folder, {skip})]

    def remote_header(self, file: str) -> dict[str, tuple[str, list[int]]]:
        """The dtype and shape of each tensor in a shard that is still on the hub."""
        from huggingface_hub import parse_safetensors_file_metadata

        assert self.repository is not None
        with _hub_errors(f"cannot fetch {file} of {self.repository}"):
            header = parse_safetensors_file_metadata(
                self.repository, self._path(file), revision=self.commit
            )
        return {name: (entry.dtype, list(entry.shape)) for name, entry in header.tensors.items()}

    def refuse_gguf(self) -> None:
        """For a checkpoint that lacks a file: it may be of another kind altogether."""
        if self.repository is not None and self.repository.lower().endswith("gguf"):
            raise MoEError(_GGUF.format(f"each model in {self.repository}"))
        if file := min(self.folder.glob("*.gguf"), default=None):
            raise MoEError(_GGUF.format(file))

    def _path(self, file: str) -> str:
        return Path(self.subfolder, file).as_posix()


def locate(source: Source, revision: str | None = None, subfolder: str | None = None) -> Location:
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise MoEError(f"source is {source!r:.80}; expected a checkpoint folder or a hub id")
    if revision is not None and not (isinstance(revision, str) and revision):
        raise MoEError(f"revision is {revision!r:.80}; expected a branch, a tag or a commit")
    subfolder = "" if subfolder is None else subfolder
    if not is_inside(subfolder):
        raise MoEError(f"subfolder is {subfolder!r:.80}; expected a path inside the checkpoint")
    folder = Path(os.path.expanduser(source))
    if os.path.isdir(folder):
        if revision not in (None, "main"):
            warnings.warn(
                f"{folder} is a folder, so revision={revision!r} has no effect", stacklevel=2
            )
        return Location(folder / subfolder)
    if folder.suffix.lower() == ".gguf":
        raise MoEError(_GGUF.format(source))
    if os.path.exists(folder):
        raise MoEError(f"{source} is a file; expected the folder that holds config.json")
    if not isinstance(source, str) or source.count("/") > 1 or source[0] in "./~":
        raise MoEError(f"{source} does not exist; expected a checkpoint folder or a hub id")
    with _hub_errors(f"{source} is not a folder, and the hub did not supply it"):
        snapshot = _snapshot(source, revision, Path(subfolder))
    return Location(snapshot / subfolder, source, snapshot.name, subfolder)


def is_inside(path: object) -> bool:
    """Judged by name, since a hub cache is made of links that point out of their folder."""
    if not isinstance(path, str):
        return False
    parsed = PureWindowsPath(path)  # whose rules know both kinds of separator
    return not parsed.anchor and ".." not in parsed.parts


def small_files(folder: Path) -> set[Path]:
    return {path for pattern in SMALL_FILES for path in folder.glob(pattern) if path.is_file()}


def _walk(folder: Path, skipped: set[Path]) -> Iterator[Path]:
    """It follows links to folders, but none that leads back to where it has been."""
    skipped = skipped | {folder.resolve()}
    for path in folder.iterdir():
        if path.name.startswith(".") or path.name in ("__pycache__", "lost+found"):
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and path.resolve() not in skipped:
            yield from _walk(path, skipped)


def _snapshot(repository: str, revision: str | None, subfolder: Path) -> Path:
    """The cache's folder for a revision, which is named for its commit, with the small files."""
    import huggingface_hub as hub
    from huggingface_hub.errors import GatedRepoError, LocalEntryNotFoundError, OfflineModeIsEnabled
    from huggingface_hub.utils.tqdm import tqdm

    class NoBar(tqdm):
        """These files are small, and usually cached."""

        def __init__(self, *arguments: Any, **keywords: Any) -> None:
            super().__init__(*arguments, **keywords | {"disable": True})

    try:
        snapshot = hub.snapshot_download(
            repository,
            revision=revision,
            allow_patterns=[(subfolder / pattern).as_posix() for pattern in SMALL_FILES],
            ignore_patterns=(subfolder / "*/*").as_posix(),
            tqdm_class=NoBar,
        )
    except (LocalEntryNotFoundError, GatedRepoError, OfflineModeIsEnabled):
        # transformers caches only the files that it reads, which the hub's client calls an
        # incomplete snapshot when it cannot fetch the others. Its release 1 also asks the hub for
        # the files of a revision that is a commit, even offline.
        config = subfolder / "config.json"
        cached = hub.try_to_load_from_cache(repository, config.as_posix(), revision=revision)
        if not isinstance(cached, str):
            raise
        return Path(cached).parents[len(subfolder.parts)]
    return Path(snapshot)


@contextmanager
def _hub_errors(context: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client's errors and its HTTP library's share no base class
        # An HTTP error's first line has only its status. The hub's reason follows it.
        reason = " ".join(str(error).split()) or type(error).__name__
        raise MoEError(f"{context}: {reason}") from error
