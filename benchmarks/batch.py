"""Time and peak memory of `dgpmil detect --report` on generated cohorts: python benchmarks/batch.py [SCAN_COUNT...]

`compare` gives the batch row of `benchmarks/speed.py`.
"""

import argparse
import io
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import psutil
from pydicom import Dataset, uid
from pydicom.dataset import FileMetaDataset
from timing import Comparison

from napari_dgpmil import detect, load_scan
from napari_dgpmil_samples import create_phantom

COMPARED_SCAN_COUNT, BASELINE_CALL_COUNT = 200, 20
PATIENT_PLACEHOLDER = "19999999"  # in the PatientID and every UID; replaced by a number of the same length


def compare(data_directory: Path) -> Iterator[Comparison]:
    """Compare the command on COMPARED_SCAN_COUNT readings of one 36-slice series with as many calls of `detect`."""
    path = data_directory / "heads/rsna-bleed"
    scan = load_scan(path)
    time_detections = partial(
        timeit.repeat, lambda: detect(replace(scan), device="cpu"), number=1, repeat=BASELINE_CALL_COUNT
    )
    # The baseline runs before and after the command, since a machine's speed drifts over minutes.
    earlier_seconds = time_detections()[1:]
    options = ["--tables-only", "--device", "cpu"]
    seconds, _ = measure_command([path] * COMPARED_SCAN_COUNT, options, poll_seconds=60)  # Polling takes CPU time.
    detect_seconds = np.median(earlier_seconds + time_detections())
    yield Comparison(
        f"{COMPARED_SCAN_COUNT} scans from disk to table",
        f"{COMPARED_SCAN_COUNT} times `detect` on the loaded scan",
        seconds,
        float(detect_seconds * COMPARED_SCAN_COUNT),
    )


def measure_command(paths: Sequence[Path], options: Sequence[str], poll_seconds: float = 0.2) -> tuple[float, float]:
    """Return the seconds that `dgpmil detect --report` takes, and the peak resident MB of it and its children."""
    with tempfile.TemporaryDirectory() as report_directory:
        command = [sys.executable, "-m", "napari_dgpmil", "detect", *paths, "--report", report_directory, *options]
        start_time, peak_bytes = time.perf_counter(), 0
        process = psutil.Popen(command, stdout=subprocess.DEVNULL)
        while True:
            with suppress(psutil.NoSuchProcess):
                processes = [process, *process.children(recursive=True)]
                peak_bytes = max(peak_bytes, sum(member.memory_info().rss for member in processes))
            with suppress(psutil.TimeoutExpired):
                if exit_status := process.wait(poll_seconds):
                    raise SystemExit(f"dgpmil detect exited with status {exit_status}.")
                return time.perf_counter() - start_time, peak_bytes / 1e6


def encode_template_series(slice_count: int) -> list[bytes]:
    """Return DICOM files of the phantom's `slice_count` central slices, at half its resolution."""
    phantom = create_phantom()
    assert phantom.geometry
    first_index, uid_prefix, files = (len(phantom.hu) - slice_count) // 2, f"2.25.{PATIENT_PLACEHOLDER}", []
    for index in range(first_index, first_index + slice_count):
        dataset = Dataset()
        dataset.file_meta = FileMetaDataset()
        dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
        dataset.set_pixel_data(np.rint(phantom.hu[index, ::2, ::2]).astype(np.int16), "MONOCHROME2", 16)
        attributes = {
            "SOPClassUID": uid.CTImageStorage, "Modality": "CT", "PatientID": PATIENT_PLACEHOLDER,
            "StudyInstanceUID": f"{uid_prefix}1", "SeriesInstanceUID": f"{uid_prefix}2",
            "FrameOfReferenceUID": f"{uid_prefix}3", "SOPInstanceUID": f"{uid_prefix}4{index}",
            "RescaleSlope": 1, "RescaleIntercept": 0, "SliceThickness": phantom.geometry.thickness_mm,
            "PixelSpacing": [round(2 * spacing, 4) for spacing in phantom.geometry.spacing_mm],
            "ImagePositionPatient": phantom.geometry.origins_mm[index].round(4).tolist(),
            "ImageOrientationPatient": [1, 0, 0, 0, 1, 0],
        }  # fmt: skip
        dataset.update(attributes)  # type: ignore[arg-type]
        dataset.save_as(file := io.BytesIO(), enforce_file_format=True)
        files.append(file.getvalue())
    return files


def write_cohort(template: Sequence[bytes], scan_count: int, output_directory: Path) -> None:
    """Write `scan_count` patients with the slices in `template`, one subdirectory each."""
    for patient_index in range(scan_count):
        patient_id = str(10_000_000 + patient_index)
        (directory := output_directory / patient_id).mkdir()
        for index, content in enumerate(template):
            (directory / f"{index}.dcm").write_bytes(content.replace(PATIENT_PLACEHOLDER.encode(), patient_id.encode()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scan_counts", nargs="*", type=int, default=[200, 2000])
    parser.add_argument("--slices", type=int, default=2, choices=range(1, 29), metavar="1..28", help="in each scan")
    parser.add_argument("--jobs", default="1")
    parser.add_argument("--images", action="store_true", help="write the full report, not only the tables")
    arguments = parser.parse_args()
    template = encode_template_series(arguments.slices)
    options = ["--jobs", arguments.jobs, *([] if arguments.images else ["--tables-only"])]
    print("| Scans | Time | Time per scan | Peak memory |\n|---|---|---|---|")
    for scan_count in arguments.scan_counts:
        with tempfile.TemporaryDirectory() as cohort_directory:
            write_cohort(template, scan_count, Path(cohort_directory))
            seconds, peak_mb = measure_command([Path(cohort_directory)], options)
        print(f"| {scan_count:,} | {seconds:.1f} s | {seconds / scan_count:.3f} s | {peak_mb:.0f} MB |", flush=True)


if __name__ == "__main__":
    main()
