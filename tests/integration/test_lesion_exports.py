"""The DICOM SEG, the Structured Report and the HTML section, from files with a one-sided marker."""

import base64
import copy
import gzip
import io
from dataclasses import replace

import cv2
import highdicom
import nibabel
import numpy as np
import pydicom
import pytest
from pydicom import Dataset, uid

from napari_dgpmil import load_scan
from napari_dgpmil.detection import ActivationMaps, Result, Status
from napari_dgpmil.reports.dicom_source import DicomExportError
from napari_dgpmil.reports.scan_report import build_scan_section
from napari_dgpmil.reports.segmentation import build_segmentation
from napari_dgpmil.reports.structured_report import build_structured_report
from napari_dgpmil.reviews import ReviewEditor
from napari_dgpmil.scans import Scan, encode_nifti
from support.dicom_exports import (
    assert_conformant,
    compute_segment_centroids,
    find_values,
    query_orthanc,
    requires_dciodvfy,
    requires_orthanc,
)
from support.lesions import compute_voxel_positions, create_geometry, create_result, draw_ellipsoid
from support.phantom import LPS_TO_RAS, build_datasets, write_datasets

LEFT_MARKER_HU, RIGHT_MARKER_HU = 75, 60


def create_marked_head(heights_mm=(-10, -5, 0, 5, 10), tilt_degrees=12):
    """Return a head with a large marker on the patient's left and a small one on the right."""
    shape = (105, 121)  # Not a multiple of 8, so that the frames of a binary SEG are not byte-aligned.
    geometry = create_geometry(heights_mm, tilt_degrees, (2.0, 1.6), shape)
    positions = compute_voxel_positions(geometry, shape)
    hu = np.full(positions.shape[:3], -1000, np.float32)
    for center_mm, radii_mm, value in (
        ((0, 0, 0), (74, 92, 80), 1000),
        ((0, 0, 0), (66, 84, 72), 30),
        ((35, -20, 3), (12, 16, 9), LEFT_MARKER_HU),
        ((-30, 30, 6), (7, 7, 7), RIGHT_MARKER_HU),
    ):
        hu[draw_ellipsoid(positions, center_mm, radii_mm)] = value
    return Scan(hu, "marked", geometry)


def store_reoriented(scan, flipped_axes=(), is_transposed=False):
    """Return the same anatomy with the stored rows and columns in another direction."""
    hu, origins, axes, spacing = scan.hu, scan.geometry.origins_mm, scan.geometry.axes.copy(), scan.geometry.spacing_mm
    for axis in flipped_axes:
        origins = origins + axes[axis] * spacing[axis] * (hu.shape[axis + 1] - 1)
        hu, axes[axis] = np.flip(hu, axis + 1), -axes[axis]
    if is_transposed:
        hu, axes, spacing = hu.transpose(0, 2, 1), axes[::-1], spacing[::-1]
    return replace(
        scan, hu=hu.copy(), geometry=replace(scan.geometry, origins_mm=origins, axes=axes, spacing_mm=spacing)
    )


def combine_frames(datasets):
    """Return `datasets` as one Enhanced CT image, from superior to inferior."""
    image = copy.deepcopy(datasets[0])
    image.SOPClassUID, image.PerFrameFunctionalGroupsSequence = uid.EnhancedCTImageStorage, []
    image.set_pixel_data(np.stack([dataset.pixel_array for dataset in datasets[::-1]]), "MONOCHROME2", 16)
    for dataset in datasets[::-1]:
        image.PerFrameFunctionalGroupsSequence.append(groups := Dataset())
        groups.PlanePositionSequence = [dataset.group_dataset(0x0020)]
    del image.ImagePositionPatient
    return [image]


def build_series(**attributes):
    return build_datasets(create_marked_head(), **attributes)


def assign_own_series(datasets):
    for dataset in datasets:
        dataset.SeriesInstanceUID = uid.generate_uid()
    return datasets


FORMS = {
    "supine": build_series,
    "prone": lambda: build_datasets(store_reoriented(create_marked_head(), (0, 1)), PatientPosition="HFP"),
    "feet first": lambda: build_datasets(store_reoriented(create_marked_head(), (1,)), PatientPosition="FFS"),
    "feet first prone": lambda: build_datasets(store_reoriented(create_marked_head(), (0,)), PatientPosition="FFP"),
    "decubitus": lambda: build_datasets(store_reoriented(create_marked_head(), (0,), True), PatientPosition="HFDR"),
    "uneven": lambda: build_datasets(create_marked_head((-8, -5.5, -3, 2, 9))),
    "a series for each slice": lambda: assign_own_series(build_series()),
    "one slice": lambda: build_series()[2:3],
    "enhanced": lambda: combine_frames(build_series()),
    "anonymized": lambda: build_series(
        PatientSex="Male", PatientBirthDate="XXXX", StudyDate="2024-01-01", FrameOfReferenceUID="", SliceThickness=None
    ),
}


def assess_markers(datasets, directory):
    """Return the scan, and a result whose lesions 1 and 3 are the left and the right marker."""
    scan = load_scan(write_datasets(datasets, directory))
    return scan, create_result(scan, (scan.hu == LEFT_MARKER_HU) + np.uint8(3) * (scan.hu == RIGHT_MARKER_HU))


def export_documents(scan, result, directory):
    (seg_path := directory / "seg.dcm").write_bytes(segmentation := build_segmentation(scan, result))
    (report_path := directory / "report.dcm").write_bytes(build_structured_report(scan, result, segmentation))
    return seg_path, report_path


def decode_image(uri):
    return cv2.imdecode(np.frombuffer(base64.b64decode(uri.split(",")[1]), np.uint8), cv2.IMREAD_COLOR).astype(int)


def find_outline_columns(uri):
    blue, green, red = decode_image(uri)[30:].transpose(2, 0, 1)
    return np.nonzero((red - blue > 90) & (red - green > 45))[1] / red.shape[1]


@pytest.fixture(scope="module")
def marked(tmp_path_factory):
    return assess_markers(build_series(), tmp_path_factory.mktemp("marked"))


@pytest.fixture(scope="module", params=FORMS)
def exported(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("exported")
    with pydicom.config.disable_value_validation():
        datasets = FORMS[request.param]()
    scan, result = assess_markers(datasets, directory / "source")
    return datasets, scan, result, *export_documents(scan, result, directory)


@requires_dciodvfy
def test_both_files_are_conformant(exported):
    *_, seg_path, report_path = exported
    assert_conformant(seg_path, "Segmentation")
    assert_conformant(report_path, "ComprehensiveSR")


def test_each_segment_frame_lies_on_the_marker_of_its_source_frame(exported):
    datasets, _, result, seg_path, _ = exported
    segmentation, sources = pydicom.dcmread(seg_path), {dataset.SOPInstanceUID: dataset for dataset in datasets}
    for groups, pixels in zip(segmentation.PerFrameFunctionalGroupsSequence, segmentation.pixel_array, strict=True):
        reference = groups.DerivationImageSequence[0].SourceImageSequence[0]
        source, frame_index = sources[reference.ReferencedSOPInstanceUID], reference.get("ReferencedFrameNumber", 1) - 1
        marker_hu = {1: LEFT_MARKER_HU, 2: RIGHT_MARKER_HU}[
            groups.SegmentIdentificationSequence[0].ReferencedSegmentNumber
        ]
        np.testing.assert_array_equal(pixels, source.pixel_array.reshape(-1, *pixels.shape)[frame_index] == marker_hu)
        expected_position = find_values(source, "ImagePositionPatient")[frame_index]
        np.testing.assert_allclose(find_values(groups, "ImagePositionPatient")[0], expected_position, atol=1e-3)
    assert segmentation.pixel_array.sum() == np.count_nonzero(result.mask)


def test_the_left_marker_is_on_the_left_in_every_export(exported):
    _, scan, result, seg_path, report_path = exported
    centroids = compute_segment_centroids(pydicom.dcmread(seg_path))
    np.testing.assert_allclose([centroids[1][0][0], centroids[2][0][0]], [35, -30], atol=1)

    image = nibabel.Nifti1Image.from_bytes(gzip.decompress(encode_nifti(scan, result.mask)))
    centroid = np.argwhere(np.asarray(image.dataobj) == 1).mean(axis=0)
    assert (LPS_TO_RAS @ image.affine @ [*centroid, 1])[0] == pytest.approx(35, abs=1)

    groups = highdicom.sr.srread(report_path).content.get_volumetric_roi_measurement_groups()
    sides = {
        group.referenced_segment.referenced_segment_numbers[0]: group.finding_sites[0].laterality for group in groups
    }
    assert {number: side.meaning for number, side in sides.items()} == {1: "Left", 2: "Right"}

    left_only = create_result(scan, (result.mask == 1).view(np.uint8))
    section = build_scan_section("", scan, left_only)
    assert section.table[1][2] == "left" and find_outline_columns(section.images[1]).min() > 0.5  # radiological view


def test_the_report_gives_the_volumes_and_refers_to_the_segments_and_the_flagged_images(marked, tmp_path):
    scan, result = marked
    seg_path, report_path = export_documents(scan, result, tmp_path)
    report, segments = highdicom.sr.srread(report_path), pydicom.dcmread(seg_path)
    assert report.ContentTemplateSequence[0].TemplateIdentifier == "1500"
    groups = report.content.get_volumetric_roi_measurement_groups()
    for group, lesion, segment in zip(groups, result.lesions, segments.SegmentSequence, strict=True):
        values = {measurement.name.meaning: measurement.value for measurement in group.get_measurements()}
        assert values["Volume"] == pytest.approx(lesion.volume_ml, abs=1e-4)
        assert group.tracking_uid == segment.TrackingUID and segment.SegmentAlgorithmType == "AUTOMATIC"
    flagged = {scan.source.slices[row.index].header.SOPInstanceUID for row in result.slices if row.flagged}
    referenced = find_values(report.ContentSequence[-1], "ReferencedSOPInstanceUID")
    assert set(referenced) == {*flagged, segments.SOPInstanceUID} and len(flagged) < len(scan.hu)


@requires_dciodvfy
@pytest.mark.parametrize(
    ("character_set", "name"),
    [
        ("ISO_IR 100", "Müller^Jürgen"),
        ("ISO_IR 144", "Иванов^Иван"),
        ("ISO_IR 126", "Διονυσιος^Α"),
        ("ISO_IR 127", "قباني^لنزار"),
        ("ISO_IR 166", "นามสกุล^ก"),
        ("ISO_IR 13", "ﾔﾏﾀﾞ^ﾀﾛｳ"),
        ("\\ISO 2022 IR 87", "Yamada^Tarou=山田^太郎=やまだ^たろう"),
        ("ISO 2022 IR 13\\ISO 2022 IR 87", "ﾔﾏﾀﾞ^ﾀﾛｳ=山田^太郎"),
        ("\\ISO 2022 IR 149", "Hong^Gildong=洪^吉洞=홍^길동"),
        ("ISO 2022 IR 6\\ISO 2022 IR 100", "Müller^Jürgen"),
        ("GB18030", "Wang^XiaoDong=王^小东"),
        ("GBK", "Wang^XiaoDong=王^小东"),
        ("ISO_IR 192", "Wang^XiaoDong=王^小東"),
    ],
)
def test_every_character_set_gives_valid_files_with_the_same_patient(character_set, name, tmp_path):
    description = name.split("^")[0]
    datasets = build_series(SpecificCharacterSet=character_set, PatientName=name, StudyDescription=description)
    paths = export_documents(*assess_markers(datasets[2:3], tmp_path / "source"), tmp_path)
    for path, iod_name in zip(paths, ("Segmentation", "ComprehensiveSR"), strict=True):
        assert_conformant(path, iod_name)
        document = pydicom.dcmread(path)
        assert (str(document.PatientName), document.StudyDescription) == (name, description)


@requires_orthanc
def test_orthanc_files_both_documents_with_their_series(tmp_path):
    datasets = build_series(SpecificCharacterSet="\\ISO 2022 IR 87", PatientName="Yamada^Tarou=山田^太郎")
    scan, result = assess_markers(datasets, tmp_path / "source")
    paths = [*sorted((tmp_path / "source").iterdir()), *export_documents(scan, result, tmp_path)]
    uploads, _ = query_orthanc(paths, [], tmp_path / "first")
    assert [upload["Status"] for upload in uploads] == ["Success"] * 7
    assert len({(upload["ParentPatient"], upload["ParentStudy"]) for upload in uploads}) == 1

    # Orthanc derives its identifiers from the UIDs, so they are valid in a second run.
    uris = [f"/instances/{upload['ID']}/simplified-tags" for upload in uploads[-2:]]
    _, (segmentation, report, series) = query_orthanc(paths, [*uris, "/series?expand"], tmp_path / "second")
    stored = {entry["MainDicomTags"]["Modality"]: entry["MainDicomTags"]["SeriesInstanceUID"] for entry in series}
    (referenced_series,) = segmentation["ReferencedSeriesSequence"]
    assert referenced_series["SeriesInstanceUID"] == stored["CT"]
    referenced_uids = [item["ReferencedSOPInstanceUID"] for item in referenced_series["ReferencedInstanceSequence"]]
    assert referenced_uids == [dataset.SOPInstanceUID for dataset in datasets]
    evidence = report["CurrentRequestedProcedureEvidenceSequence"][0]["ReferencedSeriesSequence"]
    assert {item["SeriesInstanceUID"] for item in evidence} == {stored["CT"], stored["SEG"]}
    assert report["PatientName"] == segmentation["PatientName"] == "Yamada^Tarou=山田^太郎"


def test_exports_use_the_edited_mask_and_say_so(marked, tmp_path):
    scan, result = marked
    editor = ReviewEditor(scan, result)
    editor.reader = "Reader 1"
    editor.reject_lesion(3)
    editor.mask[0, 50:55, 40:45] = 1
    editor.commit_mask([0])
    seg_path, report_path = export_documents(scan, editor.result, tmp_path)
    segmentation, report = pydicom.dcmread(seg_path), pydicom.dcmread(report_path)
    assert find_values(segmentation, "SegmentAlgorithmType") == ["SEMIAUTOMATIC", "MANUAL"]
    assert segmentation.pixel_array.sum() == np.count_nonzero(editor.mask)
    assert "edited" in segmentation.SeriesDescription and "edited" in report.SeriesDescription
    section = build_scan_section("", scan, editor.result, editor.review)
    for text in (" ".join(find_values(report, "TextValue")), " ".join(section.paragraphs)):
        assert text.count("edited") == 1 and f"2 lesions, {editor.volume_ml:.1f} mL" in text
    assert "Review by Reader 1: ICH." in section.paragraphs and section.table[2][-1] == "drawn"
    assert "edited" not in " ".join(build_scan_section("", scan, result).paragraphs)


@requires_dciodvfy
def test_a_mask_drawn_on_a_scan_that_was_not_assessed_is_exported(marked, tmp_path):
    scan, _ = marked
    editor = ReviewEditor(scan, Result(scan.name, Status.NOT_ASSESSED, "test model", "A reason."))
    editor.mask[scan.hu == LEFT_MARKER_HU] = 1
    editor.commit_mask(range(len(scan.hu)))
    assert_conformant(export_documents(scan, editor.result, tmp_path)[1], "ComprehensiveSR")
    assert len(build_scan_section("", scan, editor.result).images) == 1


@pytest.mark.parametrize(("low", "is_uncertain"), [(0.4, True), (0.6, False)])
def test_an_uncertain_verdict_is_marked_in_the_report_and_the_section(marked, low, is_uncertain):
    scan, result = marked[0], replace(marked[1], low=low)
    report = pydicom.dcmread(io.BytesIO(build_structured_report(scan, result)))
    assert ("ICH suspected (Uncertain)" in find_values(report, "TextValue")) == is_uncertain
    assert ("Uncertain" in " ".join(build_scan_section("", scan, result).paragraphs)) == is_uncertain


@requires_dciodvfy
def test_a_negative_scan_has_a_report_but_no_segmentation_or_outline(marked, tmp_path):
    scan, _ = marked
    negative = create_result(scan, np.zeros(scan.hu.shape, np.uint8))
    (path := tmp_path / "report.dcm").write_bytes(build_structured_report(scan, negative))
    assert_conformant(path, "ComprehensiveSR")
    assert not find_outline_columns(build_scan_section("", scan, negative).images[1]).size
    with pytest.raises(DicomExportError, match="no lesion"):
        build_segmentation(scan, negative)


def test_a_model_without_a_decoder_outlines_its_heat_map(marked):
    scan, result = marked
    values = np.zeros((1, 8, 8), np.float32)
    values[0, 3, 1] = 1
    maps = ActivationMaps(values, np.array([[0, 0, *scan.hu.shape[1:]]]), np.zeros(len(scan.hu), int))
    section = build_scan_section("", scan, replace(result, sparse_mask=None, lesions=(), activation_maps=maps))
    assert not section.table and np.median(find_outline_columns(section.images[1])) == pytest.approx(1.5 / 8, abs=0.05)


@pytest.mark.parametrize("build_document", [build_segmentation, build_structured_report])
def test_a_source_that_cannot_be_referenced_is_refused_with_the_cause(marked, build_document, tmp_path):
    with pydicom.config.disable_value_validation():
        scan, result = assess_markers(build_series(StudyInstanceUID="ID_e17326e0bd"), tmp_path)
    with pytest.raises(DicomExportError, match="StudyInstanceUID is missing or is not a valid UID"):
        build_document(scan, result)
    with pytest.raises(DicomExportError, match="not read from DICOM"):
        build_document(create_marked_head(), marked[1])
