"""The chart of slice probabilities, intervals and attention: one row for each slice, with the vertex at the top."""

from collections.abc import Mapping
from itertools import groupby

from napari.utils.theme import get_theme
from qtpy.QtCore import QLineF, QPointF, QRectF, Qt, Signal
from qtpy.QtGui import QColor, QMouseEvent, QPainter, QPaintEvent, QPen, QPixmap, QPolygonF, QResizeEvent, QWheelEvent
from qtpy.QtWidgets import QWidget

from napari_dgpmil.detection import Result
from napari_dgpmil.detection.display import ATTENTION_COLOR, FLAGGED_COLOR, NEGATIVE_COLOR

from ..view.wheel import NotchCounter

LEFT, TOP, BOTTOM, GAP = 44, 17, 16, 12  # pixels around the bars, and between the two columns
ATTENTION_WIDTH_FRACTION = 0.22
MAX_ROW_HEIGHT = 24
NEUTRAL_COLOR = "#868e96"


class SliceChart(QWidget):
    """Emits `slice_selected(index)` on a click, a drag or the wheel."""

    slice_selected = Signal(int)

    def __init__(self) -> None:
        super().__init__()
        self.result: Result | None = None
        self.current_index = 0
        self._slice_labels: Mapping[int, int] = {}
        self._theme, self._text_color, self._notch_counter = "", QColor(), NotchCounter()
        self._pixmap: QPixmap | None = None  # everything but the cursor, so that scrolling draws little
        self.setMinimumSize(240, 80)
        self.setAccessibleName("Slice probabilities")
        self.setToolTip("Bars: probability. Whiskers: 90% interval. Dashed line: threshold.\nClick, drag or scroll.")

    def show_result(self, result: Result | None, slice_labels: Mapping[int, int], theme: str) -> None:
        """Draw `result` with the review's `slice_labels`, in the colors of napari's `theme`."""
        result = result if result and result.slices else None
        if result is not self.result or (slice_labels, theme) != (self._slice_labels, self._theme):
            self.result, self._slice_labels, self._theme, self._pixmap = result, slice_labels, theme, None
            self._text_color = QColor(get_theme(theme).text.as_hex())
            self.update()

    def show_slice(self, index: int) -> None:
        """Move the cursor to slice `index`."""
        if self.result and index != self.current_index:
            for row_index in (self.current_index, index):
                self.update(self.get_row_rect(row_index).toAlignedRect().adjusted(-LEFT, -6, 2, 6))
        self.current_index = index

    def get_row_rect(self, index: int) -> QRectF:
        """Return the area of the bars of slice `index`."""
        assert self.result
        slice_count = len(self.result.slices)
        height = min((self.height() - TOP - BOTTOM) / slice_count, MAX_ROW_HEIGHT)
        return QRectF(LEFT, TOP + (slice_count - 1 - index) * height, self.width() - LEFT - 2, height)

    def mousePressEvent(self, event: QMouseEvent) -> None:
        if self.result:
            first_row = self.get_row_rect(0)
            self._select_slice(int((first_row.bottom() - event.position().y()) // first_row.height()))

    def mouseMoveEvent(self, event: QMouseEvent) -> None:
        self.mousePressEvent(event)

    def wheelEvent(self, event: QWheelEvent) -> None:
        self._select_slice(self.current_index + self._notch_counter.count_notches(event))

    def resizeEvent(self, event: QResizeEvent) -> None:
        self._pixmap = None

    def paintEvent(self, event: QPaintEvent) -> None:
        if self.result is None:
            return
        if self._pixmap is None:
            self._pixmap = self._draw_pixmap(self.result)
        painter = QPainter(self)
        painter.drawPixmap(0, 0, self._pixmap)
        if 0 <= self.current_index < len(self.result.slices):
            row = self.get_row_rect(self.current_index)
            painter.setPen(self._text_color)
            painter.drawRect(row)
            painter.setBrush(self._text_color)
            tip = QPointF(LEFT - 1, row.center().y())
            painter.drawPolygon(QPolygonF([tip, tip + QPointF(-6, -4), tip + QPointF(-6, 4)]))
        painter.end()

    def _select_slice(self, index: int) -> None:
        if self.result:
            self.slice_selected.emit(min(max(index, 0), len(self.result.slices) - 1))

    def _draw_pixmap(self, result: Result) -> QPixmap:
        pixmap = QPixmap(self.size() * self.devicePixelRatioF())
        pixmap.setDevicePixelRatio(self.devicePixelRatioF())
        pixmap.fill(Qt.GlobalColor.transparent)
        painter, font = QPainter(pixmap), self.font()
        font.setPixelSize(11)
        painter.setFont(font)
        painter.setPen(self._text_color)
        attention_width = ATTENTION_WIDTH_FRACTION * self.get_row_rect(0).width()
        width = self.get_row_rect(0).width() - attention_width - GAP
        self._draw_bars(painter, result, width, attention_width)
        self._draw_slice_labels(painter)
        self._draw_axes(painter, result, width)
        painter.end()
        return pixmap

    def _draw_bars(self, painter: QPainter, result: Result, width: float, attention_width: float) -> None:
        # Attention sums to 1, so it peaks somewhere on a negative scan too. There it is gray and not magnified.
        attention_color = QColor(ATTENTION_COLOR if result.findings else NEUTRAL_COLOR)
        attention_scale = attention_width / (max(row.attention for row in result.slices) if result.findings else 1)
        slabs = [list(rows) for _, rows in groupby(result.slices, key=lambda row: row[1:])]
        # Where rows are thinner than a pixel, the most probable are drawn last and stay visible.
        for row, last in sorted(((rows[0], rows[-1]) for rows in slabs), key=lambda ends: ends[0].probability):
            rect = self.get_row_rect(row.index).united(self.get_row_rect(last.index))
            top, height, middle = rect.top(), max(rect.height() - 1, 1), rect.center().y()
            color = QColor(FLAGGED_COLOR if row.flagged else NEGATIVE_COLOR)
            painter.fillRect(QRectF(LEFT, top, row.probability * width, height), color)
            painter.fillRect(QRectF(LEFT + width + GAP, top, row.attention * attention_scale, height), attention_color)
            low, high, cap = LEFT + row.low * width, LEFT + row.high * width, min(height / 4, 3)
            painter.drawLine(QLineF(low, middle, high, middle))
            painter.drawLines([QLineF(x, middle - cap, x, middle + cap) for x in (low, high)])

    def _draw_slice_labels(self, painter: QPainter) -> None:
        """Draw each run of equal labels as a line with one symbol, since rows can be thinner than the text."""
        items = enumerate(sorted(self._slice_labels.items()))
        for (_, label), run in groupby(items, key=lambda item: (item[1][0] - item[0], item[1][1])):
            indices = [index for _, (index, _) in run]
            rect = self.get_row_rect(indices[0]).united(self.get_row_rect(indices[-1]))
            painter.drawLine(QLineF(LEFT - 9, rect.top(), LEFT - 9, rect.bottom()))
            symbol_rect = QRectF(LEFT - 22, rect.center().y() - 7, 12, 14)
            painter.drawText(symbol_rect, Qt.AlignmentFlag.AlignCenter, "✓" if label else "✗")

    def _draw_axes(self, painter: QPainter, result: Result, width: float) -> None:
        bottom, threshold = self.get_row_rect(0).bottom(), LEFT + (result.threshold or 0) * width
        painter.drawLines([QLineF(x, TOP, x, bottom) for x in (LEFT, LEFT + width + GAP)])
        painter.drawLine(QLineF(LEFT, bottom, LEFT + width, bottom))
        texts = [
            (LEFT, 0, "Probability, 90% interval"),
            (LEFT + width + GAP, 0, "Attention"),
            *((LEFT + tick * width - 3 * len(f"{tick}"), bottom + 2, f"{tick}") for tick in (0, 0.5, 1)),
            *([(0, 0, "head"), (0, bottom + 2, "foot")] if len(result.slices) > 1 else []),
        ]
        for left, top, text in texts:
            painter.drawText(QRectF(left, top, width, 14), Qt.AlignmentFlag.AlignLeft, text)
        painter.setPen(QPen(self._text_color, 1, Qt.PenStyle.DashLine))
        painter.drawLine(QLineF(threshold, TOP, threshold, bottom))
