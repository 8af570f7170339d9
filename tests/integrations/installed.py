"""Packages' metadata in a folder, so that entry points are found whether or not pip has run."""

import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]


def write_metadata(folder, package, entry_points):
    info = folder / f"{package}-0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 0\n")
    sections = [
        "\n".join([f"[{group}]", *(f"{name} = {target}" for name, target in entries.items()), ""])
        for group, entries in entry_points.items()
    ]
    (info / "entry_points.txt").write_text("\n".join(sections))
    return folder


def write_moekit_metadata(folder):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    return write_metadata(folder, "moekit", project["entry-points"])
