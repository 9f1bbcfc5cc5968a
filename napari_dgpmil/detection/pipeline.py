"""Scan and model to Result: validation, preprocessing, inference, decision and segmentation."""

from dataclasses import replace
from functools import partial

import numpy as np

from napari_dgpmil.inference import Backend, EncoderOutput, Prediction, call_with_fallback, create_backend
from napari_dgpmil.models import SUBTYPES, Model, load_model
from napari_dgpmil.models.spec import ModelSpec
from napari_dgpmil.progress import ProgressCallback
from napari_dgpmil.scans import ScanError, ScanInput, to_scan

from .figures import create_slice_image
from .lesions import LesionMeasurer
from .partial_volume import discount_partial_volume
from .preprocessing import PreprocessedScan, preprocess_scan
from .result import ActivationMaps, Finding, Result, SliceResult, Status, find_contiguous_ranges
from .segmentation import Segmenter
from .subtypes import compute_subtype_probabilities, select_subtypes
from .thresholds import resolve_threshold
from .validation import Validation, validate_scan

NO_GP_CAUTION = "This model has no Gaussian process, so its intervals have zero width."
NO_OUTLINE_CAUTION = "The model outlined no lesion on the flagged slices, so its volume of 0 mL is a lower limit."
NON_FINITE_REASON = "The model's output contains NaN or infinity."


def detect(
    source: ScanInput,
    model: Model | None = None,
    device: str = "auto",
    *,
    threshold: float | str | None = None,
    picture_window: str | None = None,
    progress_callback: ProgressCallback | None = None,
) -> Result:
    """Assess one scan. The result is deterministic.

    Args:
        source: A path that holds one scan, a Scan, or a nibabel or SimpleITK image.
        model: From `load_model`; by default, the bundled model.
        device: "auto", "cpu", "cuda" or "mps".
        threshold: A probability, or the name of one of the model's presets; by default, the model's own.
        picture_window: "brain", to read PNG or JPEG images in a brain window.
        progress_callback: Receives the completed and the total count of each stage, and may raise to cancel.

    Raises:
        TypeError: `source` or `model` has another type.
        ScanError: `source` cannot be read. A readable scan that is not a plain head CT gives "Not assessed".
        ThresholdError: `threshold` is invalid.
    """
    model = load_model() if model is None else model
    if not isinstance(model, Model):
        raise TypeError(f"model is a {type(model).__name__}. Pass load_model(path), or None for the bundled model.")
    resolve_threshold(threshold, model.spec)  # Fail before the slow steps.
    backend = create_backend(model, device)
    validation = validate_scan(to_scan(source, picture_window, progress_callback))
    scan = validation.scan
    reject = partial(Result, scan.name, Status.NOT_ASSESSED, model.label, cautions=validation.cautions)
    if validation.rejection_reason:
        return reject(validation.rejection_reason)

    try:
        preprocessed, encoder_output, prediction = call_with_fallback(
            backend, partial(_run_model, validation, model.spec, progress_callback)
        )
    except ScanError as error:
        return reject(str(error))
    if not (encoder_output.is_finite and prediction.is_finite):
        return reject(NON_FINITE_REASON)

    applied_threshold = resolve_threshold(threshold, model.spec, len(preprocessed.pixels))
    is_positive = prediction.scan_probability >= applied_threshold
    if validation.inconclusive_reason and not is_positive:
        reason = validation.inconclusive_reason
        return reject(reason, cautions=tuple(caution for caution in validation.cautions if caution != reason))

    slab_indices = preprocessed.slab_of_slice
    slices = _build_slice_results(prediction, slab_indices, applied_threshold if is_positive else None)
    low, high = _compute_credible_interval(prediction.scan_probabilities, prediction.scan_samples[:, None])[:, 0]
    subtype_probabilities = compute_subtype_probabilities(encoder_output.logits[:, 1:], model.spec)
    result = Result(
        scan.name,
        Status.ICH_SUSPECTED if is_positive else Status.NO_ICH_FOUND,
        model.label,
        cautions=(*validation.cautions, *prediction.cautions, *(() if model.spec.gp else [NO_GP_CAUTION])),
        probability=prediction.scan_probability,
        low=float(low),
        high=float(high),
        threshold=applied_threshold,
        slices=slices,
        findings=_group_findings(slices, subtype_probabilities[slab_indices]),
        coverage=validation.coverage,
        device=prediction.device,
        subtype_probabilities=_pool_subtype_probabilities(subtype_probabilities, prediction),
        activation_maps=ActivationMaps(encoder_output.activation_map, preprocessed.boxes, slab_indices),
    )
    if (mask_logits := encoder_output.mask_logits) is not None:
        segmenter = Segmenter(
            LesionMeasurer(scan), model.spec, preprocessed, encoder_output, mask_logits, prediction.slice_probabilities
        )
        result = _add_lesions(result, segmenter)
    return replace(result, key_image=create_slice_image(scan, result.key_slice_index or 0))


def _run_model(
    validation: Validation, spec: ModelSpec, progress_callback: ProgressCallback | None, backend: Backend
) -> tuple[PreprocessedScan, EncoderOutput, Prediction]:
    """Run every step between the Hounsfield units and the probabilities on the device of `backend`."""
    assert spec.preprocessing  # Checked by `create_backend`.
    check_cancelled = progress_callback and (lambda _, total_count: progress_callback(0, total_count))
    preprocessed = preprocess_scan(
        validation.scan, spec.preprocessing, check_cancelled, slice_mask=validation.slice_mask, upload=backend.upload
    )
    output, positions_mm = backend.encode(preprocessed.pixels, progress_callback), preprocessed.positions_mm
    output = discount_partial_volume(output, preprocessed.pixels, preprocessed.boxes, positions_mm, spec.bone_discount)
    return preprocessed, output, backend.predict(output, positions_mm)


def _compute_credible_interval(probabilities: np.ndarray, samples: np.ndarray) -> np.ndarray:
    """Return (2, n): the central 90% of `samples` (samples, n), widened to contain the means `probabilities`."""
    low, high = np.quantile(samples, [0.05, 0.95], axis=0)
    return np.stack([np.minimum(low, probabilities), np.maximum(high, probabilities)])


def _build_slice_results(
    prediction: Prediction, slab_indices: np.ndarray, threshold: float | None
) -> tuple[SliceResult, ...]:
    """Give each slice the values of its slab, or zeros. With a `threshold`, at least the peak slab is flagged."""
    probabilities = prediction.slice_probabilities.astype(float)
    low, high = _compute_credible_interval(probabilities, prediction.slice_samples)
    attention = prediction.attention / np.bincount(slab_indices[slab_indices >= 0])
    flagged = probabilities >= (np.inf if threshold is None else min(threshold, probabilities.max()))
    # The padding is the element at index -1.
    columns = (
        np.pad(column, (0, 1))[slab_indices].tolist() for column in (probabilities, low, high, attention, flagged)
    )
    return tuple(map(SliceResult, range(len(slab_indices)), *columns, strict=True))


def _group_findings(slices: tuple[SliceResult, ...], subtype_probabilities: np.ndarray) -> tuple[Finding, ...]:
    """`subtype_probabilities` is (slices, 5), or (slices, 0) from a model without subtypes."""
    findings = []
    for first, last in find_contiguous_ranges(np.array([row.flagged for row in slices])):
        weights = np.array([row.probability for row in slices[first : last + 1]])
        subtype = next(iter(select_subtypes(subtype_probabilities[first : last + 1], weights)), None)
        findings.append(Finding(first, last, first + int(weights.argmax()), float(weights.max()), subtype))
    return tuple(findings)


def _pool_subtype_probabilities(probabilities: np.ndarray, prediction: Prediction) -> dict[str, float]:
    """Take the maximum of `probabilities` (slabs, 5 or 0). No subtype is more probable than any hemorrhage."""
    limits = np.minimum(prediction.slice_probabilities, prediction.scan_probability)
    return dict(zip(SUBTYPES, np.minimum(probabilities, limits[:, None]).max(axis=0).tolist(), strict=False))


def _add_lesions(result: Result, segmenter: Segmenter) -> Result:
    mask, lesions = segmenter.segment_scan(np.array([row.flagged for row in result.slices]))
    cautions = (*result.cautions, *[NO_OUTLINE_CAUTION] * bool(result.findings and not lesions))
    volume_ml = segmenter.measurer.compute_volume_ml(mask)
    return replace(result, sparse_mask=mask, lesions=lesions, volume_ml=volume_ml, cautions=cautions)
