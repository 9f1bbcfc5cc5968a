"""Sort the frames of a series into stacks: one for each plane, study and pass."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from itertools import pairwise
from math import sumprod
from operator import attrgetter

import numpy as np

from ..geometry import MAX_CONTIGUOUS_STEP_MM
from .frames import HEADER_KEYWORDS, Frame, Plane

POSITION_TOLERANCE_MM = 0.02
STEP_TOLERANCE_MM = 0.25
MIN_PASS_LENGTH = 3  # frames
KERNEL_INDEX = HEADER_KEYWORDS.index("ConvolutionKernel")

type FrameKey = Callable[[Frame], Hashable]

# What distinguishes overlapping scans that share a series. Anonymizers often give different scans equal UIDs.
OVERLAP_KEYS: tuple[FrameKey, ...] = (
    attrgetter("file.entry.directory"),
    attrgetter("file.entry"),
    attrgetter("identifiers.StudyInstanceUID"),
    attrgetter("identifiers.StudyDate", "identifiers.StudyTime"),
    lambda frame: frame.header_values[KERNEL_INDEX],
)


def group_by[Item](items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    """Return `items` in lists of equal `key`, in order of first occurrence."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def group_by_plane(frames: list[Frame]) -> list[list[Frame]]:
    """Group `frames` by image size, orientation and pixel spacing, up to rounding."""
    groups: list[list[Frame]] = []
    exact_groups = group_by(frames, attrgetter("plane"))
    features = np.empty((len(exact_groups), 10))
    for exact_group in exact_groups:
        plane, count = exact_group[0].plane, len(groups)
        features[count] = *plane.shape, *plane.orientation, *np.log(plane.spacing_mm)
        is_near = (np.abs(features[:count] - features[count]) < 0.01).all(axis=1)
        if is_near.any():
            groups[is_near.argmax()] += exact_group
        else:
            groups.append(exact_group)
    return groups


def is_consistent_stack(frames: list[Frame]) -> bool:
    """Return whether `frames`, which share a plane, lie along one line at the step of a scan."""
    origins = np.unique([frame.origin_mm for frame in frames], axis=0)
    if len(origins) < max(2, len(frames) / 4):
        return False
    offsets = origins - origins.mean(axis=0)
    direction = np.linalg.svd(offsets, full_matrices=False).Vh[0]
    distances = offsets @ direction
    is_collinear = np.abs(offsets - np.outer(distances, direction)).max() < 1
    is_along_normal = abs(direction @ np.cross(*frames[0].plane.axes)) > 0.8
    return bool(is_collinear and is_along_normal and np.median(np.diff(np.sort(distances))) <= MAX_CONTIGUOUS_STEP_MM)


class StackSorter:
    """Orders frames of one plane from inferior to superior, removes copies and separates overlapping scans."""

    def __init__(self, plane: Plane, get_pixel_digest: FrameKey) -> None:
        normal = np.cross(*plane.axes)
        self._normal = (normal * np.sign(normal[np.abs(normal).argmax()])).tolist()
        self._get_pixel_digest = get_pixel_digest

    def get_position(self, frame: Frame) -> float:
        """Return the distance of `frame` along the slice normal, in mm."""
        return sumprod(frame.origin_mm, self._normal)

    def find_duplicate_position(self, frames: list[Frame]) -> tuple[Frame, Frame] | None:
        """Return two neighbors in the sorted `frames` that have the same position, or None."""
        return next((pair for pair in pairwise(frames) if self._have_same_position(*pair)), None)

    def split_stacks(self, frames: list[Frame]) -> list[list[Frame]]:
        """Return `frames` as sorted stacks. A stack keeps duplicate positions that nothing tells apart."""
        ordered = self._remove_duplicates(frames)
        if len(ordered) == 1:
            return [ordered]
        get_study = attrgetter("identifiers.StudyInstanceUID")
        # Studies of one frame each are an anonymizer's doing, not separate studies.
        has_several_studies = sum(len(study) > 1 for study in group_by(ordered, get_study)) > 1
        for key in (get_study,) if has_several_studies else OVERLAP_KEYS:
            groups = group_by(frames, key)
            if 1 < len(groups) < len(frames) and (has_several_studies or self._do_groups_overlap(ordered, key)):
                return [stack for group in groups for stack in self.split_stacks(group)]
        relabeled = self._label_passes_by_instance_number(ordered)
        for candidates, sorted_candidates in ((frames, ordered), (relabeled, relabeled)):
            if candidates and self._do_groups_overlap(sorted_candidates, attrgetter("acquisition")):
                stacks = self._split_acquisitions(candidates)
                if not any(map(self.find_duplicate_position, stacks)):
                    return stacks
        return [ordered] if self.find_duplicate_position(ordered) else self._split_interleaved_passes(ordered)

    def _have_same_position(self, first: Frame, second: Frame) -> bool:
        return abs(self.get_position(first) - self.get_position(second)) < POSITION_TOLERANCE_MM

    def _remove_duplicates(self, frames: list[Frame]) -> list[Frame]:
        """Sort `frames`. Of exact copies, keep the one in the fullest directory with the shortest name."""
        frame_counts = Counter(frame.file.entry.directory for frame in frames)

        def get_sort_key(frame: Frame) -> tuple[float, int, str, int]:
            directory = frame.file.entry.directory
            return self.get_position(frame), -frame_counts[directory], directory, len(frame.file.entry.name)

        kept: list[Frame] = []
        digests: set[Hashable] = set()  # at the current position; pixels are read only where positions repeat
        for frame in sorted(frames, key=get_sort_key):
            if kept and self._have_same_position(kept[-1], frame):
                digests.add(self._get_pixel_digest(kept[-1]))
                if self._get_pixel_digest(frame) in digests:
                    continue
            else:
                digests.clear()
            kept.append(frame)
        return kept

    def _do_groups_overlap(self, ordered: list[Frame], key: FrameKey) -> bool:
        """Return whether frames with different `key` share a position, or alternate closer than one pass would."""
        changes = [(first, second) for first, second in pairwise(ordered) if key(first) != key(second)]
        if any(self._have_same_position(*pair) for pair in changes):
            return True
        if len(changes) < len(set(map(key, ordered))):
            return False
        steps = np.diff(list(map(self.get_position, ordered)))
        return bool(steps.min() < 0.75 * (ordered[0].thickness_mm or steps.max()))

    def _split_acquisitions(self, frames: list[Frame]) -> list[list[Frame]]:
        """Join the acquisitions that do not overlap: a sequential scan numbers each gantry rotation."""
        acquisitions = group_by(frames, attrgetter("acquisition"))
        acquisitions.sort(key=lambda group: (len(group[0].acquisition), group[0].acquisition))
        passes: list[tuple[list[Frame], list[tuple[float, float]]]] = []  # frames, and their position ranges
        for acquisition in map(self._remove_duplicates, acquisitions):
            low = self.get_position(acquisition[0]) - POSITION_TOLERANCE_MM
            high = self.get_position(acquisition[-1]) + POSITION_TOLERANCE_MM
            disjoint = (item for item in passes[::-1] if all(high < start or end < low for start, end in item[1]))
            if (target := next(disjoint, None)) is None:
                passes.append(target := ([], []))
            target[0].extend(acquisition)
            target[1].append((low, high))
        return [sorted(pass_frames, key=self.get_position) for pass_frames, _ in passes]

    def _label_passes_by_instance_number(self, ordered: list[Frame]) -> list[Frame]:
        """Return `ordered` with one `acquisition` for each monotonic run of InstanceNumber; [] without runs."""
        numbered = {int(frame.instance_number): frame for frame in ordered if frame.instance_number.isdecimal()}
        runs: list[list[Frame]] = [[]]
        for _, frame in sorted(numbered.items()):
            if len(runs[-1]) > 1:
                before, last, current = map(self.get_position, (*runs[-1][-2:], frame))
                if (last - before) * (current - last) <= 0:
                    runs.append([])
            runs[-1].append(frame)
        if len(numbered) < len(ordered) or len(runs) == 1 or min(map(len, runs)) < MIN_PASS_LENGTH:
            return []
        labeled = (frame._replace(acquisition=str(index)) for index, run in enumerate(runs) for frame in run)
        return sorted(labeled, key=self.get_position)

    def _split_interleaved_passes(self, ordered: list[Frame]) -> list[list[Frame]]:
        """Separate two passes by their positions alone: in their overlap, two steps add up to the step of one."""
        positions = np.array(list(map(self.get_position, ordered)))
        steps = np.diff(positions)
        if len(steps) < 3:
            return [ordered]
        first, second, third = steps[:-2], steps[1:-1], steps[2:]
        periods, thicknesses = first + second, np.array([frame.thickness_mm or np.nan for frame in ordered[:-3]])
        is_periodic = np.abs(first - third) < STEP_TOLERANCE_MM / 2
        is_periodic &= periods <= np.nan_to_num(1.25 * thicknesses, nan=MAX_CONTIGUOUS_STEP_MM)
        is_alternating = is_periodic & (np.abs(first - second) > STEP_TOLERANCE_MM)
        # A single alternation is also what one missing slice gives; equal steps, what overlapping slices give.
        outer_step = max(steps[0], steps[-1])
        is_interleaved = np.isclose(periods, outer_step, rtol=0.05) & (
            np.isclose(steps, outer_step, rtol=0.05).sum() > 1
        )
        is_interleaved &= is_alternating | (is_periodic & np.isfinite(thicknesses))
        is_interleaved[:-1] |= is_alternating[:-1] & is_alternating[1:]
        if not is_interleaved.any():
            return [ordered]
        index, period = is_interleaved.argmax(), np.median(periods[is_interleaved])
        distances = np.abs((positions - positions[index] + period / 2) % period - period / 2)
        is_first_pass = distances < min(first[index], second[index]) / 2
        return [[ordered[i] for i in np.flatnonzero(mask)] for mask in (is_first_pass, ~is_first_pass)]
