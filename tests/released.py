"""The public surface of the moekit that is imported, as JSON. Run it to record a release."""

import dataclasses
import inspect
import json
from unittest import mock

import typer

import moekit
from moekit import cli
from moekit.formats import scales


def signature_of(function):
    """Each public parameter's name, kind and default. A required one has None."""
    return [
        [name, one.kind.name, None if one.default is one.empty else repr(one.default)]
        for name, one in inspect.signature(function).parameters.items()
        if not name.startswith("_")
    ]


def members_of(kind):
    """Methods with their signatures, and attributes with None. torch's own are left out."""
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    members = dict.fromkeys(field.name for field in fields)
    for base in reversed(kind.__mro__):
        if base.__module__.startswith("moekit."):
            for name in vars(base):
                member = getattr(kind, name)
                members[name] = signature_of(member) if inspect.isroutine(member) else None
    return {name: member for name, member in members.items() if not name.startswith("_")}


def commands():
    with mock.patch.object(typer.Typer, "__call__", autospec=True) as call:
        cli.run([])
    return typer.main.get_command(call.call_args.args[0]).commands


def surface():
    found = {}
    for name in moekit.__all__:
        exported = getattr(moekit, name)
        is_error = isinstance(exported, type) and issubclass(exported, Exception)
        found[name] = None if is_error else signature_of(exported)
        if isinstance(exported, type):
            found |= {f"{name}.{key}": one for key, one in members_of(exported).items()}
    for name, function in inspect.getmembers(scales, inspect.isfunction):
        if function.__module__ == scales.__name__ and not name.startswith("_"):
            found[f"formats.scales.{name}"] = signature_of(function)
    for name, command in commands().items():
        found[f"moekit {name}"] = [
            [
                option,
                "KEYWORD_ONLY" if option.startswith("-") else "POSITIONAL_OR_KEYWORD",
                None if one.required else repr(one.default),
            ]
            for one in command.params
            for option in (*one.opts, *one.secondary_opts)
        ]
    return found


if __name__ == "__main__":
    lines = (f" {json.dumps(name)}: {json.dumps(one)}" for name, one in surface().items())
    print("{\n" + ",\n".join(lines) + "\n}")
