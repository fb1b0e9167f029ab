"""A widget's frame as shapes that can be edited. They are written as XML: one at a time, a map takes seconds."""

from dataclasses import dataclass
from typing import Any
from xml.sax.saxutils import escape

from pptx.oxml import parse_xml
from pptx.oxml.ns import nsdecls
from pptx.util import Pt

from experiments.harness.terminal import printable
from experiments.lesson.slides.fitting import Area, ems
from experiments.lesson.slides.theme import BODY, emu, fill
from experiments.lesson.slides.writing import describe
from experiments.lesson.widgets.scene import WIDTH, Box, Line, Shape, Text
from experiments.lesson.widgets.widget import Frame
from experiments.render.slide_picture import SMALLEST_TEXT

GAP = 16  # between two scenes, in their own units
SCALE = BODY.width / (2 * WIDTH + GAP)  # two scenes fill the width
RECTANGLE = '<a:prstGeom prst="rect"><a:avLst/></a:prstGeom>'
ALIGNMENT = {"start": ("l", 0.0), "middle": ("ctr", 0.5), "end": ("r", 1.0)}


@dataclass(frozen=True)
class View:
    """Where a scene stands on the slide."""

    x: float
    y: float
    scale: float

    def area(self, x: float, y: float, width: float, height: float) -> Area:
        return Area(self.x + x * self.scale, self.y + y * self.scale, width * self.scale, height * self.scale)


def height(frame: Frame) -> float:
    return SCALE * max(scene.height for scene in frame.scenes)


def add_frame(slide: Any, frame: Frame, area: Area) -> None:
    width = len(frame.scenes) * (WIDTH + GAP) - GAP
    left = area.x + (area.width - width * SCALE) / 2
    for index, scene in enumerate(frame.scenes):
        view = View(left + index * (WIDTH + GAP) * SCALE, area.y, SCALE)
        group = slide.shapes.add_group_shape()
        shapes = "".join(_shape(shape, view, number) for number, shape in enumerate(scene.shapes, group.shape_id + 1))
        group.element.extend(parse_xml(f"<p:grpSp {nsdecls('p', 'a')}>{shapes}</p:grpSp>"))
        group.element.recalculate_extents()
        describe(group, frame.reading)


def _shape(shape: Shape, view: View, number: int) -> str:
    if isinstance(shape, Box):
        body = _box(shape, view)
    elif isinstance(shape, Line):
        body = _line(shape, view)
    else:
        body = _text(shape, view)
    names = f'<p:cNvPr id="{number}" name="{type(shape).__name__} {number}"/><p:cNvSpPr/><p:nvPr/>'
    return f"<p:sp><p:nvSpPr>{names}</p:nvSpPr>{body}</p:sp>"


def _outline(area: Area, look: str) -> str:
    x, y, width, height = emu(area)
    return f'<p:spPr><a:xfrm><a:off x="{x}" y="{y}"/><a:ext cx="{width}" cy="{height}"/></a:xfrm>{look}</p:spPr>'


def _box(box: Box, view: View) -> str:
    border = f'<a:noFill/><a:ln w="{Pt(view.scale)}">{fill(box.colour)}</a:ln>'
    look = fill(box.colour, box.opacity) if box.opacity else border
    return _outline(view.area(box.x, box.y, box.width, box.height), RECTANGLE + look)


def _line(line: Line, view: View) -> str:
    xs, ys = zip(*line.points, strict=True)
    area = view.area(min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys))
    first, *rest = (
        f'<a:pt x="{Pt((x - min(xs)) * view.scale)}" y="{Pt((y - min(ys)) * view.scale)}"/>' for x, y in line.points
    )
    steps = f"<a:moveTo>{first}</a:moveTo>" + "".join(f"<a:lnTo>{point}</a:lnTo>" for point in rest)
    path = f'<a:path w="{max(Pt(area.width), 1)}" h="{max(Pt(area.height), 1)}" fill="none">{steps}</a:path>'
    dashes = '<a:prstDash val="dash"/>' if line.dashed else ""
    stroke = f'<a:ln w="{Pt(line.width * view.scale)}">{fill(line.colour)}{dashes}</a:ln>'
    return _outline(area, f"<a:custGeom><a:pathLst>{path}</a:pathLst></a:custGeom><a:noFill/>{stroke}")


def _text(text: Text, view: View) -> str:
    words = printable(text.text).replace("\n", " ")
    align, share_before = ALIGNMENT[text.anchor]
    points = max(round(text.size * view.scale), SMALLEST_TEXT)
    size = points / view.scale
    width = min(ems(words) * size, WIDTH)
    area = view.area(text.x - width * share_before, text.y - 0.7 * size, width, 1.4 * size)
    look = f'<a:rPr sz="{points * 100}">{fill(text.colour)}</a:rPr>'
    box = '<a:bodyPr wrap="none" lIns="0" tIns="0" rIns="0" bIns="0" anchor="ctr"/>'
    paragraph = f'<a:p><a:pPr algn="{align}"/><a:r>{look}<a:t>{escape(words)}</a:t></a:r></a:p>'
    return _outline(area, RECTANGLE) + f"<p:txBody>{box}{paragraph}</p:txBody>"
