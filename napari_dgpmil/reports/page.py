"""A self-contained HTML page. All text in it is escaped."""

import io
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from napari_dgpmil.detection.figures import encode_image_uri
from napari_dgpmil.files import open_atomically

if TYPE_CHECKING:
    from jinja2 import Template
    from matplotlib.figure import Figure


class Link(NamedTuple):
    text: str
    url: str


class Section(NamedTuple):
    title: str
    paragraphs: Sequence[str] = ()
    table: Iterable[Sequence[str | Link]] = ()  # the header row first
    images: Sequence[str] = ()  # data URIs
    anchor: str = ""  # the target of a Link to "#anchor"


def encode_figure_uri(figure: Figure) -> str:
    """Return `figure` as a PNG data URI."""
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=90)
    return encode_image_uri(image.getvalue(), "png")


def encode_page(title: str, sections: Iterable[Section]) -> Iterator[bytes]:
    """Yield the page in UTF-8 chunks, consuming `sections` and their tables one row at a time."""
    for text in _load_template().generate(title=title, sections=sections):
        yield text.encode(errors="backslashreplace")


def write_page(path: Path, title: str, sections: Iterable[Section], *, overwrite: bool = False) -> None:
    """Atomically write `sections` under `title`. An existing `path` raises OutputExistsError unless `overwrite`."""
    with open_atomically(path, overwrite=overwrite) as file:
        file.writelines(encode_page(title, sections))


@cache
def _load_template() -> Template:
    from jinja2 import Template  # Slow to import.

    source = Path(__file__).with_name("page.html").read_text("utf-8")
    return Template(source, autoescape=True, trim_blocks=True, lstrip_blocks=True)
