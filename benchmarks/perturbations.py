"""Measure how much the scan probability changes between copies of one scan.

Usage: python benchmarks/perturbations.py DATA [--model FILE] [--only NAME ...] [--slices COUNT]

Whole scans come from DATA/heads and single slices from DATA/rsna. The dcm2niix copies need that program.
"""

import argparse
import shutil
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from scipy import interpolate, ndimage

from napari_dgpmil import detect, load_model, load_scan
from napari_dgpmil.detection import Result
from napari_dgpmil.scans import AIR_HU, Geometry, Scan

Perturbation = Callable[[Scan], Scan | None]  # None: not applicable to this scan


def get_geometry(scan: Scan) -> Geometry:
    assert scan.geometry
    return scan.geometry


def map_slices(scan: Scan, function: Callable[[np.ndarray], np.ndarray], pixel_scale: float = 1) -> Scan:
    """Apply `function`, which multiplies the pixel size by `pixel_scale`, to each slice, and round to whole HU."""
    geometry = get_geometry(scan)
    spacing_mm = (geometry.spacing_mm[0] * pixel_scale, geometry.spacing_mm[1] * pixel_scale)
    hu = np.stack([np.rint(function(np.maximum(image, AIR_HU))) for image in scan.hu], dtype=np.float32)
    return Scan(hu, scan.name, replace(geometry, spacing_mm=spacing_mm))


def add_noise(scan: Scan, sigma_hu: float) -> Scan:
    generator = np.random.default_rng(0)
    return map_slices(scan, lambda hu: hu + sigma_hu * generator.standard_normal(hu.shape, np.float32))


def sharpen(scan: Scan) -> Scan:
    """Approximate a sharp kernel by unsharp masking."""
    return map_slices(scan, lambda hu: hu + 2 * (hu - cv2.GaussianBlur(hu, (0, 0), 1.2)))


def move_head(scan: Scan, degrees: float = 0, shift_px: tuple[float, float] = (0, 0)) -> Scan:
    height, width = scan.hu.shape[1:]
    matrix = cv2.getRotationMatrix2D((width / 2, height / 2), degrees, 1) + np.c_[np.zeros((2, 2)), shift_px]
    warp = partial(cv2.warpAffine, M=matrix, dsize=(width, height), flags=cv2.INTER_CUBIC, borderValue=AIR_HU)
    return map_slices(scan, warp)


def pad_field_of_view(scan: Scan, fill_hu: float = AIR_HU) -> Scan:
    return map_slices(scan, lambda hu: np.pad(hu, ((37, 90), (130, 130)), constant_values=fill_hu))


def add_arms(scan: Scan) -> Scan:
    """Draw a raised arm of muscle and bone on each side of the head."""
    padded = pad_field_of_view(scan)
    y_mm, x_mm = (np.indices(padded.hu.shape[1:]).T - np.array(padded.hu.shape[1:]) / 2).T * get_geometry(
        scan
    ).spacing_mm[0]
    radius_mm = np.hypot(y_mm, np.abs(x_mm) - 130)
    arms_hu = np.where(radius_mm < 12, 900, 50) + np.random.default_rng(0).normal(0, 4, radius_mm.shape)
    return map_slices(padded, lambda hu: np.where((radius_mm < 42) & (hu < -200), arms_hu, hu))


def resample_in_plane(scan: Scan, pixel_mm: float) -> Scan:
    pixel_scale = pixel_mm / get_geometry(scan).spacing_mm[0]
    return map_slices(scan, lambda hu: ndimage.zoom(hu, 1 / pixel_scale, order=1), pixel_scale)


def resample_to_1_mm(scan: Scan, order: int) -> Scan | None:
    """Interpolate 1 mm cubic voxels, with splines of `order` along the slice axis."""
    if len(scan.hu) == 1:
        return None
    geometry, positions_mm = get_geometry(scan := resample_in_plane(scan, 1)), get_geometry(scan).positions_mm
    grid_mm = np.arange(positions_mm[0], positions_mm[-1])
    hu = np.rint(interpolate.make_interp_spline(positions_mm, scan.hu, order)(grid_mm)).astype(np.float32)
    origins_mm = interpolate.make_interp_spline(positions_mm, geometry.origins_mm, 1)(grid_mm)
    return Scan(hu, scan.name, Geometry(origins_mm, geometry.axes, geometry.spacing_mm))


def pad_slice_axis(scan: Scan) -> Scan | None:
    """Add three slices of air below the head."""
    if len(scan.hu) == 1:
        return None
    geometry, origins_mm = get_geometry(scan), get_geometry(scan).origins_mm
    added_mm = origins_mm[0] + np.outer(range(-3, 0), origins_mm[1] - origins_mm[0])
    hu = np.pad(scan.hu, ((3, 0), (0, 0), (0, 0)), constant_values=AIR_HU)
    return Scan(hu, scan.name, Geometry(np.r_[added_mm, origins_mm], geometry.axes, geometry.spacing_mm))


PERTURBATIONS: dict[str, Perturbation] = {
    "1 mm voxels, linear": partial(resample_to_1_mm, order=1),
    "1 mm voxels, cubic": partial(resample_to_1_mm, order=3),
    "1 mm pixels": partial(resample_in_plane, pixel_mm=1),
    "noise, 10 HU": partial(add_noise, sigma_hu=10),
    "noise, 20 HU": partial(add_noise, sigma_hu=20),
    "sharp kernel": sharpen,
    "arms": add_arms,
    "shifted": partial(move_head, shift_px=(13.5, -6.25)),
    "rotated 10°": partial(move_head, degrees=10),
    "padded with air": pad_field_of_view,
    "padded with 0 HU": partial(pad_field_of_view, fill_hu=0),
    "padded below": pad_slice_axis,
    "mirrored": partial(map_slices, function=np.fliplr),
    "clipped to 0..100 HU": partial(map_slices, function=partial(np.clip, min=0, max=100)),
}


def generate_copies(scan: Scan, path: Path, names: list[str]) -> Iterator[tuple[str, Scan]]:
    """Yield the perturbations in `names` that apply to `scan`, which was read from `path`."""
    for name, perturb in PERTURBATIONS.items():
        if name in names and (copy := perturb(scan)):
            yield name, copy
    if "dcm2niix" in names and path.is_dir() and shutil.which("dcm2niix"):
        with tempfile.TemporaryDirectory() as directory:
            subprocess.run(["dcm2niix", "-o", directory, "-f", "ct", path], check=True, capture_output=True)
            copies = {copy_path.stem: copy_path for copy_path in Path(directory).glob("*.nii")}
            if "ct_Eq_1" in copies or "ct_Tilt_Eq_1" in copies:
                copies = {stem: copy_path for stem, copy_path in copies.items() if "_Eq" in stem}  # Uneven steps.
            for stem, copy_path in copies.items():
                yield "dcm2niix" + ", tilt corrected" * ("Tilt" in stem), load_scan(copy_path)


def print_table(title: str, pairs: dict[str, list[tuple[Result, Result]]]) -> None:
    """Print one row for each perturbation in `pairs`, which holds the results of originals and of their copies."""
    print(f"\n| {title} | Count | Largest change | Mean change | Changed verdicts | Not assessed |\n{'|---' * 6}|")
    for name, results in pairs.items():
        probabilities = np.array([[result.probability for result in pair] for pair in results], float)  # None: NaN
        changes = np.abs(np.diff(probabilities))
        changed_count = sum(copy.status != original.status for original, copy in results)
        figures = f"{np.nanmax(changes):.3f} | {np.nanmean(changes):.3f} | {changed_count} | {np.isnan(changes).sum()}"
        print(f"| {name} | {len(results)} | {figures} |")


def main() -> None:
    names = [*PERTURBATIONS, "dcm2niix"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--model", type=Path, help="a model file; by default, the bundled model")
    parser.add_argument("--only", nargs="+", choices=names, default=names, metavar="NAME")
    parser.add_argument("--slices", type=int, help="the number of single slices; by default, all")
    arguments = parser.parse_args()
    model = load_model(arguments.model)
    head_paths = sorted((arguments.data_directory / "heads").iterdir())
    head_file_names = {path.name for head_path in head_paths for path in head_path.iterdir()}
    slice_paths = [
        path for path in sorted(arguments.data_directory.glob("rsna/*/*.dcm")) if path.name not in head_file_names
    ]
    for title, paths in (("Whole scans", head_paths), ("Single slices", slice_paths[: arguments.slices])):
        pairs = defaultdict(list)
        for path in paths:
            original = detect(scan := load_scan(path), model)
            for name, copy in generate_copies(scan, path, arguments.only):
                pairs[name].append((original, detect(copy, model)))
        print_table(title, pairs)


if __name__ == "__main__":
    main()
