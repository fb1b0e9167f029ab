"""Slides as data -> a presentation."""

from dataclasses import replace
from itertools import groupby
from typing import Any

from pptx.opc.constants import RELATIONSHIP_TYPE
from pptx.oxml import parse_xml
from pptx.oxml.ns import nsdecls
from pptx.presentation import Presentation
from pptx.util import Pt

from experiments.harness.terminal import printable
from experiments.lesson.slides import exhibits, fitting, listings, pieces, scenes, theme
from experiments.lesson.slides.fitting import Area
from experiments.lesson.slides.pieces import Image, Paragraph, Piece, Slide
from experiments.lesson.slides.writing import add_run, text_box
from experiments.render.excerpts import Excerpt
from experiments.render.formulas import Formula
from experiments.render.tables import Table
from experiments.render.words import Words

_NUMBER_FIELD = "{C1FF6DA9-008F-8B48-92A6-B652298478BF}"  # any GUID will do


def build(slides: list[Slide], say: Words) -> Presentation:
    deck = theme.presentation()
    deck.core_properties.title = printable(slides[0].title)
    deck.core_properties.author = deck.core_properties.last_modified_by = deck.core_properties.comments = ""
    for number, content in enumerate(slides, 1):
        slide = deck.slides.add_slide(deck.slide_layouts.get_by_name(content.layout))
        _one_text(slide.shapes.title, content.title, theme.DESIGNS[content.layout].title)
        _stack(slide, content)
        _add_footer(slide, content.footer, number)
        slide.notes_slide.notes_text_frame.text = printable("\n\n".join(content.notes))
        for run in slide.element.xpath(".//a:r"):  # the language chooses the rules for breaking lines
            run.get_or_add_rPr().set("lang", say("slides.language"))
    _list_notes_master(deck)
    return deck


def _one_text(shape: Any, text: str, place: theme.Place) -> None:
    area = replace(place.area, width=place.area.width / (pieces.BOLD_WIDTH if place.bold else 1))
    size = fitting.largest_size(text, area, place.size)
    is_inherited = shape.is_placeholder and size == place.size
    add_run(shape.text_frame.paragraphs[0], text, None if is_inherited else size, place.colour)


def _stack(slide: Any, content: Slide) -> None:
    """The first run of paragraphs takes the layout's placeholder, and any later one a text box."""
    body = slide.placeholders[1]
    if content.layout != "content" and len(content.pieces) == 1 and isinstance(content.pieces[0], Paragraph):
        _one_text(body, content.pieces[0].text, theme.DESIGNS[content.layout].body)
        return
    size, picture = pieces.sizes(content.pieces)
    top = theme.BODY.y
    for is_text, own in groupby(content.pieces, key=lambda piece: isinstance(piece, Paragraph)):
        for run in [list(own)] if is_text else [[piece] for piece in own]:
            height = sum(pieces.height(piece, size, picture) + pieces.GAP for piece in run) - pieces.GAP
            area = replace(theme.BODY, y=top, height=height)
            if is_text:
                _write(text_box(slide, area) if body is None else body, run, area, size)
                body = None
            else:
                _show(slide, run[0], area, size)
            top += height + pieces.GAP
    if body is not None:
        body.element.getparent().remove(body.element)


def _write(shape: Any, paragraphs: list[Any], area: Area, size: int) -> None:
    shape.left, shape.top, shape.width, shape.height = theme.emu(area)
    frame = shape.text_frame
    for index, content in enumerate(paragraphs):
        paragraph = frame.add_paragraph() if index else frame.paragraphs[0]
        paragraph.space_before = Pt(pieces.GAP if index else 0)
        if content.is_bullet:
            look = paragraph._p.get_or_add_pPr()
            look.attrib.update({"marL": str(Pt(theme.BULLET_INDENT)), "indent": str(-Pt(theme.BULLET_INDENT))})
            look.append(parse_xml(f'<a:buChar {nsdecls("a")} char="•"/>'))
        if content.label:
            add_run(paragraph, content.label, size, "new").font.bold = True
        add_run(paragraph, content.text, size)


def _show(slide: Any, piece: Piece, area: Area, size: int) -> None:
    if isinstance(piece, Image):
        exhibits.add_image(slide, piece, area)
    elif isinstance(piece, Formula):
        exhibits.add_formula(slide, piece, area)
    elif isinstance(piece, Table):
        exhibits.add_table(slide, piece, area, size)
    elif isinstance(piece, Excerpt):
        listings.add_code(slide, piece, area)
    elif not isinstance(piece, Paragraph):
        scenes.add_frame(slide, piece, area)


def _add_footer(slide: Any, text: str, number: int) -> None:
    if text:
        line = fitting.shortened(text, theme.FOOTER.area, theme.FOOTER.size)
        _one_text(text_box(slide, theme.FOOTER.area), line, theme.FOOTER)
    *_, slide_number = slide.slide_layout.placeholders
    slide.shapes.clone_placeholder(slide_number)
    field = f'<a:fld {nsdecls("a")} id="{_NUMBER_FIELD}" type="slidenum"><a:t>{number}</a:t></a:fld>'
    slide.shapes[-1].text_frame.paragraphs[0]._p.append(parse_xml(field))


def _list_notes_master(deck: Presentation) -> None:
    """python-pptx leaves this list out, and Keynote refuses a deck with notes that lacks it."""
    relation = deck.part.relate_to(deck.notes_master.part, RELATIONSHIP_TYPE.NOTES_MASTER)
    listed = f'<p:notesMasterIdLst {nsdecls("p", "r")}><p:notesMasterId r:id="{relation}"/></p:notesMasterIdLst>'
    if not deck.element.xpath("p:notesMasterIdLst"):
        deck.element.sldMasterIdLst.addnext(parse_xml(listed))
