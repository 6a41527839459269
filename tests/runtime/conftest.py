import pytest


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty cache."""
    monkeypatch.setenv("FUSEWRIGHT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"
