"""Real series from public repositories, pinned by commit and checked by hash."""

from importlib.resources import files
from pathlib import Path

from napari_dgpmil.progress import ProgressCallback, report_progress
from napari_dgpmil.scans import ScanError

GITHUB = "https://raw.githubusercontent.com"
DOWNLOADS = {  # name -> the URL of its directory
    # Brain CT Hemorrhage Dataset, Copyright RSNA, 2019; for non-commercial use.
    "rsna-bleed": f"{GITHUB}/ahmad-alqaisi215/Automated-Brain-Hemorrhage-Detection-in-CT-Scans"
    "/23a34a97004b050f5f7252389e49a3fc71055fe3/tmp/uploads/",
    # dcm_qa_ct, Copyright 2019 Chris Rorden; BSD 2-Clause.
    "ge-tilted": f"{GITHUB}/neurolabusc/dcm_qa_ct/d03e30e4c5c8ad07bf16422b96efc3e91e233dc5/In/GE/",
}


def read_registry(name: str) -> dict[str, str]:
    """Return relative path -> SHA-256 for the files of the sample `name`."""
    lines = (line.split() for line in files(__package__).joinpath("registry.txt").read_text("utf-8").splitlines())
    return {path: digest for path, digest in lines if path.startswith(f"{name}/")}


def download(name: str, progress_callback: ProgressCallback | None = None) -> Path:
    """Return the directory of the sample `name`, a key of DOWNLOADS, in the user's cache or under DGPMIL_SAMPLES.

    Only missing or modified files are fetched. `progress_callback` is called after each file.
    """
    import pooch

    if name not in DOWNLOADS:
        raise ScanError(f"There is no sample {name!r}; choose {' or '.join(DOWNLOADS)}.")
    hashes = read_registry(name)
    urls = {path: DOWNLOADS[name] + path.partition("/")[2] for path in hashes}
    cache = pooch.create(pooch.os_cache("napari-dgpmil"), "", env="DGPMIL_SAMPLES", registry=hashes, urls=urls)
    for completed_count, path in enumerate(hashes, start=1):
        try:
            cache.fetch(path)
        except (OSError, ValueError) as error:  # OSError: network or disk; ValueError: hash mismatch
            raise ScanError(f"Could not download the sample {path}: {error}") from error
        report_progress(progress_callback, completed_count, len(hashes))
    return Path(cache.abspath, name)
