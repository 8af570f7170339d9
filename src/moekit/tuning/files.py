"""Tuned files: finding the one that suits a layer, reading it and writing it."""

import json
import os
import re
import warnings
from collections.abc import Callable, Iterator
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from moekit.errors import MoEError
from moekit.tuning import servers, version_1
from moekit.tuning.records import Gpu, KernelConfig, Kernels, Problem

VERSION = 1
SHIPPED = Path(__file__).parent / "tuned"
_NAME = re.compile(r".*,sm=(\d+),device=(.+),triton=([\d.]+)\.json")
_warned: set[Path] = set()


class Tuned(NamedTuple):
    source: str
    entries: dict[int, KernelConfig]  # by token count


UNTUNED = Tuned("the defaults", {})


def user_folder() -> Path | None:
    folder = os.environ.get("MOEKIT_CONFIG_DIR")
    return Path(os.path.expanduser(folder)) if folder else None


def triton_version() -> str:
    for name in ("triton", "pytorch-triton"):
        try:
            return ".".join(metadata.version(name).split(".")[:2])
        except metadata.PackageNotFoundError:
            continue
    return "0.0"


def file_name(problem: Problem) -> str:
    gpu = problem.gpu
    target = f"sm={gpu.architecture},device={_device(gpu)},triton={triton_version()}"
    return f"{_stem(problem)},{target}.json"


def find(problem: Problem, kernels: Kernels) -> Tuned:
    """The best file that is sound. One that is not gets a warning, once."""
    for path, reader in _candidates(problem, kernels):
        try:
            return Tuned(str(path), _checked(reader(path), problem, kernels))
        except (OSError, ValueError) as error:
            warn_once(path, str(error))
    return UNTUNED


def warn_once(path: Path, reason: str) -> None:
    if path not in _warned:
        _warned.add(path)
        warnings.warn(f"ignoring the tuned file {path}: {reason}", stacklevel=2)


def read(path: Path, kernels: Kernels) -> dict[int, KernelConfig]:
    content = servers.read_object(path)
    if content.get("version") != VERSION:
        raise MoEError(f"its version is {content.get('version')!r}; this moekit reads {VERSION}")
    try:
        entries = content["entries"].items()
        return {int(tokens): version_1.from_entry(kernels, **entry) for tokens, entry in entries}
    except (AttributeError, KeyError, TypeError) as error:
        raise MoEError(f"its entries are not configs by token count ({error!r})") from None


def read_to_extend(path: Path, problem: Problem, kernels: Kernels) -> dict[int, KernelConfig]:
    """Nothing if there is no file. A broken one is refused, as it would be overwritten."""
    try:
        return _checked(read(path, kernels), problem, kernels) if path.exists() else {}
    except ValueError as error:
        raise MoEError(f"cannot add to {path}: {error}; move it away or mend it") from None


def write(path: Path, entries: dict[int, KernelConfig]) -> None:
    """Whole or not at all, an entry a line."""
    lines = (
        f'    "{tokens}": {json.dumps(version_1.to_entry(entries[tokens]))}'
        for tokens in sorted(entries)
    )
    body = ",\n".join(lines)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{os.getpid()}.partial")
    try:
        partial.write_text(f'{{\n  "version": {VERSION},\n  "entries": {{\n{body}\n  }}\n}}\n')
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _checked(
    entries: dict[int, KernelConfig], problem: Problem, kernels: Kernels
) -> dict[int, KernelConfig]:
    if not entries or min(entries) < 1:
        raise MoEError(f"its token counts are {sorted(entries)}; expected some, all positive")
    for tokens, config in entries.items():
        if fault := kernels[config.kernel].config_fault(problem, config):
            raise MoEError(f"at {tokens} tokens, {fault}")
    return entries


def _stem(problem: Problem) -> str:
    sizes = f"E={problem.experts},k={problem.top_k},H={problem.hidden},I={problem.intermediate}"
    return f"{sizes},{'gated' if problem.gated else 'ungated'},format={problem.format}"


def _device(gpu: Gpu) -> str:
    return re.sub(r"[^\w-]", "_", gpu.name)


def _candidates(
    problem: Problem, kernels: Kernels
) -> Iterator[tuple[Path, Callable[[Path], dict[int, KernelConfig]]]]:
    """The user's before ours; this GPU before its architecture; this Triton, then the newest."""
    user, current, gpu = user_folder(), triton_version(), problem.gpu
    if user is not None and not user.is_dir():
        warn_once(user, "MOEKIT_CONFIG_DIR names it, but it is not a folder")
    for folder in (user, SHIPPED):
        if folder is None:
            continue
        ranked = []
        for path in folder.glob(f"{_stem(problem)},sm={gpu.architecture},*.json"):
            if match := _NAME.fullmatch(path.name):
                version = [int(part) for part in re.findall(r"\d+", match[3])]
                ranked.append(((match[2] == _device(gpu), match[3] == current, version), path))
        yield from (
            (path, lambda path: read(path, kernels)) for _, path in sorted(ranked, reverse=True)
        )
        if folder is user:
            for path in servers.find(folder, problem, current):
                yield path, lambda path: servers.read(path, problem, kernels)
