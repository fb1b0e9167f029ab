"""Pictures, formulas and tables on a slide."""

import io
from typing import Any

from pptx.enum.text import MSO_ANCHOR
from pptx.util import Pt

from experiments.lesson.slides import pieces, theme
from experiments.lesson.slides.fitting import Area
from experiments.lesson.slides.pieces import CELL_MARGIN, Image
from experiments.lesson.slides.writing import add_run, describe
from experiments.render.formulas import SLIDE_DPI, Formula, typeset
from experiments.render.tables import Table

PLAIN_TABLE = "{3B4B98B0-60AC-42C2-AFA5-B58CD77FA1E5}"  # PowerPoint's "Light Style 1, Accent 1"


def add_image(slide: Any, image: Image, area: Area) -> None:
    picture = slide.shapes.add_picture(io.BytesIO(image.content), 0, 0)
    width, height = picture.image.size
    _centre(picture, width, height, area)
    describe(picture, image.description)


def add_formula(slide: Any, formula: Formula, area: Area) -> None:
    content = io.BytesIO()
    typeset(formula.tex).save(content, "png")
    picture = slide.shapes.add_picture(content, 0, 0)
    width, height = picture.image.size
    _centre(picture, width, height, area, most=72 / SLIDE_DPI)
    describe(picture, formula.tex)


def _centre(picture: Any, width: float, height: float, area: Area, most: float = 1) -> None:
    scale = min(area.width / width, area.height / height, most)
    width, height = width * scale, height * scale
    place = Area(area.x + (area.width - width) / 2, area.y + (area.height - height) / 2, width, height)
    picture.left, picture.top, picture.width, picture.height = theme.emu(place)


def add_table(slide: Any, table: Table, area: Area, size: int) -> None:
    rows = [table.head, *table.rows]
    grid = slide.shapes.add_table(len(rows), len(table.head), *theme.emu(area)).table
    grid._tbl.tblPr[0].text = PLAIN_TABLE
    for column, width in zip(grid.columns, pieces.column_widths(table, size), strict=True):
        column.width = Pt(width)
    for row, texts, height in zip(grid.rows, rows, pieces.row_heights(table, size), strict=True):
        row.height = Pt(height)
        for cell, text in zip(row.cells, texts, strict=True):
            cell.vertical_anchor = MSO_ANCHOR.MIDDLE
            cell.margin_left = cell.margin_right = Pt(CELL_MARGIN)
            cell.margin_top = cell.margin_bottom = Pt(CELL_MARGIN / 2)
            add_run(cell.text_frame.paragraphs[0], text, size)
