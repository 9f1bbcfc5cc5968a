"""`detect_many`: a batch as a DataFrame."""

import os
from collections.abc import Iterable
from concurrent.futures import Executor
from typing import TYPE_CHECKING

from napari_dgpmil.models import Model, load_model
from napari_dgpmil.progress import ProgressCallback
from napari_dgpmil.reports.tables import EXPORT_COLUMNS, FLOAT_SCAN_COLUMNS, build_scan_row, get_scan_columns

from .engine import run_batch
from .items import list_scans
from .options import BatchOptions

if TYPE_CHECKING:
    import pandas as pd


def detect_many(
    paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    executor: Executor | None = None,
    *,
    model: Model | None = None,
    device: str = "auto",
    threshold: float | str | None = None,
    picture_window: str | None = None,
    identifiers: bool = False,
    reviews: bool = False,
    progress_callback: ProgressCallback | None = None,
) -> pd.DataFrame:
    """Assess every scan under `paths`, and return one row for each, with the columns of scans.csv.

    A scan that cannot be read, or whose worker dies, has the status "not_assessed" and a reason.

    Args:
        paths: One file or directory, or several.
        executor: Any `concurrent.futures.Executor`, such as Dask's `client.get_executor()`. Its workers must see
            `paths` and the model file at the same locations. Two threads of this process by default.
        model: The bundled model by default.
        device: "auto", "cpu", "cuda" or "mps", as each worker sees it.
        threshold: A probability or a preset name; the model's own threshold by default.
        picture_window: "brain" if PNG or JPEG images were saved in a brain window.
        identifiers: Add the patient id, study date and time, accession number and UIDs.
        reviews: Add the saved reviews, and measure the edited masks.
        progress_callback: Called with (completed_count, total_count) scans. It raises to cancel.
    """
    import pandas as pd  # Slow to import.

    if not isinstance(executor, Executor | None):
        raise TypeError(
            f"executor must be a concurrent.futures.Executor, not {type(executor).__name__}. "
            "For a Dask client pass client.get_executor(), and pass a model as model=."
        )
    if not isinstance(model, Model | None):
        raise TypeError(f"model must be a Model, not {type(model).__name__}. Pass load_model(path).")
    options = BatchOptions(model or load_model(), device, threshold, identifiers, reviews)
    items = list_scans([paths] if isinstance(paths, str | os.PathLike) else paths, picture_window)
    rows = [build_scan_row(output.record) for output in run_batch(items, options, executor, progress_callback)]
    columns = [column for column in get_scan_columns(identifiers) if column not in EXPORT_COLUMNS]
    return pd.DataFrame(rows, columns=columns).astype(dict.fromkeys(FLOAT_SCAN_COLUMNS, float))
