"""Showing the progress of long work."""

import contextlib
from collections.abc import Callable, Iterator

Progress = Callable[[int, int], None]  # (steps done, steps in all)


@contextlib.contextmanager
def progress_bar(label: str) -> Iterator[Progress]:
    """A bar on a terminal's stderr. Elsewhere it prints nothing."""
    import rich.console  # a slow import
    import rich.progress

    console = rich.console.Console(stderr=True)
    columns = rich.progress.Progress.get_default_columns()
    with rich.progress.Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task(label, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
