"""The widget's keyboard shortcuts."""

from enum import Enum


class Shortcut(Enum):
    """A napari key binding and its description."""

    DETECT = "D", "Detect ICH"
    PREVIOUS = "J", "Previous flagged slice"
    NEXT = "K", "Next flagged slice"
    LEAST_CERTAIN = "L", "Least certain slices, in turn"
    HEAT_MAP = "H", "Heat map on or off"
    OUTLINE = "O", "Outline on or off"
    BRAIN = "Q", "Brain window"
    SUBDURAL = "W", "Subdural window"
    BONE = "E", "Bone window"
    AXIAL = "X", "Axial plane"
    CORONAL = "C", "Coronal plane"
    SAGITTAL = "S", "Sagittal plane"
    VOLUME = "T", "3-D view"
    BRUSH = "P", "Paint blood; [ and ] set the size"
    ERASER = "Shift+P", "Erase; [ and ] set the size"
    GROW = "G", "Grow a lesion from a click on blood"
    ACCEPT = "A", "Accept the finding in view"
    REJECT = "R", "Reject the finding in view"
    MARK = "M", "Mark this slice as bleeding"
    BLEED = "B", "Label the scan: bleed"
    NO_BLEED = "N", "Label the scan: no bleed"
    UNDO = "U", "Undo the last change to the review"

    def __init__(self, key: str, description: str) -> None:
        self.key, self.description = key, description
        self.tooltip = f"{description} ({key})"
