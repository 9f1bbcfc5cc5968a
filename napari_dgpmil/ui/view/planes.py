"""The planes in which a scan is shown, and the camera settings that make each upright."""

from enum import StrEnum

import numpy as np
from napari import Viewer

AXIS_LETTERS = ("IS", "AP", "RL")  # the negative and positive end of a scan's slice, row and column axes
# From the front, slightly from the patient's left and from above.
VOLUME_VIEW_DIRECTION, VOLUME_UP_DIRECTION = (-0.25, 1.0, -0.35), (1.0, 0.0, 0.0)


class Plane(StrEnum):
    AXIAL = "Axial"
    CORONAL = "Coronal"
    SAGITTAL = "Sagittal"
    VOLUME = "3-D"


AXIS_ORDERS = {Plane.AXIAL: (0, 1, 2), Plane.CORONAL: (1, 0, 2), Plane.SAGITTAL: (2, 0, 1), Plane.VOLUME: (0, 1, 2)}


def get_viewer_plane(viewer: Viewer) -> Plane:
    """Return the plane that the axis order of `viewer` selects, which napari's own buttons can change."""
    dims = viewer.dims
    if dims.ndisplay == 3:
        return Plane.VOLUME
    sliced_axis = dims.order[-3] - dims.ndim + 3 if dims.ndim >= 3 else 0
    return list(Plane)[max(sliced_axis, 0)]


def set_viewer_plane(viewer: Viewer, plane: Plane) -> None:
    """Show `plane` in `viewer` by radiological convention: superior or anterior up, the patient's left on the right."""
    dims, camera = viewer.dims, viewer.scene.camera
    dims.ndisplay = 3 if plane is Plane.VOLUME else 2
    if (offset := dims.ndim - 3) >= 0:
        dims.order = (*range(offset), *(axis + offset for axis in AXIS_ORDERS[plane]))
    # An axial slice is seen from the feet, so the slice axis points away. The opposite would mirror the 3-D view.
    camera.orientation = ("away", "up" if plane in (Plane.CORONAL, Plane.SAGITTAL) else "down", "right")
    if plane is Plane.VOLUME:
        camera.angles = (0, 0, 0)  # Unchanged angles would not be applied again to the new orientation.
        camera.set_view_direction(VOLUME_VIEW_DIRECTION, VOLUME_UP_DIRECTION)


def get_edge_letters(viewer: Viewer, plane: Plane) -> str:
    """Return the anatomical directions at the left, right, top and bottom edges of `viewer`, which shows `plane`."""
    camera = viewer.scene.camera
    if plane is Plane.VOLUME:
        # (superior, posterior, left) is a left-handed basis, which reverses the cross product.
        right, down = np.cross(camera.up_direction, camera.view_direction), np.negative(camera.up_direction)
    else:
        vertical, horizontal = camera.orientation2d
        down, right = np.eye(3)[list(AXIS_ORDERS[plane][1:])]
        down, right = down if vertical == "down" else -down, right if horizontal == "right" else -right
    letters = ""
    for direction in (right, down):
        axis = int(np.abs(direction).argmax())
        letters += AXIS_LETTERS[axis][:: 1 if direction[axis] > 0 else -1]
    return letters
