"""Matching a module's name against a config's lists, which can have entries for every layer."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from moekit.errors import MoEError

# Publishers, transformers and the servers name the same blocks and projections differently.
_SYNONYMS = (
    ("mlp", "ffn", "block_sparse_moe", "feed_forward"),
    ("gate_proj", "w1"),
    ("up_proj", "w3"),
    ("down_proj", "w2"),
)
_USUAL = {word: words[0] for words in _SYNONYMS for word in words}
_WRAPPERS = re.compile(r"(?:(?:model|language_model|backbone)\.)*")
_LAYER = re.compile(r"layers\.(\d+)\.")
_ESCAPED_LAYER = re.compile(r"layers\\\.(\d+)\\\.(?![*?{])")


class Expressions:
    """Regular expressions, each under the config's entry that it comes from."""

    def __init__(self, origin: str, expressions: Mapping[str, str]) -> None:
        # One that spells out a layer's number is tried on that layer's modules alone.
        self._by_layer: dict[str, list[tuple[int, str, re.Pattern[str]]]] = defaultdict(list)
        for position, (entry, expression) in enumerate(expressions.items()):
            try:
                compiled = re.compile(expression)
            except re.error as error:
                raise MoEError(f"{origin}: {expression!r} is not a regex: {error}") from None
            layer = None if set("(|") & set(expression) else _ESCAPED_LAYER.search(expression)
            self._by_layer[layer[1] if layer else ""].append((position, entry, compiled))

    def first(self, module: str) -> str | None:
        """The earliest entry that matches from the start of `module`."""
        found = [
            (position, entry)
            for layer in ("", *_LAYER.findall(module))
            for position, entry, compiled in self._by_layer.get(layer, ())
            if compiled.match(module)
        ]
        return min(found)[1] if found else None


class ModuleList:
    """Entries, with or without `*`, that name a module or one that contains it."""

    def __init__(self, entries: Iterable[str]) -> None:
        self._entries = dict.fromkeys(entries)
        wild = {
            entry: rf".*\.{'.*'.join(map(re.escape, entry.split('*')))}\."
            for entry in self._entries
            if "*" in entry
        }
        self._wild = Expressions("", wild)

    def find(self, module: str) -> str | None:
        """The longest entry that is spelled out, or else the earliest with a wildcard."""
        words = module.split(".")
        for length in range(len(words), 0, -1):
            for start in range(len(words) - length + 1):
                if (entry := ".".join(words[start : start + length])) in self._entries:
                    return entry
        return self._wild.first(f".{module}.")

    def __contains__(self, module: str) -> bool:
        return self.find(module) is not None


def usual_name(module: str) -> str:
    """One spelling for all of a module's."""
    words = _WRAPPERS.sub("", module, count=1).split(".")
    return ".".join(_USUAL.get(word, word) for word in words)


def other_spellings(module: str) -> Iterator[str]:
    """With each synonym of its block and projection, and as the servers fuse gate and up."""
    *path, last = module.split(".")
    endings: tuple[str, ...] = next((words for words in _SYNONYMS[1:] if last in words), (last,))
    if endings[0] in ("gate_proj", "up_proj"):
        endings = (*endings, "gate_up_proj")
    for block in _SYNONYMS[0]:
        renamed = [block if word in _SYNONYMS[0] else word for word in path]
        yield from (".".join((*renamed, ending)) for ending in endings)
