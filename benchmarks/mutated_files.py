"""Assess mutated files under memory and time limits: python benchmarks/mutated_files.py DATA [COUNT]

Each must give a result or a ScanError. A crash, a timeout or another exception ends the run after printing the seed.
"""

import faulthandler
import resource
import sys
import tarfile
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import SimpleITK

from napari_dgpmil import detect, load_model
from napari_dgpmil.scans import ScanError, find_scans, load_scan

MAX_MEMORY_BYTES, TIMEOUT_SECONDS = 4 * 2**30, 45
DEFAULT_COPY_COUNT = 2000
PIXEL_DATA_TAG = b"\xe0\x7f\x10\x00"


def mutate_content(content: bytes, rng: np.random.Generator) -> bytes:
    """Return `content` with random edits. Half of the copies have them in the header, where parsers branch most."""
    mutated, header_size = bytearray(content), max(content.rfind(PIXEL_DATA_TAG), 0) + 400
    max_offset = len(content) if rng.random() < 0.5 else min(header_size, len(content))
    for _ in range(rng.choice([1, 2, 8, 40])):
        offset, size = int(rng.integers(max_offset)), int(rng.choice([1, 2, 4, 64]))
        replacements = (rng.bytes(size), bytes(size), b"\xff" * size, b"", rng.bytes(2 * size))
        mutated[offset : offset + size] = replacements[rng.choice(5, p=[0.5, 0.2, 0.2, 0.05, 0.05])]
    return bytes(mutated[: int(rng.integers(max_offset))] if rng.random() < 0.1 else mutated)


def write_other_formats(slice_path: Path, output_directory: Path) -> list[Path]:
    """Write the DICOM slice `slice_path` in each single-file volume format and as tar archives."""
    image = SimpleITK.GetImageFromArray(load_scan(slice_path).hu.astype(np.int16))
    image.SetSpacing((0.5, 0.5, 5))
    for suffix in ("nii", "nii.gz", "nrrd", "mha"):
        SimpleITK.WriteImage(image, output_directory / f"raw.{suffix}")
    for suffix in ("nrrd", "mha"):
        SimpleITK.WriteImage(image, output_directory / f"compressed.{suffix}", useCompression=True)
    with (
        tarfile.open(output_directory / "slice.tar", "w") as archive,
        tarfile.open(output_directory / "slice.tgz", "w:gz") as compressed_archive,
    ):
        archive.add(slice_path, slice_path.name)
        compressed_archive.add(slice_path, slice_path.name)
    return sorted(output_directory.iterdir())


def assess_mutated_files(data_directory: Path, copy_count: int, work_directory: Path) -> None:
    """Assess `copy_count` mutated copies of the files in `data_directory`/formats, and print the outcomes."""
    paths = sorted(path for path in (data_directory / "formats").rglob("*") if path.is_file())
    paths += write_other_formats(data_directory / "formats/bleed-slice.dcm", work_directory)
    resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))  # The decoder workers inherit it.
    model, outcomes, max_seconds = load_model(), Counter[str](), 0.0
    for seed in range(copy_count):
        print(f"\rSeed {seed}", end="", file=sys.stderr)
        source_path = paths[seed % len(paths)]
        path = work_directory / f"mutated-{source_path.name}"
        path.write_bytes(mutate_content(source_path.read_bytes(), np.random.default_rng(seed)))
        faulthandler.dump_traceback_later(TIMEOUT_SECONDS, exit=True)
        start = time.perf_counter()
        try:
            outcomes.update(detect(reference.load(), model, "cpu").verdict for reference in find_scans(path))
        except ScanError:
            outcomes["Unreadable"] += 1
        max_seconds = max(max_seconds, time.perf_counter() - start)
    faulthandler.cancel_dump_traceback_later()
    print(f"\n{copy_count} copies of {len(paths)} files: {dict(outcomes)}; the slowest took {max_seconds:.1f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        assess_mutated_files(
            Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else DEFAULT_COPY_COUNT, Path(directory)
        )
