"""The decision and segmentation steps of `detect`, with a backend whose outputs the test controls."""

import gc
import weakref
from dataclasses import dataclass, field, replace

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from napari_dgpmil import detect
from napari_dgpmil.detection import ThresholdError, compute_heat_map, grad_cam, pipeline, resolve_threshold
from napari_dgpmil.inference import EncoderOutput, Prediction
from napari_dgpmil.models import SUBTYPES
from napari_dgpmil.models.spec import PreprocessingConfig, Window
from napari_dgpmil.scans import Scan
from support.lesions import BLOOD_HU, compute_voxel_positions, create_geometry, draw_ellipsoid

PRESETS = {"sensitive": 0.2, "balanced": 0.5, "specific": 0.8}
SHAPE = (200, 200)
LEFT_CLOT, RIGHT_CLOT = ((30, -20, 0), (14, 18, 16)), ((-30, 20, 0), (12, 12, 9))  # center and radii, mm


@dataclass
class ThresholdingBackend:
    """Outlines the pixels that are as dense as blood. A slab with any has the probability `peak_probability`."""

    peak_probability: float = 0.9
    peak_mask_logit: float = 6.0
    has_decoder: bool = True
    encoder_changes: dict = field(default_factory=dict)
    prediction_changes: dict = field(default_factory=dict)

    def upload(self, array):
        return array

    def encode(self, pixels, progress_callback=None):
        images = np.stack([cv2.medianBlur(image, 5) for image in pixels[:, 0]])
        blood = ((images > 165) & (images < 230)).astype(np.float32)
        blood = np.stack([cv2.morphologyEx(image, cv2.MORPH_OPEN, np.ones((3, 3))) for image in blood])
        patches = np.stack([cv2.resize(image, (20, 20), interpolation=cv2.INTER_AREA) for image in blood])
        # Blood on the patient's right is subdural. On the left it is parenchymal, and intraventricular at the back.
        maps = np.full((len(pixels), 5, 20, 20), -12, np.float32)
        maps[:, SUBTYPES.index("subdural"), :, :10] += 16 * patches[:, :, :10]
        maps[:, SUBTYPES.index("intraparenchymal"), :, 10:] += 18 * patches[:, :, 10:]
        maps[:, SUBTYPES.index("intraventricular"), 11:, 10:] += 14 * patches[:, 11:, 10:]
        logits = np.c_[patches.max(axis=(1, 2)) - 0.1, np.logaddexp.reduce(maps.reshape(len(pixels), 5, -1), axis=2)]
        mask_logits = self.peak_mask_logit - 12 * (1 - blood) if self.has_decoder else None
        output = EncoderOutput(logits, logits, logits[:, 0], patches, mask_logits, maps)
        return replace(output, **self.encoder_changes)

    def predict(self, encoder_output, positions_mm):
        probabilities = np.where(encoder_output.logits[:, 0] > 0, self.peak_probability, 0.01)
        samples = probabilities * np.linspace(0.9, 1.1, 21)[:, None]
        attention = probabilities / probabilities.sum()
        prediction = Prediction(
            probabilities, samples, attention, probabilities.max(keepdims=True), samples.max(axis=1)
        )
        return replace(prediction, **self.prediction_changes)


def create_scan(*clots, step_mm=5.0):
    geometry = create_geometry(np.arange(-72, 73, step_mm), shape=SHAPE, thickness_mm=step_mm)
    positions, hu = compute_voxel_positions(geometry, SHAPE), np.full((len(geometry.origins_mm), *SHAPE), -1000.0)
    for radii_mm, value in (((78, 96, 80), 40), ((73, 91, 75), 1000), ((66, 84, 68), 30)):
        hu[draw_ellipsoid(positions, (0, 0, 0), radii_mm)] = value
    for clot in clots:
        hu[draw_ellipsoid(positions, *clot)] = BLOOD_HU
    hu += np.random.default_rng(0).integers(-1, 2, hu.shape)  # Validation reports identical slices as a defect.
    return Scan(hu.astype(np.float32), "head", geometry)


@pytest.fixture(scope="module")
def scan():
    return create_scan(LEFT_CLOT, RIGHT_CLOT)


@pytest.fixture(scope="module")
def stub_model(model):
    config = PreprocessingConfig((Window("brain", 40, 100),), 160, crop_head=True, slab_mm=5.0)
    changes = {"threshold": 0.5, "slice_threshold": 0.2, "mask_threshold": 0.5, "subtype_calibration": ()}
    return replace(model, spec=replace(model.spec, preprocessing=config, presets=PRESETS, **changes))


@pytest.fixture
def backend(monkeypatch):
    backend = ThresholdingBackend()
    monkeypatch.setattr(pipeline, "create_backend", lambda *_: backend)
    return backend


@pytest.fixture
def override_validation(monkeypatch):
    validate_scan = pipeline.validate_scan
    return lambda **changes: monkeypatch.setattr(
        pipeline, "validate_scan", lambda s: replace(validate_scan(s), **changes)
    )


@pytest.mark.parametrize("step_mm", [5.0, 1.25])
def test_the_mask_is_on_the_acquired_slices_with_one_label_for_each_clot(stub_model, backend, step_mm):
    scan = create_scan(LEFT_CLOT, RIGHT_CLOT, step_mm=step_mm)
    result = detect(scan, stub_model)
    assert (result.mask.shape, result.mask.dtype, result.mask.flags.writeable) == (scan.hu.shape, np.uint8, False)
    summary = [(lesion.label, lesion.side, lesion.subtype) for lesion in result.lesions]
    assert summary == [(1, "left", "intraparenchymal"), (2, "right", "subdural")] and len(result.findings) == 1
    assert [result.mask[lesion.center] for lesion in result.lesions] == [1, 2]
    expected, actual = np.abs(scan.hu - BLOOD_HU) <= 1, result.mask > 0
    assert 2 * (expected & actual).sum() / (expected.sum() + actual.sum()) > 0.85
    assert result.volume_ml == pytest.approx(actual.sum() * step_mm / 1000)
    assert sum(row.attention for row in result.slices) == pytest.approx(1)


def test_intraventricular_blood_is_named_when_it_touches_a_parenchymal_clot(stub_model, backend):
    result = detect(create_scan(LEFT_CLOT, ((20, 12, 0), (9, 22, 6))), stub_model)
    (lesion,) = result.lesions
    assert (lesion.subtype, *lesion.additional_subtypes) == result.subtypes == ("intraparenchymal", "intraventricular")
    assert result.subtype_probabilities["intraventricular"] > 0.5 > result.subtype_probabilities["epidural"]
    assert max(result.subtype_probabilities.values()) <= result.probability


def test_the_improbable_subtype_of_a_smaller_lesion_is_not_named_for_the_scan(scan, stub_model, backend):
    result = detect(scan, stub_model)
    assert result.subtypes == ("intraparenchymal", "subdural")
    improbable = replace(result, subtype_probabilities={**result.subtype_probabilities, "subdural": 0.1})
    assert improbable.subtypes == ("intraparenchymal",)


def test_the_subtype_calibration_applies(scan, stub_model, backend):
    calibration = tuple((0.0, 1.0 if name == "epidural" else -1.0) for name in SUBTYPES)
    result = detect(scan, replace(stub_model, spec=replace(stub_model.spec, subtype_calibration=calibration)))
    assert result.subtypes == ("epidural",) and result.subtype_probabilities["epidural"] == pytest.approx(
        0.731, abs=1e-3
    )


def test_a_negative_scan_has_an_empty_mask_whatever_the_decoder_says(scan, stub_model, backend):
    backend.peak_probability = 0.3
    result = detect(scan, stub_model)
    assert (result.verdict, result.lesions, result.subtypes, result.volume_ml) == ("No ICH found", (), (), 0)
    assert result.mask.shape == scan.hu.shape and not result.mask.any()


@pytest.mark.parametrize(("peak_mask_logit", "lesion_count"), [(-2, 2), (-6, 0)])
def test_a_flagged_scan_is_outlined_wherever_the_decoder_gives_support(
    scan, stub_model, backend, peak_mask_logit, lesion_count
):
    backend.peak_mask_logit = peak_mask_logit
    result = detect(scan, stub_model)
    assert result.verdict == "ICH suspected" and len(result.lesions) == lesion_count
    assert all(lesion.probability == pytest.approx(0.119, abs=1e-3) for lesion in result.lesions)
    assert (pipeline.NO_OUTLINE_CAUTION in result.cautions) == (not lesion_count)


def test_the_mask_excludes_bone_and_air(scan, stub_model, backend):
    backend.peak_mask_logit = 20  # The decoder outlines everything.
    outlined_hu = scan.hu[detect(scan, stub_model).mask > 0]
    assert np.mean(np.abs(outlined_hu) > 100) < 0.002 and outlined_hu.size > 100_000


def test_a_result_does_not_keep_its_scan_in_memory(stub_model, backend):
    scan = create_scan(LEFT_CLOT)
    voxels = weakref.ref(scan.hu)
    gc.disable()
    try:
        result = detect(scan, stub_model)
        del scan
        assert result.lesions and voxels() is None
    finally:
        gc.enable()


def test_a_model_without_a_decoder_has_no_mask(scan, stub_model, backend):
    backend.has_decoder = False
    result = detect(scan, stub_model)
    assert (result.verdict, result.mask, result.lesions, result.volume_ml) == ("ICH suspected", None, (), None)
    assert result.subtypes == ("intraparenchymal", "subdural")


def test_slices_that_validation_excludes_never_score(scan, stub_model, backend, override_validation):
    override_validation(slice_mask=np.arange(len(scan.hu)) >= 19)
    result = detect(scan, stub_model, threshold=0.5)
    assert result.verdict == "No ICH found" and not np.array(result.slices)[:19, 1:].any()
    override_validation(slice_mask=np.arange(len(scan.hu)) >= 15)
    result = detect(scan, stub_model)
    assert result.findings[0].first == result.sparse_mask.slice_indices[0] == 15
    assert not grad_cam(scan, result, 14).any() and compute_heat_map(scan, result)[15].any()


@pytest.mark.parametrize(("peak_probability", "expected_verdict"), [(0.3, "Not assessed"), (0.9, "ICH suspected")])
def test_an_inconclusive_scan_is_never_negative(
    scan, stub_model, backend, override_validation, peak_probability, expected_verdict
):
    override_validation(inconclusive_reason="A gap.", cautions=("From validation.",))
    backend.peak_probability, backend.prediction_changes = peak_probability, {"cautions": ("From the backend.",)}
    result = detect(scan, stub_model)
    assert result.verdict == expected_verdict and result.cautions[0] == "From validation."
    if result.probability is None:
        assert (result.reason, result.mask, result.volume_ml) == ("A gap.", None, None)
    else:
        assert result.cautions[1] == "From the backend."


@pytest.mark.parametrize(
    ("attribute", "changes"),
    [
        ("encoder_changes", {"features": np.array([np.inf])}),
        ("encoder_changes", {"mask_logits": np.array([np.nan])}),
        ("prediction_changes", {"scan_probabilities": np.array([np.nan])}),
    ],
)
def test_nan_from_the_model_is_never_a_verdict(scan, stub_model, backend, attribute, changes):
    setattr(backend, attribute, changes)
    result = detect(scan, stub_model)
    assert result.verdict == "Not assessed" and "NaN" in result.reason


def test_a_positive_scan_flags_at_least_its_peak_slices(scan, stub_model, backend):
    backend.peak_probability, backend.prediction_changes = 0.3, {"scan_probabilities": np.array([0.6])}
    result = detect(scan, stub_model)
    assert result.findings[0].probability == 0.3 and result.lesions and result.low <= result.probability <= result.high


@pytest.mark.parametrize(
    ("threshold", "expected_threshold", "expected_verdict", "is_uncertain"),
    [
        (None, 0.5, "ICH suspected", False),
        (0.7, 0.7, "ICH suspected", True),
        ("0,71", 0.71, "No ICH found", True),
        (np.float32(0.25), 0.25, "ICH suspected", False),
        (" Specific", 0.8, "No ICH found", False),
    ],
)
def test_the_threshold_decides_and_is_reported(
    scan, stub_model, backend, threshold, expected_threshold, expected_verdict, is_uncertain
):
    backend.peak_probability = 0.7
    result = detect(scan, stub_model, threshold=threshold)
    assert (result.threshold, result.verdict, result.uncertain) == (expected_threshold, expected_verdict, is_uncertain)
    assert result.probability == 0.7 and result.model == stub_model.label


@given(st.integers(1, 60))
def test_a_number_applies_to_any_scan_length_and_presets_keep_their_order(stub_model, slab_count):
    sensitive, balanced, specific = (resolve_threshold(name, stub_model.spec, slab_count) for name in PRESETS)
    assert 0 < sensitive < balanced < specific < 1 and balanced + 1e-9 >= 0.2
    assert balanced == pytest.approx(resolve_threshold(None, stub_model.spec, slab_count))
    assert resolve_threshold(0.37, stub_model.spec, slab_count) == 0.37


@pytest.mark.parametrize("threshold", [0, 1, 40, -0.1, float("nan"), "", "40%", "strict", True, [0.5]])
def test_an_invalid_threshold_is_refused_before_the_scan_is_read(stub_model, threshold):
    with pytest.raises(ThresholdError, match="above 0 and below 1 or one of the presets sensitive, balanced, specific"):
        detect("no such path", stub_model, threshold=threshold)
