"""Time `load_scan` against a plain pydicom loop: python benchmarks/speed.py DATA loading"""

import tempfile
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import pydicom
from baselines import load_with_pydicom
from timing import Comparison, compare_timings

from napari_dgpmil.scans import load_scan

LONG_SERIES_LENGTH = 1200


def write_long_series(source_directory: Path, output_directory: Path) -> None:
    """Write LONG_SERIES_LENGTH uncompressed slices, 0.2 mm apart, by repeating those in `source_directory`."""
    images = sorted(map(pydicom.dcmread, source_directory.iterdir()), key=lambda image: image.ImagePositionPatient[2])
    for index in range(LONG_SERIES_LENGTH):
        image = images[index * len(images) // LONG_SERIES_LENGTH]
        image.ImagePositionPatient = [*images[0].ImagePositionPatient[:2], round(0.2 * index, 1)]
        image.SOPInstanceUID, image.InstanceNumber = pydicom.uid.generate_uid(), index + 1
        image.save_as(output_directory / f"{index:04}.dcm")


def compare(data_directory: Path) -> Iterator[Comparison]:
    """Yield the rows for 36 and for 1,200 uncompressed slices, made from the heads under `data_directory`."""
    with tempfile.TemporaryDirectory() as long_directory, warnings.catch_warnings(action="ignore"):
        write_long_series(data_directory / "heads/ge-tilted", Path(long_directory))
        for directory, round_count in ((data_directory / "heads/rsna-bleed", 15), (Path(long_directory), 3)):
            work = f"Loading {len(list(directory.iterdir())):,} uncompressed slices"
            jobs = partial(load_scan, directory), partial(load_with_pydicom, directory)
            yield compare_timings(work, "A plain pydicom loop", *jobs, round_count=round_count)
