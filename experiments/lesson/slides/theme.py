"""The deck's master: 16:9, the page's colours, the fonts and the layouts. An instructor can restyle it in one place."""

import re
from dataclasses import dataclass, replace
from typing import Any

import pptx
from pptx.opc.constants import RELATIONSHIP_TYPE
from pptx.oxml import parse_xml
from pptx.oxml.ns import nsdecls
from pptx.presentation import Presentation
from pptx.util import Pt

from experiments.lesson.slides.fitting import Area
from experiments.lesson.widgets.scene import COLOURS
from experiments.render.slide_picture import SMALLEST_TEXT

WIDTH, HEIGHT = 960, 540
# Office has all three on Windows and on a Mac. Keynote and LibreOffice put a font of the same script in their place.
LATIN, CHINESE, MONOSPACE = "Arial", "Microsoft YaHei", "Consolas"
BODY = Area(40, 70, 880, 436)
SCHEME = {
    "ink": "dk1", "paper": "lt1", "soft": "dk2", "tint": "lt2",
    "old": "accent1", "new": "accent2", "string": "accent3", "keyword": "accent4", "rule": "accent5",
}  # fmt: skip


@dataclass(frozen=True)
class Place:
    """A placeholder, and how its text looks."""

    area: Area
    size: int
    colour: str = "ink"
    anchor: str = "t"
    align: str = "l"
    bold: bool = False


@dataclass(frozen=True)
class Design:
    source: int  # the layout of python-pptx's template that has these placeholders
    title: Place
    body: Place


BULLET_INDENT = 22
FOOTER = Place(Area(40, 508, 840, 28), SMALLEST_TEXT, "soft")
NUMBER = Place(Area(884, 508, 36, 28), SMALLEST_TEXT, "soft", "ctr", "r")
TITLE = Place(Area(40, 14, 880, 52), 28, anchor="ctr", bold=True)
DESIGNS = {
    "cover": Design(
        0, Place(Area(60, 120, 860, 140), 36, anchor="b", bold=True), Place(Area(60, 290, 860, 170), 22, "soft")
    ),
    "content": Design(1, TITLE, Place(BODY, 24)),
    "question": Design(2, replace(TITLE, colour="old"), Place(Area(80, 110, 800, 300), 36, anchor="ctr")),
}


def presentation() -> Presentation:
    """With no slides yet, and a layout for each of DESIGNS, under its name."""
    deck = pptx.Presentation()
    deck.slide_width, deck.slide_height = Pt(WIDTH), Pt(HEIGHT)
    del deck.element.sldSz.attrib["type"]  # it says 4:3
    _set_colours_and_fonts(deck)
    _arrange(deck.slide_master, DESIGNS["content"])
    layouts = list(deck.slide_layouts)
    for name, design in DESIGNS.items():
        layouts[design.source].name = name
        layouts[design.source].element.attrib.pop("type")
        _arrange(layouts[design.source], design)
    for layout in layouts:
        if layout.name not in DESIGNS:
            deck.slide_layouts.remove(layout)
    return deck


def emu(area: Area) -> tuple[Pt, Pt, Pt, Pt]:
    return Pt(area.x), Pt(area.y), Pt(area.width), Pt(area.height)


def fill(colour: str, opacity: float = 1) -> str:
    """As XML, with a colour of the page's by its name."""
    alpha = f'<a:alpha val="{round(opacity * 100_000)}"/>' if opacity < 1 else ""
    return f'<a:solidFill><a:schemeClr val="{SCHEME[colour]}">{alpha}</a:schemeClr></a:solidFill>'


def _set_colours_and_fonts(deck: Presentation) -> None:
    part = deck.slide_master.part.part_related_by(RELATIONSHIP_TYPE.THEME)
    xml = part.blob.decode()
    for name, slot in SCHEME.items():
        xml = re.sub(f"(<a:{slot}>).*?(</a:{slot}>)", rf'\1<a:srgbClr val="{COLOURS[name][1:]}"/>\2', xml, flags=re.S)
    xml = xml.replace('typeface="Calibri"', f'typeface="{LATIN}"')
    xml = re.sub(r'(<a:ea|script="Hans") typeface="[^"]*"', rf'\1 typeface="{CHINESE}"', xml)
    part._blob = xml.encode()  # python-pptx has no interface to a theme


def _arrange(layout: Any, design: Design) -> None:
    named = {"TITLE": design.title, "CENTER_TITLE": design.title, "SLIDE_NUMBER": NUMBER}
    for shape in list(layout.placeholders):
        kind = shape.placeholder_format.type.name
        if kind in ("DATE", "FOOTER", "PICTURE"):
            shape.element.getparent().remove(shape.element)
        else:
            _style(shape, named.get(kind, design.body))


def _style(shape: Any, place: Place) -> None:
    shape.left, shape.top, shape.width, shape.height = emu(place.area)
    box = f"""<a:bodyPr {nsdecls("a")} lIns="0" tIns="0" rIns="0" bIns="0" anchor="{place.anchor}">
        <a:normAutofit/></a:bodyPr>"""
    style = f"""<a:lstStyle {nsdecls("a")}><a:lvl1pPr marL="0" indent="0" algn="{place.align}">
        <a:spcBef><a:spcPts val="0"/></a:spcBef><a:buNone/>
        <a:defRPr sz="{place.size * 100}" b="{place.bold:d}">{fill(place.colour)}</a:defRPr>
        </a:lvl1pPr></a:lstStyle>"""
    shape.element.txBody[:2] = [parse_xml(box), parse_xml(style)]
