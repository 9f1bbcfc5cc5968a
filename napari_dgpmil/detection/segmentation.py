"""The mask decoder's output to labelled lesions on the scan's own grid."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import cv2
import numpy as np

from napari_dgpmil.inference import EncoderOutput
from napari_dgpmil.models.spec import ModelSpec

from .components import Region
from .crops import crop_and_resize, invert_crop_and_resize
from .lesions import Lesion, LesionClassification, LesionMeasurer
from .mask import MaskPlane, SparseMask
from .preprocessing import PreprocessedScan
from .result import find_contiguous_ranges
from .subtypes import compute_sigmoid, compute_subtype_probabilities, select_subtypes
from .thumbnails import get_spacing_mm
from .tissues import select_range

MIN_SUPPORT = 0.02  # the lowest peak mask probability from which a finding is outlined
MIN_AREA_MM2 = 10.0  # a component that is smaller on every slice is discarded, unless its finding has no other
TISSUE_RANGE_HU = (-100.0, 150.0)  # a mask excludes air and bone


@dataclass(frozen=True, eq=False)
class Segmenter:
    """Builds the mask and the lesions of one scan from the outputs of a model with a decoder."""

    measurer: LesionMeasurer
    spec: ModelSpec
    preprocessed: PreprocessedScan
    encoder_output: EncoderOutput
    mask_logits: np.ndarray  # (slabs, rows, columns)
    slab_probabilities: np.ndarray  # (slabs,)

    def segment_scan(self, flagged: np.ndarray) -> tuple[SparseMask, tuple[Lesion, ...]]:
        """Return the components that reach a slice in `flagged`, (slices,) bool, and their measurements."""
        candidates = SparseMask(self.measurer.scan.hu.shape)
        findings = [range(first, last + 1) for first, last in find_contiguous_ranges(flagged)]
        if not findings:
            return candidates, ()
        candidates = candidates.with_planes(self._threshold_slices(range(len(flagged)), self.spec.mask_threshold))
        for indices in findings:
            peak = float(compute_sigmoid(self.mask_logits[self.preprocessed.slab_of_slice[indices]].max()))
            if peak >= MIN_SUPPORT and candidates.planes.keys().isdisjoint(indices):
                threshold = min(peak, self.spec.mask_threshold) / 2
                candidates = candidates.with_planes(self._threshold_slices(indices, threshold))

        components = self.measurer.finder.find_components(candidates)
        areas_mm2 = np.array([max(region.area for region in component) for component in components], float)
        areas_mm2 *= get_spacing_mm(self.measurer.scan).prod()
        is_kept = np.zeros(len(components), bool)
        for indices in findings:
            is_inside = np.array([any(r.slice_index in indices for r in component) for component in components], bool)
            is_kept |= is_inside & (areas_mm2 >= min(MIN_AREA_MM2, areas_mm2[is_inside].max(initial=0)))
        mask = self.measurer.label_components(candidates, [components[index] for index in np.flatnonzero(is_kept)])
        groups = self.measurer.finder.group_regions(mask)
        classifications = {label: self._classify_lesion(regions) for label, regions in groups.items()}
        return mask, self.measurer.measure_lesions(mask, classifications)

    def _threshold_slices(self, indices: range, threshold: float) -> dict[int, MaskPlane | None]:
        """Return the binary plane of each slice in `indices`, without bone and air. Slices share their slab's."""
        scan, planes = self.measurer.scan, {}
        for slab, slab_indices in groupby(indices, key=self.preprocessed.slab_of_slice.__getitem__):
            margins = self.mask_logits[slab] - np.float32(np.log(threshold / (1 - threshold)))
            if slab < 0 or margins.max() <= 0:
                continue
            is_lesion = invert_crop_and_resize(margins, self.preprocessed.boxes[slab], scan.hu.shape[1:]) > 0
            left, top, width, height = cv2.boundingRect(is_lesion.view(np.uint8))
            window = slice(top, top + height), slice(left, left + width)
            for index in slab_indices if width else ():
                # The median keeps noise in a thin slice from perforating the mask.
                hu = cv2.medianBlur(np.ascontiguousarray(scan.hu[index][window]), 3)
                is_tissue = select_range(hu, TISSUE_RANGE_HU)
                planes[index] = MaskPlane.encode(is_lesion[window] & is_tissue, top, left)
        return planes

    def _classify_lesion(self, regions: Sequence[Region]) -> LesionClassification:
        """Read the model's maps under `regions`, so that two lesions on one slice are classified separately."""
        probabilities, subtype_logits, areas = [], [], []
        for slab, slab_regions in groupby(regions, key=lambda r: self.preprocessed.slab_of_slice[r.slice_index]):
            image = np.zeros(self.measurer.scan.hu.shape[1:], np.uint8)
            for region in slab_regions:
                image[region.window] |= region.pixels * np.uint8(255)
            footprint = crop_and_resize(image, self.preprocessed.boxes[slab], len(self.mask_logits[slab]))
            peak = compute_sigmoid(self.mask_logits[slab][footprint >= min(1, footprint.max())].max())
            probabilities.append(min(peak, self.slab_probabilities[slab]))
            subtype_logits.append(self._pool_subtype_logits(slab, footprint))
            areas.append(cv2.countNonZero(image))
        subtypes = select_subtypes(compute_subtype_probabilities(np.array(subtype_logits), self.spec), np.array(areas))
        return LesionClassification(next(iter(subtypes), None), tuple(subtypes[1:]), float(max(probabilities)))

    def _pool_subtype_logits(self, slab: int, footprint: np.ndarray) -> np.ndarray:
        """Pool the patch logits on and beside `footprint` as the encoder pools those of a whole slab.

        A few patches sum to lower logits than the calibration was fitted to, so they are raised to the slab's level.
        No subtype exceeds its logit for the whole slab.
        """
        slab_logits = self.encoder_output.logits[slab, 1:]
        if self.encoder_output.subtype_maps is None or not footprint.any():
            return slab_logits
        maps = self.encoder_output.subtype_maps[slab]
        patches = cv2.resize(footprint.astype(np.float32), maps.shape[:0:-1], interpolation=cv2.INTER_AREA)
        logits = np.logaddexp.reduce(maps[:, cv2.dilate(patches, np.ones((3, 3), np.uint8)) > 0], axis=1)
        return np.minimum(logits + (slab_logits.max() - logits.max()), slab_logits)
