"""A synthetic head phantom, for demonstrations and tests. It is no evidence of accuracy.

Coordinates are LPS in mm, with z = 0 at the lowest slice.
"""

import cv2
import numpy as np

from napari_dgpmil.scans import Geometry, Scan

SLICE_COUNT, IMAGE_SIZE, PIXEL_MM, STEP_MM = 28, 448, 0.5, 5.0
AIR, FAT, CSF, WHITE, GRAY, MUSCLE, DURA, BLOOD, DIPLOE, BONE = (-1000, -70, 6, 27, 37, 48, 52, 70, 650, 1300)  # HU
AXIS_MM = ((np.arange(IMAGE_SIZE) - (IMAGE_SIZE - 1) / 2) * PIXEL_MM).astype(np.float32)
Triple = tuple[float, float, float]


def create_phantom(has_hemorrhage: bool = True) -> Scan:
    """Return 28 slices of 5 mm, the same on every call. `has_hemorrhage` adds a lesion in the left putamen."""
    rng = np.random.default_rng(7)
    hu = np.stack([_SliceRenderer(index * STEP_MM, rng, has_hemorrhage).render_slice() for index in range(SLICE_COUNT)])
    hu.flags.writeable = False
    origins = np.array([(AXIS_MM[0], AXIS_MM[0], index * STEP_MM) for index in range(SLICE_COUNT)], float)
    return Scan(
        hu,
        name="Synthetic head with a bleed" if has_hemorrhage else "Synthetic head",
        geometry=Geometry(origins, np.array([[0.0, 1, 0], [1, 0, 0]]), (PIXEL_MM, PIXEL_MM), STEP_MM),
        header={"Modality": "CT", "BodyPartExamined": "HEAD", "SeriesDescription": "Synthetic head"},
        cautions=("This head is synthetic: it was drawn by code and is no patient's scan.",),
    )


def _blur_image(image: np.ndarray, sigma_mm: float) -> np.ndarray:
    return cv2.GaussianBlur(image.astype(np.float32, copy=False), (0, 0), sigma_mm / PIXEL_MM)


def _compute_depth_mm(mask: np.ndarray) -> np.ndarray:
    """Return the distance in mm from each pixel of `mask` to the nearest pixel outside it."""
    return cv2.distanceTransform(mask.astype(np.uint8), cv2.DIST_L2, 5) * PIXEL_MM


class _SliceRenderer:
    """Renders one slice, from the scalp inwards."""

    def __init__(self, z: float, rng: np.random.Generator, has_hemorrhage: bool) -> None:
        self.z, self.rng, self.has_hemorrhage = z, rng, has_hemorrhage
        self.hu = np.full((IMAGE_SIZE, IMAGE_SIZE), AIR, np.float32)
        # Perturb the coordinates, so that the anatomy is not exactly symmetric.
        self.y = AXIS_MM[:, None] + 0.5 * self.generate_noise(11)
        self.x = AXIS_MM[None, :] + 0.5 * self.generate_noise(11)

    def render_slice(self) -> np.ndarray:
        cavity = self.compute_cavity_mask()
        self.draw_skull_and_scalp(cavity)
        self.hu = _blur_image(self.hu, 0.45)
        self.blend_tissue(_blur_image(cavity, 0.4), self.render_brain(cavity))
        noise = _blur_image(self.rng.standard_normal((IMAGE_SIZE, IMAGE_SIZE), np.float32), 0.45)
        return np.rint(self.hu + noise * (2.7 / noise.std()))

    def generate_noise(self, scale_mm: float) -> np.ndarray:
        """Return smooth noise with a standard deviation near 1 and a correlation length of `scale_mm`."""
        knots = self.rng.standard_normal((round(IMAGE_SIZE * PIXEL_MM / scale_mm),) * 2, np.float32)
        return cv2.resize(knots, (IMAGE_SIZE, IMAGE_SIZE), interpolation=cv2.INTER_CUBIC)

    def compute_radius(self, center: Triple, radii: Triple, shear: float = 0, mirrored: bool = True) -> np.ndarray:
        """Return the normalized radius: below 1 inside the ellipsoid. `shear` is its dx/dy."""
        height = ((self.z - center[2]) / radii[2]) ** 2
        if height > 2:
            return np.full((1, 1), np.inf, np.float32)
        y = self.y - center[1]
        x = (np.abs(self.x) if mirrored else self.x) - center[0] - shear * y
        return np.sqrt((x / radii[0]) ** 2 + (y / radii[1]) ** 2 + height)

    def render_ellipsoid(self, center: Triple, radii: Triple, shear: float = 0, edge: float = 0.12) -> np.ndarray:
        """Return the fraction of each pixel inside the ellipsoid and its mirror image."""
        return np.clip((1 - self.compute_radius(center, radii, shear)) / edge + 0.5, 0, 1)

    def blend_tissue(self, fraction: np.ndarray, hu: float | np.ndarray, image: np.ndarray | None = None) -> None:
        image = self.hu if image is None else image
        if fraction.any():
            image += fraction * (hu - image)

    def compute_cavity_mask(self) -> np.ndarray:
        """Return the intracranial mask: the vault, narrower anteriorly, and the middle and posterior fossae."""
        x, y = AXIS_MM[None, :], AXIS_MM[:, None]
        height = abs(self.z - 62) / (76 if self.z > 62 else 66)
        vault = np.abs(x / (66 + 0.085 * y)) ** 2.15 + np.abs((y - 1) / 84) ** 2.15 + height**2.5 < 1
        vault &= y > np.interp(self.z, (0, 20, 32, 42), (90, 30, -45, -95))
        for ellipsoid in (((0, 36, 26), (55, 41, 38)), ((37, -11, 36), (23, 36, 27), 0.12), ((0, 6, 25), (17, 24, 45))):
            vault |= self.compute_radius(*ellipsoid) < 1
        return _blur_image(vault, 2) > 0.5

    def draw_skull_and_scalp(self, cavity: np.ndarray) -> None:
        obliquity = np.interp(self.z, (95, 135), (1, 2.1))  # Near the vertex, slices cut the layers obliquely.
        outside = _compute_depth_mm(~cavity) / obliquity
        face = np.minimum(self.compute_radius((0, -4, 15), (70, 86, 75)), self.compute_radius((0, -88, 0), (9, 17, 30)))
        head = _blur_image((outside < 12) | (face < 1), 2) > 0.5
        under_skin = _compute_depth_mm(head) / obliquity
        scalp_hu = np.interp(under_skin, (2, 2.8, 3.8, 4.5), (MUSCLE, FAT, FAT, MUSCLE)).astype(np.float32)
        self.blend_tissue(head, scalp_hu)
        for fraction, hu in (
            (self.render_ellipsoid((0, -42, 10), (19, 42, 32)), DIPLOE),  # sphenoid and ethmoid
            (self.render_ellipsoid((31, -57, 17), (23, 29, 27), -0.25), BONE),  # orbit
            (self.render_ellipsoid((31, -61, 17), (19, 29, 23), -0.25), FAT),
            (self.render_ellipsoid((27, -50, 18), (2.2, 16, 5), -0.45), MUSCLE),  # optic nerve
            (self.render_ellipsoid((32, -70, 17), (12, 12, 13)), MUSCLE),  # eye
            (self.render_ellipsoid((32, -70, 17), (10.5, 10.5, 12)), CSF + 6),
            (self.render_ellipsoid((32, -78, 17), (4.5, 2.2, 5)), BLOOD),  # lens
            (self.render_ellipsoid((5.5, -52, 8), (4.2, 30, 24)) * (self.generate_noise(5) > -0.7), AIR),  # sinuses
            (self.render_ellipsoid((46, 12, 5), (19, 13, 19), 0.7), DIPLOE),  # petrous bone
            (self.render_ellipsoid((54, 15, 3), (8, 8, 15), 0.5) * (self.generate_noise(2.5) > -0.2), AIR),  # mastoid
        ):
            self.blend_tissue(fraction, hu)
        layers = np.interp(outside, (1.5, 3, 4.5), (BONE, DIPLOE, BONE)).astype(np.float32)
        self.blend_tissue((outside < 6) & ~cavity, layers)
        self.hu[cavity] = GRAY

    def render_brain(self, cavity: np.ndarray) -> np.ndarray:
        depth, fissure = _compute_depth_mm(cavity), self.compute_fissure_mask()
        sulci = self.render_sulci(cavity, fissure)
        from_surface = _compute_depth_mm(cavity & (sulci < 0.3) & ~fissure) + 0.7 * self.generate_noise(5)
        brain = _blur_image(np.interp(from_surface, (3, 6), (GRAY, WHITE)) + 0.6 * self.generate_noise(7), 0.8)
        for center, radii, shear in (
            ((15, -24, 66), (6, 11, 15), 0.1),  # caudate
            ((26, -8, 60), (7, 18, 15), 0.15),  # putamen
            ((11, 10, 62), (10, 15, 13), 0.2),  # thalamus
            ((30, 48, 18), (25, 26, 24), -0.3),  # cerebellum
        ):
            self.blend_tissue(self.render_ellipsoid(center, radii, shear, edge=0.4), GRAY - 1.5, brain)
        self.blend_tissue(_blur_image(np.maximum(0.85 * sulci, 0.7 * fissure), 0.6), CSF, brain)
        self.blend_tissue(np.clip(1.6 + 0.5 * self.generate_noise(6) - depth, 0, 0.7), CSF, brain)
        falx = (np.abs(self.x) < 0.5) & fissure & ((np.abs(self.y) > 48) | (self.z > 95))
        self.blend_tissue(_blur_image(falx, 0.4), DURA, brain)
        self.draw_ventricles(brain)
        if self.has_hemorrhage:
            self.draw_hemorrhage(brain)
        return brain

    def compute_fissure_mask(self) -> np.ndarray:
        """Return the mask of the interhemispheric fissure, interrupted by the corpus callosum and the deep brain."""
        joined_mm = np.interp(self.z, (25, 45, 70, 85, 95), (95, 42, 42, 32, -3))
        return (np.abs(self.x) < 1.3) & (np.abs(self.y + 1) > joined_mm)

    def render_sulci(self, cavity: np.ndarray, fissure: np.ndarray) -> np.ndarray:
        """Return the CSF fraction of the sulci: random walks from the brain's surface and from the fissure."""
        canvas = np.zeros((IMAGE_SIZE, IMAGE_SIZE), np.uint8)
        outline = max(cv2.findContours(cavity.astype(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)[0], key=len)
        edge, image_center = outline[:, 0].astype(float), np.array([IMAGE_SIZE / 2, IMAGE_SIZE / 2])
        starts = [(point, np.arctan2(*(image_center - point)[::-1]), 17.0) for point in edge[::27]]
        rows = np.flatnonzero((fissure & cavity).any(1))[8::25]
        starts += [(np.array([IMAGE_SIZE / 2, row + 9 * side]), np.pi * side, 10.0) for row in rows for side in (0, 1)]
        strength = np.interp(self.z, (20, 60, 110), (110, 190, 255))
        for start, heading, length_mm in starts:
            headings = heading + np.cumsum(self.rng.normal(0, 0.27, 9))
            stride = length_mm * self.rng.uniform(0.5, 1.3) / PIXEL_MM / len(headings)
            path = start + self.rng.normal(0, 3, 2) + np.cumsum(stride * np.c_[np.cos(headings), np.sin(headings)], 0)
            intensity = strength * self.rng.uniform(0.55, 1)
            for end, width in ((9, 2), (4, 3)):
                cv2.polylines(canvas, [np.vstack([start, path[:end]]).astype(np.int32)], False, intensity, width)
        sylvian = np.maximum(
            self.render_ellipsoid((41, -8, 58), (1.6, 21, 20), 0.1, 0.6),
            self.render_ellipsoid((52, -19, 55), (14, 1.7, 18), 0, 0.6),
        )
        return np.maximum(canvas.astype(np.float32) / 255, 0.8 * sylvian)

    def draw_ventricles(self, brain: np.ndarray) -> None:
        for center, radii, shear in (
            ((7, -25, 69), (4.6, 13, 15), -0.42),  # frontal horn
            ((8, 0, 82), (6, 32, 10), 0.1),  # body
            ((20, 33, 70), (5.5, 14, 14), 0.38),  # atrium
            ((0, 2, 56), (2, 13, 11), 0),  # third ventricle
            ((0, 28, 24), (7, 4.5, 11), 0),  # fourth ventricle
            ((0, -14, 38), (13, 8, 8), 0),  # suprasellar cistern
            ((0, 27, 50), (11, 4, 10), 0),  # quadrigeminal cistern
            ((0, -10, 18), (12, 4, 18), 0),  # prepontine cistern
        ):
            self.blend_tissue(self.render_ellipsoid(center, radii, shear, edge=0.25), CSF, brain)

    def draw_hemorrhage(self, brain: np.ndarray) -> None:
        """Blend a lobulated hematoma with a rim of edema into the left putamen of `brain`."""
        radius = self.compute_radius((30, -3, 70), (14, 22, 19), 0.1, mirrored=False)
        radius = radius + 0.07 * self.generate_noise(9) + 0.025 * self.generate_noise(3)
        self.blend_tissue(np.clip((1.32 - radius) / 0.2, 0, 0.9), WHITE - 8, brain)
        hematoma_hu = BLOOD + 3 * self.generate_noise(6) + 8 * (0.7 - radius).clip(-0.4)
        self.blend_tissue(np.clip((1.03 - radius) / 0.13, 0, 1), hematoma_hu, brain)
