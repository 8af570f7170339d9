"""A server loads every installed plug-in, so each must do nothing until it is switched on."""

import sys
from importlib import metadata

import pytest

from moekit import MoEError
from tests.integrations.installed import write_moekit_metadata

HOSTS = [
    ("vllm", "vllm.general_plugins", "MOEKIT_VLLM"),
    ("sglang", "sglang.srt.plugins", "MOEKIT_SGLANG"),
]


@pytest.mark.parametrize(("host", "group", "variable"), HOSTS)
def test_a_plugin_leaves_its_host_alone_unless_switched_on(
    host, group, variable, tmp_path, monkeypatch
):
    (package,) = metadata.distributions(path=[str(write_moekit_metadata(tmp_path))])
    register = package.entry_points.select(group=group)["moekit"].load()
    for name in [host, *(name for name in sys.modules if name.startswith(f"{host}."))]:
        monkeypatch.setitem(sys.modules, name, None)  # importing it now raises

    monkeypatch.delenv(variable, raising=False)
    register()
    monkeypatch.setenv(variable, "0")
    register()
    monkeypatch.setenv(variable, "yes")
    with pytest.raises(MoEError, match=f"{variable} is 'yes'; expected one of 0, 1"):
        register()
