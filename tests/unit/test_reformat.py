"""The resampling behind the coronal, sagittal and 3-D views."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from napari_dgpmil.scans import Geometry, Scan
from napari_dgpmil.ui.view.reformat import ReformatGrid, ReformattedVolume


def create_scan(steps_mm, shear=0.0, thickness_mm=7.0):
    heights_mm = np.r_[0, np.cumsum(steps_mm)]
    hu = np.broadcast_to(np.float32(heights_mm)[:, None, None], (len(heights_mm), 12, 10))
    geometry = Geometry(np.outer(heights_mm, [0, shear, 1]), np.eye(3)[[1, 0]], (0.5, 0.8), thickness_mm)
    return Scan(hu, "ramp", geometry)


@given(st.lists(st.floats(0.3, 7), min_size=1, max_size=8), st.floats(-0.4, 0.4), st.data())
def test_a_voxel_painted_in_a_reformat_is_the_scans_voxel(steps_mm, shear, data):
    scan = create_scan(steps_mm, shear)
    voxel = data.draw(st.tuples(*(st.integers(0, size - 1) for size in scan.hu.shape)))
    grid, mask = ReformatGrid(scan), np.zeros(scan.hu.shape, np.uint8)
    volume, point = ReformattedVolume(mask, grid), grid.map_from_scan(voxel)
    assert grid.map_to_scan(np.array(point)) == voxel
    plane = volume[:, point[1]]
    plane[point[0], point[2]] = 1
    volume[:, point[1]] = plane
    assert np.argwhere(mask).tolist() == [list(voxel)] and np.asarray(volume)[point] == 1


def test_uneven_slices_are_interpolated_at_their_true_positions():
    scan = create_scan([2, 2, 7, 1, 5])
    profile = ReformattedVolume(scan.hu, grid := ReformatGrid(scan))[:, 3, 3]
    expected = (np.arange(grid.shape[0]) * 0.5 - 0.75).clip(0, 17)
    assert grid.scale == (0.5, 0.5, 0.8) and np.allclose(profile, expected, atol=1e-5)


def test_a_gap_is_not_filled_with_interpolated_tissue():
    scan = create_scan([5, 5, 5, 25, 5, 5, 5], thickness_mm=5)
    profile = ReformattedVolume(scan.hu, ReformatGrid(scan), fill_value=-1024)[:, 3, 3]
    assert np.count_nonzero(profile == -1024) * 0.5 == 20
