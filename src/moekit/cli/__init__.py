"""The `moekit` command. Each subcommand is a function in a file of its own."""

import io
import re
import signal
import sys
from collections.abc import Sequence
from typing import Annotated

import torch
import typer

import moekit
from moekit.cli import bench, check, doctor, generate, inspect, quantize, tune
from moekit.errors import MoEError

COMMANDS = (
    generate.generate,
    inspect.inspect,
    check.check,
    quantize.quantize,
    bench.bench,
    tune.tune,
    doctor.doctor,
)
INTERRUPTED = 128 + signal.SIGINT
# On the CPU, and inside CUDA's libraries, torch raises a plain RuntimeError.
_NO_MEMORY = re.compile(
    r"(?i)(can't allocate|cannot allocate|not enough|out of) memory.*|bad_alloc"
)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"moekit {moekit.__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """Run, inspect, quantize and time Mixture-of-Experts models.

    Example: moekit generate ibm-granite/granite-3.1-1b-a400m-instruct "What is an expert?"
    """


def run(arguments: Sequence[str]) -> int:
    """Run a command line, and return its exit status."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # A model can write characters that the terminal's encoding lacks.
            stream.reconfigure(errors="backslashreplace")
    app = typer.Typer(
        add_completion=False,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_root)
    for command in COMMANDS:
        app.command()(command)
    try:
        status = app(list(arguments) or ["--help"], prog_name="moekit", standalone_mode=False)
    except (KeyboardInterrupt, typer.Abort):
        status = INTERRUPTED
    except (MoEError, OSError) as error:
        return _fail(str(error), 1)
    except Exception as error:
        if reason := _out_of_memory(error):
            return _fail(f"out of memory: {reason}", 1)
        # A usage error's class is click's or typer's own, depending on typer's version.
        if not hasattr(error, "format_message"):
            raise
        return _fail(f"{error.format_message()} (see --help)", 2)
    if status == INTERRUPTED:
        print("\nmoekit: stopped", file=sys.stderr)
    return status or 0


def _out_of_memory(error: Exception) -> str | None:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return str(error).partition(". If")[0] or "an allocation failed"
    found = _NO_MEMORY.search(str(error)) if isinstance(error, RuntimeError) else None
    return found[0] if found else None


def _fail(message: str, status: int) -> int:
    print(f"moekit: error: {' '.join(message.split())}", file=sys.stderr)
    return status
