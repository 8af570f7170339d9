"""An output folder that gets a whole checkpoint or nothing, and never costs the input."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from moekit.errors import MoEError

_PARTIAL = ".partial-"
# No reader takes a folder for a checkpoint without this, so it is the last in and the first out.
_KEYSTONE = "config.json"


def output_folder(given: Path) -> Path:
    if (expanded := os.path.expanduser(given)).startswith("~"):
        raise MoEError(f"{given} names the home folder of an unknown user")
    return Path(os.path.realpath(expanded))


@contextmanager
def staged(destination: Path, inputs: Iterable[Path], overwrite: bool) -> Iterator[Path]:
    """A scratch folder, whose files become those of `destination` if nothing goes wrong.

    A folder that exists is kept and only its contents change: it may be a mount point, and it has
    an owner and a mode.
    """
    for path in inputs:
        if any(step.is_relative_to(destination) for step in _steps(path)):
            raise MoEError(f"{destination} holds the model being read; expected another folder")
    _require_free(destination, overwrite)
    destination.parent.mkdir(parents=True, exist_ok=True)
    place = destination if destination.exists() else destination.parent
    scratch = Path(tempfile.mkdtemp(prefix=f".{destination.name}{_PARTIAL}", dir=place))
    try:
        (new := scratch / "new").mkdir()
        yield new
        _require_free(destination, overwrite)  # again, since hours may have passed
        if destination.exists():
            _exchange(destination, new, scratch / "old")
        else:
            new.rename(destination)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _steps(path: Path) -> Iterator[Path]:
    """Where `path` is, and each link that it goes through."""
    for _ in range(40):  # as many as Linux follows
        yield (path := path.parent.resolve() / path.name)
        if not path.is_symlink():
            return
        path = path.parent / path.readlink()


def _contents(folder: Path) -> list[Path]:
    """Without scratch folders, nor what a new file system starts with."""
    return [
        path
        for path in folder.iterdir()
        if path.name != "lost+found" and not (path.name.startswith(".") and _PARTIAL in path.name)
    ]


def _require_free(destination: Path, overwrite: bool) -> None:
    if not destination.exists() or (destination.is_dir() and not _contents(destination)):
        return
    if not overwrite:
        raise MoEError(f"{destination} already exists; choose another folder, or pass --overwrite")
    if not (destination / _KEYSTONE).is_file() or not any(destination.glob("*.safetensors")):
        raise MoEError(f"{destination} is not a checkpoint folder, so it will not be replaced")


def _exchange(destination: Path, new: Path, old: Path) -> None:
    old.mkdir()
    leaving = sorted(_contents(destination), key=lambda path: path.name != _KEYSTONE)
    coming = sorted(new.iterdir(), key=lambda path: path.name == _KEYSTONE)
    moves = [(path, old / path.name) for path in leaving]
    moves += [(path, destination / path.name) for path in coming]
    try:
        for source, target in moves:
            source.rename(target)
    except BaseException:
        for source, target in reversed(moves):
            if not os.path.lexists(source):
                target.rename(source)
        raise
