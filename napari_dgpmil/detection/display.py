"""Display conventions that the viewer and the reports share."""

from napari_dgpmil.scans import Scan

MIN_HEAT_FRACTION = 0.4  # of a slice's peak; the heat map is not drawn below it
FLAGGED_COLOR, NEGATIVE_COLOR, ATTENTION_COLOR = "#d9480f", "#74a9cf", "#845ef7"


def get_orientation_letters(scan: Scan) -> str:
    """Return the letters for the left, right, top and bottom edges of `scan`, a `Validation.scan`; or none."""
    return "RLAP" if scan.geometry and scan.geometry.oriented else ""
