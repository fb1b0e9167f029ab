"""A chart drawn again for a slide, at the size that it has there. So a point of its text is a point on the wall."""

import io
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.text import Text

from experiments.harness.results import Result
from experiments.render import gallery
from experiments.render.chart import Chart
from experiments.render.plotter import Drawing, Plotter

SMALLEST_TEXT = 16  # points, for anything on a slide
DPI = 144  # a slide is then 1,920 pixels wide
BOLDER = 1.6  # lines and marks, against the page's
STYLE: Any = {"font.size": 18, "axes.titlesize": 18, "legend.fontsize": 18}


@dataclass(frozen=True)
class SlidePicture:
    png: bytes
    point: str


@contextmanager
def styled() -> Iterator[None]:
    with gallery.styled(), matplotlib.rc_context(STYLE):
        yield


def of(chart: Chart, result: Result | None, language: str, models: Sequence[str]) -> SlidePicture | None:
    drawing = draw(chart, result, language, models)
    if drawing is None:
        return None
    point = drawing.point or drawing.finding
    if language != "en" and not gallery.cjk_font():  # English labels, and never empty boxes
        drawing = draw(chart, result, "en", models) or drawing
    return SlidePicture(png(drawing.figure), point)


def draw(chart: Chart, result: Result | None, language: str, models: Sequence[str]) -> Drawing | None:
    with styled():
        drawing = gallery.draw(chart, result, Plotter(language, models, on_slide=True))
        if drawing:
            _enlarge(drawing.figure)
            _break_long_labels(drawing.figure)
    return drawing


def png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    with styled():
        figure.savefig(buffer, format="png", dpi=DPI, metadata={"Software": None})
    return buffer.getvalue()


def _enlarge(figure: Figure) -> None:
    for text in figure.findobj(Text):
        text.set_fontsize(max(float(text.get_fontsize()), SMALLEST_TEXT))
    keys = [line for legend in figure.legends for line in legend.findobj(Line2D)]
    for line in [*keys, *(line for ax in figure.axes for line in ax.lines)]:
        line.set(linewidth=BOLDER * line.get_linewidth(), markersize=BOLDER * line.get_markersize())
    for lines in figure.findobj(LineCollection):
        lines.set_linewidth((BOLDER * np.asarray(lines.get_linewidth())).tolist())


def _break_long_labels(figure: Figure) -> None:
    """An axis' label that is now longer than its axis takes two lines."""
    figure.draw_without_rendering()
    for ax in figure.axes:
        for label, room in ((ax.xaxis.label, ax.bbox.width), (ax.yaxis.label, ax.bbox.height)):
            if max(label.get_window_extent().size) > room:
                label.set_text(_in_two_lines(label.get_text()))


def _in_two_lines(text: str) -> str:
    """Broken at the space, or before the Chinese bracket, that is nearest to its middle."""
    places = [found.start() for found in re.finditer("[ （]", text)]
    if not places:
        return text
    place = min(places, key=lambda place: abs(place - len(text) / 2))
    return f"{text[:place]}\n{text[place:].lstrip()}"
