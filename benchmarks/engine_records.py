"""The jobs of `engine.py`, and the files through which its processes talk."""

import contextlib
import fcntl
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

_CHOICES = (
    ("check", "serve", "time"),
    ("bf16", "fp8", "int4", "shared"),
    ("stock", "moekit"),
    ("", "nocompile"),
)


class Job(NamedTuple):
    task: str
    model: str
    host: str
    variant: str = ""

    @classmethod
    def parse(cls, text: str) -> Self:
        job = cls(*text.split(":"))
        if any(word not in choices for word, choices in zip(job, _CHOICES, strict=True)):
            raise ValueError(text)
        return job

    @classmethod
    def stage(cls, text: str) -> list[Self]:
        return [cls.parse(one) for one in text.split(",")]

    def __str__(self) -> str:
        return ":".join(filter(None, self))


class Records(NamedTuple):
    work: Path
    results: Path

    def log(self, name: str) -> Path:
        return self.results / f"{name.replace(':', '-')}.log"

    def note(self, name: str, **figures: object) -> None:
        """At once, so that a run that is cut short keeps what it had."""
        with (self.results / "notes.jsonl").open("a") as file:
            print(json.dumps([name, figures]), file=file)

    def merged(self) -> dict[str, dict[str, Any]]:
        results: dict[str, dict[str, Any]] = {}
        for line in (self.results / "notes.jsonl").read_text().splitlines():
            name, figures = json.loads(line)
            results.setdefault(name, {}).update(figures)
        return results

    def mark(self, event: str) -> None:
        (self.work / event).touch()

    def unmark(self, event: str) -> None:
        (self.work / event).unlink(missing_ok=True)

    def has(self, event: str) -> bool:
        return (self.work / event).exists()

    def wait_for(self, event: str) -> None:
        while not self.has(event):
            time.sleep(0.2)

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        with (self.work / "turn").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield
        time.sleep(0.02)  # so that a process that was waiting gets the next turn
