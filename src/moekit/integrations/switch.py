"""The variable that turns a server's plug-in on. A server loads every plug-in that is installed."""

import os

from moekit.errors import require_choice


def is_on(variable: str) -> bool:
    value = os.environ.get(variable) or "0"
    require_choice(variable, value, ("0", "1"))
    return value == "1"
