"""What a recipe returns."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from napari_dgpmil.models import Model
from napari_dgpmil.reports.tables import write_csv

from ..data.records import ScanRecord

# The labels of the base model and the new one -> their predictions on scans that the new one did not train on, with
# the columns that `summarize_scans` reads.
type Comparison = Mapping[str, pd.DataFrame]


class TrainingResult(NamedTuple):
    model: Model
    split: Mapping[ScanRecord, str]  # each record's split name; no weight is fitted to "test" or "validation"
    comparison: Comparison | None = None  # None: `train` compares the models on those two splits


def write_split(path: Path, split: Mapping[ScanRecord, str]) -> None:
    """Write `split` to the new CSV file `path`."""
    rows = ((record.source, record.name, record.label, split_name) for record, split_name in split.items())
    write_csv(path, ("source", "scan", "label", "part"), rows)
