"""The script that shows whether a change to the compiler has changed any kernel."""

from argparse import Namespace

import pytest

from fusewright.compiler import writers

pytest.importorskip("torch")

from benchmarks import sources


def test_listings_repeat_and_show_a_change(tmp_path, monkeypatch):
    monkeypatch.setattr(writers, "FEW_KERNELS", 0)  # This takes the path of a model with many kernels.
    options = Namespace(folder=tmp_path, offline=True, machines=list(sources.MACHINES))
    for name in ("old", "new"):
        sources.write(tmp_path / name, ["tiny"], options)
    assert len(list((tmp_path / "old").iterdir())) == len(sources.MACHINES)
    assert sources.differences(tmp_path / "old", tmp_path / "new") == 0
    listing = tmp_path / "new" / "tiny.h100.txt"
    listing.write_text(listing.read_text().replace("float", "double", 1))
    assert sources.differences(tmp_path / "old", tmp_path / "new") == 1
