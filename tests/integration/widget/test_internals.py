"""The private napari APIs that ui/napari_internals.py relies on. The other widget tests use them on the canvas."""

import ast
from pathlib import Path

import numpy as np
import pytest
from napari.layers import Labels
from napari.utils._proxies import PublicOnlyProxy

from napari_dgpmil.ui import napari_internals
from napari_dgpmil.ui.napari_internals import MaskLayer, get_data_to_world, set_fast_slicing, unwrap_viewer


def test_no_other_module_uses_a_private_attribute_of_another_object():
    paths = set()
    for path in Path(napari_internals.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            is_private = isinstance(node, ast.Attribute) and node.attr.startswith("_") and not node.attr.endswith("__")
            if is_private and node.attr != "_replace" and ast.unparse(node.value) != "self":
                paths.add(path.name)
    assert paths == {"napari_internals.py"}


def test_every_overridden_method_exists_in_napari():
    assert [name for name in vars(MaskLayer) if not name.startswith("__") and not hasattr(Labels, name)] == []


def test_the_viewer_is_unwrapped(viewer):
    assert unwrap_viewer(PublicOnlyProxy(viewer)) is viewer


@pytest.mark.parametrize("contour", [0, 1, 3])
def test_the_outline_equals_naparis(contour):
    labels = np.zeros((40, 50), np.uint8)
    labels[0:12, 8:30], labels[10:25, 25:45] = 1, 2
    layer, expected = MaskLayer(labels), Labels(labels)
    layer.contour = expected.contour = contour
    assert np.array_equal(layer._slice.image.view, expected._slice.image.view)


def test_a_stroke_reports_its_slices_and_finishes_once():
    layer, events = MaskLayer(np.zeros((5, 30, 30), np.uint8)), []
    layer.events.edit.connect(lambda event: events.append(list(event.indices)))
    layer.events.edit_finished.connect(lambda: events.append("finished"))
    with layer.block_history():
        layer.paint((1, 5, 5), 1)
        layer.paint((3, 5, 5), 1)
    assert events == [[1], [3], "finished"]


def test_fast_slicing_leaves_the_layer_list_alone_and_follows_a_new_scale(viewer):
    layer = viewer.add_image(np.arange(4.0)[:, None, None] * np.ones((4, 16, 16)), rgb=False)
    set_fast_slicing(viewer, layer, True)
    event_types = []
    layer.events.connect(lambda event: event_types.append(event.type))
    viewer.dims.set_point(0, 3)
    assert event_types == [] and layer.get_value((3, 0, 0)) == 3
    layer.scale = (2, 1, 1)
    viewer.dims.set_point(0, 2)
    assert layer._slice.image.raw.max() == 1
    viewer.layers.clear()


def test_fast_slicing_draws_the_same_pixels_without_a_thumbnail(viewer):
    layer = viewer.add_image(np.random.default_rng(0).random((3, 16, 16)), scale=(5, 2, 3), rgb=False)
    assert get_data_to_world(layer)((1, 1, 1)) == pytest.approx((5, 2, 3))
    viewer.dims.set_current_step(0, 2)
    expected = viewer.screenshot(flash=False)
    viewer.dims.set_current_step(0, 0)
    thumbnail = layer.thumbnail
    set_fast_slicing(viewer, layer, True)
    viewer.dims.set_current_step(0, 2)
    assert np.array_equal(viewer.screenshot(flash=False), expected) and layer.thumbnail is thumbnail
    set_fast_slicing(viewer, layer, False)
    viewer.dims.set_current_step(0, 1)
    assert layer.thumbnail is not thumbnail
    viewer.layers.clear()
