"""The files that go with a checkpoint's weights: tokenizer, licence, templates, code and so on."""

from fnmatch import fnmatch
from pathlib import PurePosixPath

from moekit.checkpoints.dialects import SIDE_FILES
from moekit.checkpoints.source import ADAPTER_CONFIG, Checkpoint

# The unquantized weights in other forms, and a trainer's state.
_OTHER_WEIGHTS = (
    *("model.safetensors*", "model-*-of-*.safetensors", "model.bin", "pytorch_model*"),
    *("consolidated*", "tf_model*", "flax_model*", "*.gguf", "optimizer*.pt"),
)


def sort_companions(checkpoint: Checkpoint, files: list[str]) -> tuple[list[str], list[str]]:
    """Of `files`: those that a rewritten checkpoint keeps, and the other copies of its weights."""
    rewritten = {"config.json", *SIDE_FILES, *checkpoint.files}
    if not checkpoint.has_adapter:
        rewritten.add(ADAPTER_CONFIG)  # in the output's folder, it would be applied a second time
    paths = [PurePosixPath(file) for file in files if file not in rewritten]
    weights = {path for path in paths if any(fnmatch(path.name, one) for one in _OTHER_WEIGHTS)}
    # A subfolder that holds such weights is a checkpoint of its own.
    folders = {path.parent for path in weights if path.parent.name}
    kept = [path for path in paths if path not in weights and folders.isdisjoint(path.parents)]
    left = folders | {path for path in weights if not path.parent.name}
    return sorted(map(str, kept)), sorted(map(str, left))
