"""Edits of a Segmentation that keep one label for each connected lesion."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from napari_dgpmil.detection.components import ComponentFinder, paint_regions
from napari_dgpmil.detection.mask import MaskPlane, SparseMask

from .review import Segmentation


def replace_planes(
    segmentation: Segmentation, finder: ComponentFinder, planes: Mapping[int, MaskPlane | None]
) -> Segmentation:
    """Replace slices of the mask with the binary `planes`. A lesion that is split off keeps its classification."""
    mask, source_labels = finder.relabel(segmentation.mask, planes, segmentation.rejected)
    source_labels |= {label: label for label in segmentation.rejected}

    def inherit_values[T](values: Mapping[int, T]) -> dict[int, T]:
        return {label: values[source] for label, source in source_labels.items() if source in values}

    classifications, subtypes = inherit_values(segmentation.classifications), inherit_values(segmentation.subtypes)
    return replace(segmentation, mask=mask, classifications=classifications, subtypes=subtypes)


def reject_labels(segmentation: Segmentation, finder: ComponentFinder, labels: Collection[int]) -> Segmentation:
    """Move the voxels of the lesions `labels` from the mask to `rejected`."""
    groups = {label: group for label, group in finder.group_regions(segmentation.mask).items() if label in labels}
    empty, regions = SparseMask(segmentation.mask.shape), [region for group in groups.values() for region in group]
    rejected = {label: paint_regions(empty, dict.fromkeys(group, label)) for label, group in groups.items()}
    return replace(
        segmentation,
        mask=finder.assign_labels(segmentation.mask, dict.fromkeys(regions, 0)),
        rejected={**segmentation.rejected, **rejected},
        confirmed_slices=segmentation.confirmed_slices.difference(region.slice_index for region in regions),
    )


def restore_label(segmentation: Segmentation, finder: ComponentFinder, label: int) -> Segmentation:
    """Move the voxels of the lesion `label` from `rejected` back to the mask, and join any lesion that they touch."""
    rejected = dict(segmentation.rejected)
    if (voxels := rejected.pop(label, None)) is None:
        return segmentation
    mask = segmentation.mask.merge(voxels)
    planes = {index: MaskPlane.encode(mask.get_plane(index) > 0) for index in voxels.planes}
    return replace_planes(replace(segmentation, mask=mask, rejected=rejected), finder, planes)
