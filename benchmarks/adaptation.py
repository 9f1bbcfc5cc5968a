"""What `adapt` gains on a simulated site, and what it costs elsewhere: python benchmarks/adaptation.py DATA WORK

A site is CT-ICH, unchanged or shifted. The model is adapted to REVIEWED_SCAN_COUNT random patients of a site and
tested on the others. WORK caches the encodings.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

import cv2
import numpy as np
import pandas as pd
import typer

from napari_dgpmil import load_model
from napari_dgpmil.detection import Status
from napari_dgpmil.models import Model
from napari_dgpmil.models.nn.torch_model import TorchModel
from napari_dgpmil.models.spec import ModelSpec
from napari_dgpmil_training.data.cache import cache_records
from napari_dgpmil_training.data.features import Bags
from napari_dgpmil_training.data.records import UNKNOWN, AnnotatedScan, ScanRecord
from napari_dgpmil_training.data.sources import read_records
from napari_dgpmil_training.data.splits import split_by_patient
from napari_dgpmil_training.engine.latents import LatentBags
from napari_dgpmil_training.evaluation.metrics import compute_auc
from napari_dgpmil_training.monitor import console
from napari_dgpmil_training.recipes.adapt import compute_gp_input_bags, create_adapter, tabulate_scans
from napari_dgpmil_training.recipes.configs import AdaptConfig

REVIEWED_SCAN_COUNT = 30
WINDOW_HU = (-10, 90)  # the range of CT-ICH's images


def add_noise(hu: np.ndarray, deviation_hu: float, sigma_pixels: float, rng: np.random.Generator) -> np.ndarray:
    """Add noise of `deviation_hu`, correlated over `sigma_pixels`, to the unsaturated pixels of the slice `hu`."""
    noise = cv2.GaussianBlur(rng.standard_normal(hu.shape, np.float32), (0, 0), sigma_pixels)
    return hu + noise * (deviation_hu / noise.std()) * ((hu > WINDOW_HU[0] + 2) & (hu < WINDOW_HU[1] - 2))


def sharpen(hu: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Imitate a sharp reconstruction kernel on the slice `hu` by an unsharp mask."""
    return hu + 3 * (hu - cv2.GaussianBlur(hu, (0, 0), 3))


SITES: dict[str, Callable[[np.ndarray, np.random.Generator], np.ndarray]] = {
    "unchanged": lambda hu, _: hu,
    "sharp": sharpen,
    "low-voltage": lambda hu, _: np.where(hu > 0, 1.25 * hu, hu),  # A softer spectrum raises the contrast.
    "low-dose": lambda hu, rng: add_noise(hu, 7, 1.5, rng),  # A quarter of the dose doubles the usual 4 HU.
    "noisy": lambda hu, rng: add_noise(hu, 15, 1.5, rng),
}


def load_shifted_scan(record: ScanRecord, site_name: str) -> AnnotatedScan:
    """Load `record` as the site `site_name` would have imaged it."""
    annotated, rng = record.load(), np.random.default_rng(list(record.name.encode()))
    hu = np.array([SITES[site_name](plane, rng) for plane in annotated.scan.hu]).clip(*WINDOW_HU)
    return replace(annotated, scan=replace(annotated.scan, hu=hu))


def encode_records(
    records: Sequence[ScanRecord], model: Model, torch_model: TorchModel, path: Path
) -> tuple[list[ScanRecord], LatentBags]:
    """Return the usable `records` and the predictions of `model` for them, from the GP inputs cached at `path`."""
    if not path.exists():
        assert model.spec.preprocessing
        scans = cache_records(records, model.spec.preprocessing, path.parent / "cache")
        bags = compute_gp_input_bags(model, torch_model, scans, "auto")
        np.savez(path, **vars(replace(bags, bag_names=tuple(scan.record.name for scan in scans))))
    with np.load(path) as arrays:
        bags = Bags(**arrays)
    records_by_name = {record.name: record for record in records}
    return [records_by_name[name] for name in bags.bag_names], LatentBags.from_gp(torch_model.gp, bags)


def measure_model(spec: ModelSpec, site: LatentBags, other: LatentBags) -> dict[str, float]:
    """Return the metrics of the predictions `site` at the thresholds of `spec`, and the slice AUC of `other`."""
    scans = tabulate_scans(spec, site)
    is_correct = (scans.status == Status.ICH_SUSPECTED) == scans.label
    return {
        "errors": (~is_correct).sum(),
        "sensitivity": is_correct[scans.label == 1].mean(),
        "specificity": is_correct[scans.label == 0].mean(),
        "scan AUC": compute_auc(site.bag_labels, site.scan_probabilities),
        "Brier": ((scans.probability - scans.label) ** 2).mean(),
        "RSNA slice AUC": compute_auc(other.slice_labels, other.probits),
    }


def main(
    data_directory: Path,
    work_directory: Path,
    model_path: Annotated[Path | None, typer.Option("--model")] = None,
    site_names: Annotated[list[str] | None, typer.Option("--site")] = None,
    repeat_count: Annotated[int, typer.Option("--repeats")] = 20,
) -> None:
    """Print each site's mean metrics over `repeat_count` draws of the reviewed patients."""
    model, console.quiet = load_model(model_path), True
    torch_model, directory = TorchModel.from_model(model), work_directory / model.checksum[:16]
    rsna_records = [
        record for record in read_records([data_directory / "rsna-slices"], "brain") if record.split == "test"
    ]
    _, rsna = encode_records(rsna_records, model, torch_model, directory / "rsna.npz")
    base_adapter, rows = create_adapter(model, torch_model.gp, AdaptConfig(), seed=0), []
    for site_name in site_names or SITES:
        records = [
            replace(
                record, fingerprint=record.fingerprint + site_name, load=partial(load_shifted_scan, record, site_name)
            )
            for record in read_records([data_directory / "ct-ich"], None)
        ]
        records, site = encode_records(records, model, torch_model, directory / f"{site_name}.npz")
        sizes = {"reviewed": REVIEWED_SCAN_COUNT, "other": len(records) - REVIEWED_SCAN_COUNT}
        for seed in range(repeat_count):
            is_reviewed = np.array(split_by_patient(records, sizes, seed)) == "reviewed"
            reviewed, test = site.select_bags(is_reviewed), site.select_bags(~is_reviewed)
            rows.append({"site": site_name, "model": "base", **measure_model(model.spec, test, rsna)})
            scan_labels_only = np.where(reviewed.bag_labels[reviewed.bag_indices] == 1, UNKNOWN, 0)
            for name, slice_labels in (("scan labels", scan_labels_only), ("slice labels", reviewed.slice_labels)):
                bags = replace(reviewed, slice_labels=slice_labels)
                adapter = base_adapter.select_replay_weight(bags)
                adaptation = adapter.fit_adaptation([records[index] for index in np.flatnonzero(is_reviewed)], bags)
                metrics = measure_model(adaptation.spec, *map(adaptation.adjust_predictions, (test, rsna)))
                rows.append({"site": site_name, "model": name, **metrics})
    groups = pd.DataFrame(rows).groupby(["site", "model"], sort=False)
    print(groups.mean().assign(**{"worst RSNA slice AUC": groups["RSNA slice AUC"].min()}).round(4).to_string())


if __name__ == "__main__":
    typer.run(main)
