"""A kernel is named only by its own files, and a class's name has one meaning."""

import collections
import re
from pathlib import Path

import pytest

import moekit
from moekit.backends.triton.variants import KERNELS

PACKAGE = Path(moekit.__file__).parent
SOURCES = {
    path.relative_to(PACKAGE).as_posix(): path.read_text(encoding="utf-8")
    for path in PACKAGE.rglob("*.py")
}


@pytest.mark.parametrize("kernel", KERNELS)
def test_only_its_own_files_the_registry_and_version_1_name_a_kernel(kernel):
    named = re.compile(
        rf"""["'.]{kernel}\b|\b{kernel.replace("_", ".")}[ _]?(?:gemm|kernel)""", re.I
    )
    naming = {path for path, text in SOURCES.items() if named.search(text) and "cpu/" not in path}
    words = set(kernel.split("_"))
    others = {path for path in naming if not words <= set(re.split(r"[/._]", path))}
    assert naming - others
    assert others <= {"backends/triton/variants/__init__.py", "tuning/version_1.py"}


def test_no_two_classes_share_a_name():
    names = (name for text in SOURCES.values() for name in re.findall(r"^class (\w+)", text, re.M))
    assert [name for name, count in collections.Counter(names).items() if count > 1] == []
