"""Selection of the reader for a path, and the attribution of each data set."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path

from napari_dgpmil.reviews import REVIEW_SUFFIX

from . import cq500, ct_ich, features, label_table, reviewed, rsna
from .records import DataError, ScanRecord, require_both_classes
from .tables import has_columns

LABEL_TABLE_NAMES = ("labels.csv", "labels.xlsx")  # looked for in a directory
_READERS = {
    rsna.TABLE_PATTERN: rsna.read_rsna,
    ct_ich.TABLE_PATTERN: ct_ich.read_ct_ich,
    cq500.TABLE_PATTERN: cq500.read_cq500,
}
# By source name. "rsna" also covers the sources whose names start with "rsna-", and so on.
_ATTRIBUTIONS = {
    rsna.SOURCE: rsna.ATTRIBUTION,
    ct_ich.SOURCE: ct_ich.ATTRIBUTION,
    cq500.SOURCE: cq500.ATTRIBUTION,
    "teknofest": "TEKNOFEST-2021 stroke data set, Ministry of Health of Türkiye (Koç et al. 2022, "
    "doi:10.5152/eurasianjmed.2022.22096), labelled by seven radiologists; "
    "published for research, all rights reserved.",
}


def read_records(paths: Sequence[Path], picture_window: str | None) -> list[ScanRecord]:
    """Return the labelled scans in `paths`, without reading pixels. Raise DataError unless both classes occur.

    Args:
        paths: Label tables, directories of reviews, or data sets in their published layout.
        picture_window: The window of PNG and JPEG images in label tables, as in `find_scans`.
    """
    all_records = chain.from_iterable(_read_path(path, picture_window) for path in paths)
    records = list({(record.name, record.fingerprint): record for record in all_records}.values())
    require_both_classes([record.label for record in records], " and ".join(map(str, paths)))
    return records


def is_feature_table(path: Path) -> bool:
    """Return whether `path` is a table for `read_feature_table`."""
    return path.is_file() and has_columns(path, features.REQUIRED_COLUMNS)


def get_attribution(records: Sequence[ScanRecord]) -> str:
    """Return the credit and the terms of use for the sources of `records`."""
    attributions = (
        next(
            (text for name, text in _ATTRIBUTIONS.items() if f"{source.lower()}-".startswith(f"{name}-")),
            f"The data set {source}.",
        )
        for source in sorted({record.source for record in records})
    )
    return " ".join(dict.fromkeys(attributions))


def _read_path(path: Path, picture_window: str | None) -> list[ScanRecord]:
    if not path.exists():
        raise DataError(f"{path} does not exist.")
    for pattern, read_data_set in _READERS.items():
        for table_path in [path] if path.is_file() else sorted(path.glob(pattern), reverse=True):
            if table_path.match(pattern) and not has_columns(table_path, label_table.REQUIRED_COLUMNS):
                return read_data_set(table_path)
    if table_paths := [item for item in (path, *(path / name for name in LABEL_TABLE_NAMES)) if item.is_file()]:
        if len(table_paths) > 1:
            raise DataError(f"{path} contains both {' and '.join(LABEL_TABLE_NAMES)}. Pass the path of one.")
        return label_table.read_label_table(table_paths[0], picture_window)
    if any(path.glob(f"*{REVIEW_SUFFIX}")):
        return reviewed.read_reviews(path)
    raise DataError(
        f"{path} contains no labels. Expected an RSNA, CQ500 or CT-ICH directory with its table, a directory of "
        "reviews, or a CSV or .xlsx table with the columns path and label."
    )
