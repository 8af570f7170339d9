"""A call that a release took is still taken. No record is rewritten: add one for a release."""

import json
from pathlib import Path

import pytest

from tests.released import surface

RECORDS = sorted(Path(__file__).parent.glob("data/released_*.json"))


def breaks(old, new):
    """How a call that fits the `old` parameters can fail on the `new` ones."""
    found, by_name = [], {name: (kind, default) for name, kind, default in new}
    for place, (name, kind, default) in enumerate(old):
        if name not in by_name:
            found.append(f"{name} is gone")
        elif default not in (None, by_name[name][1]):
            found.append(f"{name} has another default")
        elif kind != "KEYWORD_ONLY" and new[place : place + 1] != [[name, kind, by_name[name][1]]]:
            found.append(f"{name} has moved")
    known = {name for name, *_ in old}
    required = [name for name, kind, default in new if default is None and "VAR" not in kind]
    return found + [f"{name} is new and required" for name in required if name not in known]


@pytest.mark.parametrize("record", RECORDS, ids=lambda path: path.stem)
def test_every_released_name_takes_the_same_calls(record):
    today, released = surface(), json.loads(record.read_text(encoding="utf-8"))
    assert [name for name in released if name not in today] == []
    faults = {name: breaks(old, today[name]) for name, old in released.items() if old is not None}
    assert {name: found for name, found in faults.items() if found} == {}


def test_each_kind_of_break_is_seen():
    a, b = (["a", "POSITIONAL_OR_KEYWORD", None], ["b", "POSITIONAL_OR_KEYWORD", "1"])
    assert RECORDS and not breaks([a, b], [a, b, ["c", "KEYWORD_ONLY", "2"]])
    assert breaks([a, b], [a]) == ["b is gone"]
    assert breaks([a, b], [b, a]) == ["a has moved", "b has moved"]
    assert breaks([b], [[*b[:2], "2"]]) == ["b has another default"]
    assert breaks([a], [a, ["c", "KEYWORD_ONLY", None]]) == ["c is new and required"]
