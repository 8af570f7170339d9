import pytest

from moekit.tuning import files


@pytest.fixture
def user(tmp_path, monkeypatch):
    """An empty MOEKIT_CONFIG_DIR, under Triton 3.6."""
    (tmp_path / "user").mkdir()
    monkeypatch.setenv("MOEKIT_CONFIG_DIR", str(tmp_path / "user"))
    monkeypatch.setattr(files, "triton_version", lambda: "3.6")
    return tmp_path / "user"
