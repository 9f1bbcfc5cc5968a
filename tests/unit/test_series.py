"""Contrast, derived images and series selection, from headers."""

import pytest

from napari_dgpmil.detection.contrast import VOCABULARIES, ContrastUse, classify_description
from napari_dgpmil.detection.series import get_header_cautions, get_header_rejection_reason, select_preferred_scan
from napari_dgpmil.scans import find_scans
from support.phantom import select_slices, write_dicom_series

# language -> descriptions with contrast, without it, and of a study with both
DESCRIPTIONS = {
    "English": (
        "POST CONTRAST 5mm|HEAD W CON|Head w/ contrast|HEAD W/C|Head w/ IV|HEAD W|Brain C+|HEAD +C|CECT|CTA Head"
        "|POST_CON|Postcontrast|Pre-op with contrast|Angio 0.6|Head CE|Venous phase|HEAD WCON|No gap, contrast",
        "Head w/o contrast|HEAD W/OUT CONTRAST|HEAD W/O|HEAD WO CON|PRE_CONTRAST thin|Precontrast|NON CON HEAD|C-"
        "|Head -C|Non-enhanced|Unenhanced|NCCT|Plain|Noncontrast|without IV contrast|No I.V. contrast|Contrast: none"
        "|NON-CE|Pre CTA|Head w/o IV cont",
        "HEAD W/WO CONTRAST|Head without and with contrast|PRE AND POST CONTRAST|HEAD WO/W CON|Plain + contrast",
    ),
    "German": (
        "Schaedel mit KM|CCT KM 5.0|Schädel nach Kontrastmittel|CCT +KM",
        "Schädel ohne KM|CCT nativ|Schaedel o. KM|ohne i.v. Kontrastmittel|CCT -KM",
        "CCT ohne und mit KM|nativ und KM",
    ),
    "French": (
        "CRANE AVEC IV|Crâne injecté|avec produit de contraste|CRANE IV+|Crâne APC",
        "CRANE SANS PRODUIT DE CONTRASTE|Crâne sans injection|Crâne non injecté|CRANE SANS IV|CRANE IV-|Crâne SPC"
        "|sans injection de produit de contraste",
        "Crâne sans et avec injection",
    ),
    "Spanish": (
        "CRANEO CON CONTRASTE|Cráneo c/contraste|CRANEO C/C|Cerebro contrastado|CRANEO CIV",
        "CRANEO S/CONTRASTE|Cráneo sin contraste|CRANEO SIMPLE|CRANEO S/C|sin medio de contraste|SIN CIV",
        "Cráneo sin y con contraste|simple y contrastada",
    ),
    "Portuguese": (
        "CRANIO COM CONTRASTE|Crânio pós-contraste",
        "CRANIO SEM CONTRASTE|Crânio pré-contraste",
        "sem e com contraste",
    ),
    "Italian": (
        "ENCEFALO CON MDC|Cranio con mezzo di contrasto",
        "ENCEFALO SENZA MDC|Cranio basale|senza mezzo di contrasto",
        "senza e con mdc",
    ),
    "Dutch": (
        "Hersenen met contrast|Schedel na IVC",
        "Hersenen zonder contrast|Schedel blanco",
        "zonder en met contrast",
    ),
    "Scandinavian": (
        "Hjärna med kontrast",
        "Hjärna utan kontrast|Cerebrum uden kontrast|Caput u/kontrast",
        "utan och med kontrast",
    ),
    "Polish, Czech": (
        "Głowa z kontrastem|Mozek s kontrastem",
        "Głowa bez kontrastu|Mozek nativně",
        "bez i z kontrastem",
    ),
    "Turkish": (
        "BEYİN KONTRASTLI|Beyin ilaçlı",
        "BEYİN KONTRASTSIZ|Beyin kontrastsız|Beyin ilaçsız",
        "kontrastsız ve kontrastlı",
    ),
    "Russian": (
        "Голова с контрастом|ГМ с КУ",
        "Голова без контраста|ГМ натив|без в/в контрастирования",
        "до и после контрастирования",
    ),
    "Japanese": ("頭部造影", "頭部単純|頭部非造影|造影なし", "単純+造影"),
    "Chinese": ("头颅增强|頭部增強", "头颅平扫|非增强", "平扫+增强"),
    "Korean": ("뇌 조영증강", "뇌 비조영|조영 전", "비조영 및 조영"),
}
USES = (ContrastUse.PRESENT, ContrastUse.ABSENT, ContrastUse.AMBIGUOUS)


@pytest.mark.parametrize("language", VOCABULARIES)
def test_descriptions_in_each_language(language):
    expected = {text: use for use, texts in zip(USES, DESCRIPTIONS[language], strict=True) for text in texts.split("|")}
    assert {text: classify_description(text) for text in expected} == expected


@pytest.mark.parametrize(
    "description",
    [
        "",
        "Head 5.0 H31s",
        "POST FOSSA",
        "Head post op",
        "HEAD + C-SPINE",
        "HEAD W/ C SPINE",
        "Head w/ bone window",
        "CRANEO CON VENTANA OSEA",
        "CONTROL",
        "Head inj",
        "Recon 2",
        "Head ASiR-V 40",
        "Brain iDose (3)",
    ],
)
def test_other_words_say_nothing_about_contrast(description):
    assert classify_description(description) is ContrastUse.UNSTATED


@pytest.mark.parametrize(
    ("header", "expected_keyword"),
    [
        ({"ContrastBolusAgent": "Omnipaque 350"}, "ContrastBolusAgent"),
        ({"ContrastBolusAgent": "Non-ionic contrast"}, "ContrastBolusAgent"),
        ({"ContrastBolusAgent": "APPLIED", "SeriesDescription": "Plain"}, "ContrastBolusAgent"),
        ({"ContrastBolusAgentSequence": "Iohexol"}, "ContrastBolusAgentSequence"),
        ({"ContrastBolusVolume": "80", "ContrastBolusRoute": "IV"}, "ContrastBolusVolume"),
        ({"ContrastBolusAgent": "NONE", "ContrastBolusTotalDose": "0.5"}, "ContrastBolusTotalDose"),
        ({"ContrastFlowRate": "4\\0"}, "ContrastFlowRate"),
        ({"ContrastBolusRoute": "Oral & IV"}, "ContrastBolusRoute"),
        ({"ContrastBolusAdministrationRouteSequence": "Intravenous route"}, "ContrastBolusAdministrationRouteSequence"),
        ({"ContrastBolusIngredient": "IODINE"}, "ContrastBolusIngredient"),
        ({"ContrastBolusIngredientConcentration": "350"}, "ContrastBolusIngredientConcentration"),
        ({"ContrastBolusStartTime": "101500"}, "ContrastBolusStartTime"),
        ({"SeriesDescription": "mit KM", "ContrastBolusAgent": "NONE"}, "SeriesDescription"),
        ({"ImageType": "DERIVED\\PRIMARY\\AXIAL\\MAT_SPECIFIC"}, "ImageType"),
        ({"ImageType": "DERIVED\\PRIMARY\\AXIAL\\MAT_REMOVED"}, "ImageType"),
        ({"ImageType": "DERIVED\\PRIMARY\\AXIAL\\MAT_FRACTIONAL"}, "ImageType"),
        ({"ImageType": "DERIVED\\PRIMARY\\AXIAL\\MAT_MODIFIED"}, "ImageType"),
        ({"ImageType": "DERIVED\\PRIMARY\\AXIAL\\MAT_VALUE_BASED"}, "ImageType"),
        ({"ImageType": "DERIVED\\PRIMARY\\AXIAL\\EFF_ATOMIC_NUM"}, "ImageType"),
        ({"ImageType": "DERIVED\\PRIMARY\\AXIAL\\ELECTRON_DENSITY"}, "ImageType"),
        ({"ImageType": "DERIVED\\PRIMARY\\PERFUSION\\RCBF"}, "ImageType"),
        ({"ImageType": "DERIVED\\SECONDARY\\AXIAL\\MIP"}, "ImageType"),
        *[({"RescaleType": unit}, "RescaleType") for unit in ("MGML", "Z_EFF", "ED", "EDW", "HU_MOD", "PCT", "mg/cm3")],
        ({"SeriesDescription": "Iodine (Water) 5mm"}, "SeriesDescription"),
    ],
)
def test_header_is_rejected_by_the_attribute_that_shows_why(header, expected_keyword):
    assert f"{expected_keyword} is {header[expected_keyword]}" in get_header_rejection_reason(header)


@pytest.mark.parametrize(
    "header",
    [
        *[{"ContrastBolusAgent": agent} for agent in ("C-", "W/O", "NONE", "No", "N/A", "0 ml", "-", "SEM CONTRASTE")],
        {"ContrastBolusAgent": "NO CONTRAST GIVEN", "ContrastBolusRoute": "IV"},
        {"ContrastBolusVolume": "0.0", "ContrastBolusTotalDose": "0", "ContrastBolusIngredientConcentration": "350"},
        {"ContrastBolusAgent": "Gastrografin", "ContrastBolusRoute": "ORAL"},
        {"ContrastBolusAgentSequence": "Iohexol", "ContrastBolusAgentAdministered": "NO"},
        {"ContrastBolusRoute": "IV", "SeriesDescription": "Head w/o"},
        {"SeriesDescription": "NON CON", "ProtocolName": "CTA Head"},
        {"ImageType": "ORIGINAL\\PRIMARY\\AXIAL\\VMI", "RescaleType": "HU"},
        {"ImageType": "DERIVED\\SECONDARY\\AXIAL\\CT_SOM5 MPR", "RescaleType": "US"},
    ],
)
def test_non_contrast_header_is_accepted_without_a_caution(header):
    assert (get_header_rejection_reason(header), get_header_cautions(header)) == (None, [])


@pytest.mark.parametrize(
    ("header", "expected_text"),
    [
        ({"ConvolutionKernel": "H70h"}, "bone-kernel"),
        ({"SeriesDescription": "THIN_BONE"}, "bone-kernel"),
        ({"SeriesDescription": "HEAD W/WO CONTRAST"}, "non-contrast series"),
        ({"SeriesDescription": "5mm", "ProtocolName": "CTA Head"}, "ProtocolName is CTA Head"),
    ],
)
def test_doubtful_header_is_accepted_with_a_caution(header, expected_text):
    (caution,) = get_header_cautions(header)
    assert expected_text in caution and get_header_rejection_reason(header) is None


def test_series_are_preferred_in_order(negative_scan, tmp_path):
    series = {
        "thick": (12, {}),
        "thin": (14, {}),
        "bone": (12, {"ConvolutionKernel": "BONE"}),
        "chest": (12, {"BodyPartExamined": "CHEST"}),
        "contrast": (12, {"ContrastBolusAgent": "Iohexol"}),
        "short": (3, {}),
        "mr": (12, {"Modality": "MR"}),
    }
    for name, (slice_count, attributes) in series.items():
        write_dicom_series(select_slices(negative_scan, slice(slice_count)), tmp_path / name, name, **attributes)
    references, order = list(find_scans(tmp_path)), []
    while references:
        references.remove(preferred := select_preferred_scan(references))
        order.append(preferred.files[0].parent.name)
    assert order == list(series)
