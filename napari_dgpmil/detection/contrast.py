"""Evidence of intravenous contrast in a DICOM header. Enhancing vessels have the density of blood."""

import re
import unicodedata
from collections.abc import Mapping
from enum import Enum, auto
from typing import NamedTuple


class Vocabulary(NamedTuple):
    """Regular expressions for lowercase text without accents, with single spaces between words."""

    contrast: str  # means contrast, unless a negation precedes it
    negation: str = ""
    affirmation: str = ""
    non_contrast: str = ""  # means no contrast by itself
    filler: str = ""  # may stand between a negation and `contrast`, or between a negation and an affirmation


VOCABULARIES = {
    "English": Vocabulary(
        contrast=r"contrast\w*|contr|enhanced|enhancement|cect|ce|cta|ctv|angio\w*|arterial|venous|iv"
        r"|(w|with|post) ?(cont?|c(?! ?spine))|cplus|(head|brain) (w|with)$",
        negation=r"no|non|not|without|wo|pre|before|un",
        affirmation=r"with|w|post|after",
        non_contrast=r"plain|native|none|unenhanced|ncct|nect|nchct|ncce|nce|cminus|wo|without|contrast (free|none|no)"
        r"|(no|non|wo|without|pre) ?(c|contrast|enhanced)",
        filler=r"iv|i v|intravenous|and|or",
    ),
    "German": Vocabulary(r"kontrast\w*|m?km", r"ohne|kein|keine|vor|o", r"mit|nach", r"nativ\w*|okm", r"und"),
    "French": Vocabulary(
        contrast=r"injecte\w*|injection|avec inj|pdc|apc",
        negation=r"sans|ss|avant",
        affirmation=r"avec|apres",
        non_contrast=r"spc|natif",
        filler=r"injection|produit|de|du|et|puis",
    ),
    "Spanish": Vocabulary(r"civ|cte|c c", r"sin", r"con", r"simple|sin c", r"medio|de|y"),
    "Portuguese": Vocabulary(r"contraste", r"sem|nao", r"com|pos", filler=r"meio|de|e"),
    "Italian": Vocabulary(r"c?mdc|contrasto", r"senza", r"con|dopo", r"basale|diretta|smdc", r"mezzo|di|e"),
    "Dutch": Vocabulary(r"contrastmiddel|ivc", r"zonder|geen|voor", r"met|na", r"blanco", r"en"),
    "Scandinavian": Vocabulary(r"kontrast\w*", r"utan|uten|uden|u", r"med", filler=r"och|og"),
    "Polish, Czech": Vocabulary(r"kontrast\w*", r"bez|przed", r"z|po", r"natywn\w*", r"srodka|podania|i"),
    "Turkish": Vocabulary(r"kontrastli|ilacli|anjiyo\w*", non_contrast=r"kontrastsiz|ilacsiz|prekontrast"),
    "Russian": Vocabulary(r"контраст\w*|ку|ангио\w*", r"без|до", r"с|после", r"натив\w*|бесконтраст\w*", r"в в|и"),
    "Japanese": Vocabulary(r"造影", non_contrast=r"非 ?造影|造影剤? ?(なし|無|前)|単純"),
    "Chinese": Vocabulary(r"增强|增強|造影", non_contrast=r"[非无無未] ?(增强|增強)|平扫|平掃"),
    "Korean": Vocabulary(r"조영", non_contrast=r"비 ?조영|조영 ?전"),
}
POSITIVE_QUANTITY_KEYWORDS = ("ContrastBolusVolume", "ContrastBolusTotalDose", "ContrastFlowRate")
AGENT_KEYWORDS = ("ContrastBolusAgent", "ContrastBolusAgentSequence")
ROUTE_KEYWORDS = ("ContrastBolusRoute", "ContrastBolusAdministrationRouteSequence")
# Scanners also fill these from a protocol's defaults, so an explicit denial overrides them.
WEAK_EVIDENCE_KEYWORDS = (
    *ROUTE_KEYWORDS,
    "ContrastBolusIngredient",
    "ContrastBolusIngredientConcentration",
    "ContrastBolusStartTime",
    "ContrastBolusStopTime",
    "ContrastFlowDuration",
)


class ContrastUse(Enum):
    """What a text says about contrast."""

    UNSTATED = auto()
    ABSENT = auto()
    PRESENT = auto()
    AMBIGUOUS = auto()  # "with and without contrast" describes a study, not one of its series


def _join_patterns(field: str) -> str:
    patterns = "|".join(filter(None, (getattr(vocabulary, field) for vocabulary in VOCABULARIES.values())))
    return f"(?:{unicodedata.normalize('NFKD', patterns)})"


def _compile_words(pattern: str) -> re.Pattern[str]:
    """Match `pattern` between word boundaries, which Chinese, Japanese and Korean do not have."""
    return re.compile(rf"(?<![a-zа-я])(?:{pattern})(?![a-zа-я])")


_CONTRAST, _NEGATION, _AFFIRMATION, _NON_CONTRAST, _FILLER = map(_join_patterns, Vocabulary._fields)
_PRESENT = _compile_words(_CONTRAST)
_ABSENT = _compile_words(rf"{_NEGATION}(?: {_FILLER}){{0,4}}(?: {_CONTRAST})+|{_NON_CONTRAST}")
_BOTH = _compile_words(rf"{_NEGATION}(?: {_FILLER})? {_AFFIRMATION}|{_AFFIRMATION}(?: {_FILLER})? {_NEGATION}")
_EMPTY_VALUE = re.compile(rf"(?:{_NEGATION}|nil|null|n ?a|nein|off|unknown|0[0 ]*(?:ml|cc)?)?")
_ORAL_ROUTE = re.compile(r"(?:oral|rectal|po|per os)(?: route)?")
_ABBREVIATIONS = {
    r"\bw ?[/-] ?o(ut)?\b": " wo ",
    r"\b(no|non|wo|without|pre)\W*con\b": " cminus ",  # "con" is also Spanish and Italian for "with"
    r"\bs ?/": " sin ",
    r"\bc ?\+|\+ ?c\b(?!.?spine)": " cplus ",
    r"\b(c|iv|km)-(?!\w)|(?<!\w)-(c|iv|km)\b(?!.?spine)": " cminus ",
    r"\bpost(?=[ck]ontrast)": "post ",
    r"ı": "i",
}


def normalize_text(text: str) -> str:
    """Return `text` in the form that VOCABULARIES match."""
    decomposed = unicodedata.normalize("NFKD", text.casefold().replace("_", " "))
    text = "".join(character for character in decomposed if not unicodedata.combining(character))
    for pattern, replacement in _ABBREVIATIONS.items():
        text = re.sub(pattern, replacement, text)
    return " ".join(re.findall(r"\w+", text))


def classify_description(description: str) -> ContrastUse:
    """Return what the free text `description` says about contrast."""
    text = normalize_text(description)
    remainder, denial_count = _ABSENT.subn("|", text)
    is_affirmed = bool(_PRESENT.search(remainder))
    if (is_affirmed and denial_count) or ((is_affirmed or denial_count) and _BOTH.search(text)):
        return ContrastUse.AMBIGUOUS
    if is_affirmed:
        return ContrastUse.PRESENT
    return ContrastUse.ABSENT if denial_count else ContrastUse.UNSTATED


def find_contrast_keyword(header: Mapping[str, str]) -> str | None:
    """Return the keyword of an attribute in `header` that shows that intravenous contrast was given, or None."""
    description_use = classify_description(header.get("SeriesDescription", ""))
    if description_use is ContrastUse.PRESENT:
        return "SeriesDescription"
    is_oral = any(_ORAL_ROUTE.fullmatch(normalize_text(header.get(keyword, ""))) for keyword in ROUTE_KEYWORDS)
    if is_oral or header.get("ContrastBolusAgentAdministered") == "NO":
        return None
    keywords = [*AGENT_KEYWORDS, *POSITIVE_QUANTITY_KEYWORDS]
    is_denied = any(header.get(keyword) and _is_denial(header[keyword]) for keyword in keywords)
    if not is_denied and description_use is not ContrastUse.ABSENT:
        keywords += WEAK_EVIDENCE_KEYWORDS
    return next((keyword for keyword in keywords if not _is_denial(header.get(keyword, ""))), None)


def find_ambiguous_contrast_keyword(header: Mapping[str, str]) -> str | None:
    """Return the keyword of an attribute in `header` that mentions contrast but may describe another series."""
    description_use = classify_description(header.get("SeriesDescription", ""))
    if description_use is ContrastUse.AMBIGUOUS:
        return "SeriesDescription"
    protocol_use = classify_description(header.get("ProtocolName", ""))
    if description_use is ContrastUse.UNSTATED and protocol_use in (ContrastUse.PRESENT, ContrastUse.AMBIGUOUS):
        return "ProtocolName"
    return None


def _is_denial(value: str) -> bool:
    return bool(_EMPTY_VALUE.fullmatch(normalize_text(value))) or classify_description(value) is ContrastUse.ABSENT
