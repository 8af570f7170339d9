"""The process of the `moekit` command: its signals and its exit. `moekit.cli` is the rest."""

import os
import signal
import sys
import warnings
from types import FrameType
from typing import NoReturn


def _stop_at_once(number: int, frame: FrameType | None) -> NoReturn:
    """For when there is nothing to undo. An exception inside torch's import can abort Python."""
    os.write(2, b"\nmoekit: stopped\n")
    os._exit(128 + number)


def _unwind(number: int, frame: FrameType | None) -> NoReturn:
    """As Ctrl-C does, so that a command removes its unfinished files."""
    raise SystemExit(128 + number)


def main() -> NoReturn:
    signal.signal(signal.SIGINT, _stop_at_once)
    from moekit import cli

    signal.signal(signal.SIGTERM, _unwind)
    # Windows has no SIGHUP, and under nohup it has to stay ignored.
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, _unwind)
    warnings.formatwarning = lambda message, *_, **__: f"moekit: warning: {message}\n"
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        status = cli.run(sys.argv[1:])
    except KeyboardInterrupt:
        _stop_at_once(signal.SIGINT, None)
    # Python takes a second to shut torch down, and may wait for a download's threads.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.exit(status)


if __name__ == "__main__":
    main()
