"""The phantom, and sample downloads from a server on loopback."""

import hashlib
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from napari_dgpmil.scans import ScanError
from napari_dgpmil_samples import DOWNLOADS, download, downloads


@pytest.fixture
def served_directory(tmp_path, monkeypatch):
    """Serve the sample ge-tilted, redefined as two small files."""
    (directory := tmp_path / "served").mkdir()
    registry = {}
    for name in ("1.dcm", "2.dcm"):
        (directory / name).write_text(name)
        registry[f"ge-tilted/{name}"] = hashlib.sha256(name.encode()).hexdigest()
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=directory)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("DGPMIL_SAMPLES", str(tmp_path / "samples"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setitem(DOWNLOADS, "ge-tilted", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setattr(downloads, "read_registry", lambda name: registry)
        yield directory
        server.shutdown()


def test_the_phantom_says_that_it_is_synthetic_and_has_a_left_sided_lesion(positive_scan, negative_scan):
    assert "synthetic" in positive_scan.name.lower() and "synthetic" in positive_scan.cautions[0]
    columns = np.nonzero((positive_scan.hu[14] > 60) & (negative_scan.hu[14] < 45))[1]
    assert np.median(columns) > positive_scan.hu.shape[2] * 0.6


def test_a_sample_is_downloaded_once(served_directory):
    assert (download("ge-tilted") / "2.dcm").read_text() == "2.dcm"
    (served_directory / "2.dcm").unlink()
    assert (download("ge-tilted") / "2.dcm").read_text() == "2.dcm"


def test_a_modified_download_is_rejected(served_directory):
    (served_directory / "1.dcm").write_text("modified")
    with pytest.raises(ScanError, match=r"1\.dcm"):
        download("ge-tilted")


def test_an_unknown_sample_lists_the_known_ones():
    with pytest.raises(ScanError, match="rsna-bleed or ge-tilted"):
        download("head")
